"""Run a program of launches on the one thread pool.

Numba's own pools each fail somewhere: workqueue takes 100 µs to start a loop and aborts on concurrent callers, and
GNU OpenMP kills a forked child. These workers stay in native code, polling for a launch and then sleeping on a lock.

Each thread has a share of a launch's parts, the same from one launch to the next, so that it finds their data in its
own cache. It claims them one at a time, and then those that are left in other shares. So the caller waits only for
parts that have begun, and finishes alone if no worker comes. Which thread runs a part has no effect on the result,
and no part may wait for another.

The threads form a tree, with the caller, thread 0, at its root. Each wakes only its own children, and finished parts
are counted up the tree, so that no thread has to wake all the others, and no word is written by all.
"""

import atexit
import ctypes
import functools
import os
import threading

import numpy as np
from llvmlite import ir

from autodiff.kernels import cores
from autodiff.kernels.buffers import ALIGNMENT
from autodiff.kernels.cores import MOST_THREADS
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime.shares import share
from autodiff.kernels.cpu.simd.codegen import INT32, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, at_address, c_function, call
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.cpu.simd.vectors import prefetch_each
from autodiff.kernels.portable import lookahead
from autodiff.kernels.portable.lookahead import ADDRESS, BYTES, CONSUMED, CURRENT, NEXT, NOWHERE
from autodiff.kernels.tuning import (
    IDLE_SPINS,
    LOOKAHEAD_BURST,
    LOOKAHEAD_BYTES,
    LOOKAHEAD_STEP,
    SPINS,
    SPINS_PER_YIELD,
    THREAD_FAN_OUT,
)

# The board is a table of 64-bit words, with a row for the pool and then one for each thread. A row has three blocks
# of 128 bytes, so that words with different writers share no cache line.
_ROW = 48
# The launch under way. Parts are numbered on from launch to launch, so a late thread cannot claim one twice.
_START, _END, _SHARES, _LAUNCH, _OPERANDS, _CLOSED = range(6)
# The address of the table of weights that idle workers prefetch.
_WEIGHTS = 6
# Whether a caller has the pool, and how many threads it may use.
_BUSY, THREADS = 16, 17
# A thread's row. `_CLAIMED` is the number after the last part that was claimed from its share.
# `_FINISHED` is 0 between launches. Whoever claims the share's first part subtracts the number of its parts and of the
# thread's children, and each of those adds 1 as it finishes. Whoever brings it back to 0 adds 1 to the parent's.
_CLAIMED, _FINISHED, _ASLEEP, _LOCK = 0, 16, 32, 33
# At the root the caller subtracts, and waits for 0. It adds this before it sleeps, so the last to finish can tell.
_WAKE_CALLER = 1 << 62
# A launch is a function's address, its number of parts, the launch's length in words, and the arguments.
HEADER = 3


@emitter
def _peek(builder: Builder, word: Address) -> Int:
    return Int(builder, builder.load_atomic(word.value, "seq_cst", 8))


@emitter
def _post(builder: Builder, word: Address, value: Int) -> None:
    """Store `value`. A thread that peeks at it also sees all that this one wrote before."""
    builder.store_atomic(value.value, word.value, "release", 8)


@emitter
def _add(builder: Builder, word: Address, amount: Int) -> Int:
    """Atomically add `amount`, and give the sum."""
    return Int(builder, builder.atomic_rmw("add", word.value, amount.value, "seq_cst")) + amount


@emitter
def _change(builder: Builder, word: Address, old: Int, new: Int) -> Int:
    """Atomically replace `old` by `new`; false if the word held something else."""
    return Int(builder, builder.extract_value(builder.cmpxchg(word.value, old.value, new.value, "seq_cst"), 1))


@emitter
def _pause(builder: Builder) -> None:
    if TARGET.is_x86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif TARGET.is_arm:
        call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


# CPython's locks are portable, and work without the GIL.
_acquire = c_function("PyThread_acquire_lock", "int32", "int64", "int32")
_release = c_function("PyThread_release_lock", "void", "int64")
_offer_core = c_function("SwitchToThread" if os.name == "nt" else "sched_yield", "int32")


@helper
def _wake_children(rows: Pointer, thread: int, threads: int) -> None:
    first = thread * THREAD_FAN_OUT + 1
    for child in range(first, min(first + THREAD_FAN_OUT, threads)):
        row = rows + child * _ROW
        if _peek(row + _ASLEEP) and _change(row + _ASLEEP, 1, 0):
            _release(row[_LOCK])


@helper
def _take_parts(board: Pointer, thread: int, end: int) -> bool:
    """Run the parts that this thread can claim of the launch that has `end`; false if there were none."""
    # The caller writes these three in the opposite order, so a thread that reads a later launch's finds no parts.
    shares = _peek(board + _SHARES)
    start = _peek(board + _START)
    parts, rows, owner, worked = end - start, board + _ROW, thread, False
    while thread < shares and parts > 0:
        row = rows + owner * _ROW
        last = _peek(row + _CLAIMED)
        first, stop = share(parts, owner, shares)
        part = max(first, last - start)
        if part < stop:
            if not _change(row + _CLAIMED, last, start + part + 1):
                continue
            if part == first and owner:
                children = min(max(shares - 1 - owner * THREAD_FAN_OUT, 0), THREAD_FAN_OUT)
                _add(row + _FINISHED, first - stop - children)
            # A worker that comes too late for its own share is short of a core, and its children would be too.
            if owner == thread and not worked:
                _wake_children(rows, thread, shares)
            # The launch cannot end while this part is claimed, so its words are safe to read.
            launch, node, worked = at_address(board[_LAUNCH], np.int64), owner, True
            call(launch[0], launch + HEADER, board[_OPERANDS], part, parts)
            while node and _add(rows + node * _ROW + _FINISHED, 1) == 0:
                node = (node - 1) // THREAD_FAN_OUT
            if node == 0 and _add(rows + _FINISHED, 1) == _WAKE_CALLER:
                _release(rows[_LOCK])
        if part + 1 >= stop:
            owner = owner + 1 if owner + 1 < shares else 0
            if owner == thread or _peek(board + _END) != end or (thread == 0 and _peek(rows + _FINISHED) == 0):
                break
    return worked


@helper
def _look_ahead(board: Pointer, thread: int, weight: int, offset: int, reached: int) -> tuple:
    """Prefetch this worker's piece of the weights to come, unless it is far enough ahead of their use.

    It takes and gives its place: a weight's row in the table, the offset in that weight, and the count of bytes there.
    """
    table, workers = at_address(board[_WEIGHTS], np.int64), max(board[THREADS] - 1, 1)
    consumed = _peek(table + CONSUMED)
    if reached <= consumed:
        weight, offset, reached = table[table[CURRENT] + NEXT], (thread - 1) * LOOKAHEAD_STEP, consumed
    if weight == NOWHERE or reached - consumed >= LOOKAHEAD_BYTES:
        _pause()
    elif offset >= table[weight + BYTES]:
        weight, offset = table[weight + NEXT], offset - table[weight + BYTES]
    else:
        for line in range(0, LOOKAHEAD_STEP, ALIGNMENT):
            prefetch_each(at_address(table[weight + ADDRESS] + offset, np.uint8), (line,))
            if line % LOOKAHEAD_BURST == 0:
                _pause()
        offset, reached = offset + workers * LOOKAHEAD_STEP, reached + workers * LOOKAHEAD_STEP
    return weight, offset, reached


@kernel
def serve(board: Pointer, thread: int) -> None:
    """A worker's whole life. For thread 0, which is no worker, it closes the pool, and each worker then returns."""
    row, seen, spins = board + (thread + 1) * _ROW, 0, 0
    weight = offset = reached = 0
    while thread and not _peek(board + _CLOSED):
        end = _peek(board + _END)
        spins += 1
        if end != seen:
            seen = end
            if _take_parts(board, thread, end):
                spins = 0
        elif spins > IDLE_SPINS:
            # Whoever clears the flag decides: the parent then releases the lock, the worker then skips it.
            _add(row + _ASLEEP, 1)
            if (_peek(board + _END) == seen and not _peek(board + _CLOSED)) or not _change(row + _ASLEEP, 1, 0):
                _acquire(row[_LOCK], 1)
            spins = 0
        elif spins % SPINS_PER_YIELD == 0:
            _offer_core()
        else:
            weight, offset, reached = _look_ahead(board, thread, weight, offset, reached)
    _add(board + _CLOSED, 1)
    _wake_children(board + _ROW, thread, MOST_THREADS)


@kernel
def drive(board: Pointer, launch: Pointer, operands: int) -> None:
    """Run launches until a null address. A caller that finds the pool busy runs every part itself."""
    root, owns_pool = board + _ROW, _change(board + _BUSY, 0, 1)
    threads = _peek(board + THREADS) if owns_pool else 1
    while launch[0]:
        parts = launch[1]
        shares = min(parts, threads)
        if shares > 1:
            _add(root + _FINISHED, -(parts // shares) - min(shares - 1, THREAD_FAN_OUT))
            board[_LAUNCH], board[_OPERANDS] = address_of(launch), operands
            _post(board + _START, board[_END])
            _post(board + _SHARES, shares)
            _take_parts(board, 0, _add(board + _END, parts))
            spins = 0
            while _peek(root + _FINISHED) and spins < SPINS:
                spins += 1
                _pause()
            if spins == SPINS:
                if _add(root + _FINISHED, _WAKE_CALLER) != _WAKE_CALLER:
                    _acquire(root[_LOCK], 1)
                root[_FINISHED] = 0
        else:
            for part in range(parts):
                call(launch[0], launch + HEADER, operands, part, parts)
        launch += launch[2]
    if owns_pool:
        _post(board + _BUSY, 0)


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


class Driver:
    """`serial(board, program, operands)` and `parallel(...)` run a program on a tuple of arrays."""

    def __init__(self) -> None:
        words = np.zeros((MOST_THREADS + 2) * _ROW, np.int64)
        start = -words.ctypes.data % 128 // 8
        self.rows = words[start : start + (MOST_THREADS + 1) * _ROW].reshape(-1, _ROW)
        self.board = ctypes.c_void_p(self.rows.ctypes.data)
        self._forget_workers()
        address = routine(drive, "int64", "int64", int)
        parameters = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
        # Short programs keep the GIL: getting it back from a busy thread takes milliseconds.
        self.serial = ctypes.PYFUNCTYPE(*parameters)(address)
        self.parallel = ctypes.CFUNCTYPE(*parameters)(address)
        cores.on_change.append(self._count_threads)
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.rows[:] = 0
        self.rows[0, _WEIGHTS] = lookahead.table.ctypes.data
        self.rows[1, _LOCK] = _held_lock()
        self.workers: list[threading.Thread] = []

    def _count_threads(self) -> None:
        self.rows[0, THREADS] = min(len(self.workers) + 1, cores.get_num_threads())

    def start_workers(self, threads: int) -> None:
        """Have at least `threads` threads, the caller included. Where no more can start, fewer do the same parts."""
        with cores.undisturbed():
            if self.rows[0, _CLOSED]:
                return
            self._serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(routine(serve, "int64", int))
            for thread in range(len(self.workers) + 1, threads):
                self.rows[thread + 1, _LOCK] = self.rows[thread + 1, _LOCK] or _held_lock()
                args = self.board, thread
                worker = threading.Thread(target=self._serve, args=args, name=f"tapegrad-{thread}", daemon=True)
                try:
                    worker.start()
                except RuntimeError:
                    break
                self.workers.append(worker)
            self._count_threads()

    def _stop(self) -> None:
        # The interpreter frees the machine code as it exits, so no worker may still be running it.
        with cores.undisturbed():
            self.rows[0, _CLOSED] = 1
            if self.workers:
                self._serve(self.board, 0)
            for worker in self.workers:
                worker.join()


_only_driver = functools.cache(Driver)


def shared_driver() -> Driver:
    """The process's one driver, however many threads ask first."""
    if _only_driver.cache_info().currsize:
        return _only_driver()
    with cores.undisturbed():
        return _only_driver()
