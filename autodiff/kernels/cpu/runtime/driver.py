"""Run a program of launches on the one thread pool.

Numba's own pools each fail somewhere: workqueue takes 100 µs to start a loop and aborts on concurrent callers, and
GNU OpenMP kills a forked child. These workers stay in native code, polling a ticket and then sleeping on a lock. The
caller takes back any ticket that is still unclaimed when its own part is done, so it never waits for a thread that
the system has not scheduled. Which thread runs a part has no effect on the result.
"""

import atexit
import ctypes
import functools
import os
import threading

import numpy as np
from llvmlite import ir

from autodiff.kernels import cores
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.simd.codegen import INT32, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, emitter
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, at_address, c_function, call
from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.tuning import SPINS

# The board is a table of 64-bit words. Row 0 is the caller's, row t is worker t's; rows share no cache line.
_ROW = 16
_BUSY, _THREADS, _NAP_LOCK = 0, 1, 2
_TICKET, _ASLEEP, _LOCK, _LAUNCH, _OPERANDS, _STRIDE = 0, 1, 2, 3, 4, 5
_IDLE, _OFFERED, _CLAIMED, _QUIT = 0, 1, 2, 3
# A launch is a function's address, its number of parts, the launch's length in words, and the arguments.
HEADER = 3
_NAP_MICROSECONDS = 50


@emitter
def _peek(builder: Builder, word: Address) -> Int:
    return Int(builder, builder.load_atomic(word.value, "seq_cst", 8))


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
_acquire = c_function("PyThread_acquire_lock_timed", "int32", "int64", "int64", "int32")
_release = c_function("PyThread_release_lock", "void", "int64")


@helper
def _run_parts(launch: Pointer, operands: int, first: int, stride: int) -> None:
    part = first
    while part < launch[1]:
        call(launch[0], launch + HEADER, operands, part, launch[1])
        part += stride


@kernel
def serve(row: Pointer, thread: int) -> None:
    """A worker's whole life."""
    spins = 0
    while _peek(row + _TICKET) != _QUIT:
        if _peek(row + _TICKET) == _OFFERED and _change(row + _TICKET, _OFFERED, _CLAIMED):
            _run_parts(at_address(row[_LAUNCH], np.int64), row[_OPERANDS], thread, row[_STRIDE])
            _change(row + _TICKET, _CLAIMED, _IDLE)
            spins = 0
        elif spins < SPINS:
            spins += 1
            _pause()
        else:
            # Whoever clears the flag decides: the caller then releases the lock, the worker then skips it.
            _change(row + _ASLEEP, 0, 1)
            if _peek(row + _TICKET) == _IDLE or not _change(row + _ASLEEP, 1, 0):
                _acquire(row[_LOCK], -1, 0)
            spins = 0


@kernel
def drive(board: Pointer, launch: Pointer, operands: int) -> None:
    """Run launches until a null address. A caller that finds the pool busy runs every part itself."""
    owns_pool = _change(board + _BUSY, 0, 1)
    while launch[0]:
        threads = min(launch[1], board[_THREADS]) if owns_pool else 1
        for thread in range(1, threads):
            row = board + thread * _ROW
            row[_LAUNCH], row[_OPERANDS], row[_STRIDE] = address_of(launch), operands, threads
            _change(row + _TICKET, _IDLE, _OFFERED)
            if _peek(row + _ASLEEP) and _change(row + _ASLEEP, 1, 0):
                _release(row[_LOCK])
        for thread in range(threads):
            if thread == 0 or _change(board + thread * _ROW + _TICKET, _OFFERED, _IDLE):
                _run_parts(launch, operands, thread, threads)
        for thread in range(1, threads):
            spins = 0
            while _peek(board + thread * _ROW + _TICKET) == _CLAIMED:
                spins += 1
                _pause()
                if spins > SPINS:
                    _acquire(board[_NAP_LOCK], _NAP_MICROSECONDS, 0)
        launch += launch[2]
    if owns_pool:
        _change(board + _BUSY, 1, 0)


@kernel
def close(board: Pointer) -> None:
    """Take the pool for good, so that later callers run every part themselves, and tell the workers to return."""
    while not _change(board + _BUSY, 0, 1):
        _pause()
    for thread in range(1, board[_THREADS]):
        row = board + thread * _ROW
        _change(row + _TICKET, _IDLE, _QUIT)
        if _change(row + _ASLEEP, 1, 0):
            _release(row[_LOCK])


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


class Driver:
    """`serial(board, program, operands)` and `parallel(...)` run a program on a tuple of arrays."""

    def __init__(self) -> None:
        words = np.zeros((cores.MOST_THREADS + 1) * _ROW, np.int64)
        start = -words.ctypes.data % (8 * _ROW) // 8
        self.rows = words[start : start + cores.MOST_THREADS * _ROW].reshape(-1, _ROW)
        self.board = ctypes.c_void_p(self.rows.ctypes.data)
        self._forget_workers()
        address = routine(drive, "int64", "int64", int)
        parameters = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
        # Short programs keep the GIL: getting it back from a busy thread takes milliseconds.
        self.serial = ctypes.PYFUNCTYPE(*parameters)(address)
        self.parallel = ctypes.CFUNCTYPE(*parameters)(address)
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.rows[:] = 0
        self.rows[0, [_THREADS, _NAP_LOCK]] = 1, _held_lock()
        self.workers: list[threading.Thread] = []
        self.closed = False

    def start_workers(self, threads: int) -> None:
        """Have at least `threads` threads, the caller included. Where no more can start, fewer do the same parts."""
        with cores.undisturbed():
            if self.closed:
                return
            work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(routine(serve, "int64", int))
            # It keeps the GIL, so no other thread can take the pool again and again.
            self._close = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(routine(close, "int64"))
            for thread in range(len(self.workers) + 1, threads):
                self.rows[thread, _LOCK] = _held_lock()
                args = (self.rows[thread].ctypes.data, thread)
                worker = threading.Thread(target=work, args=args, name=f"tapegrad-{thread}", daemon=True)
                try:
                    worker.start()
                except RuntimeError:
                    return
                self.workers.append(worker)
                self.rows[0, _THREADS] = thread + 1

    def _stop(self) -> None:
        # The interpreter frees the machine code as it exits, so no worker may still be running it.
        with cores.undisturbed():
            self.closed = True
            if self.workers:
                self._close(self.board)
            for worker in self.workers:
                worker.join()


_only_driver = functools.cache(Driver)


def shared_driver() -> Driver:
    """The process's one driver, however many threads ask first."""
    with cores.undisturbed():
        return _only_driver()
