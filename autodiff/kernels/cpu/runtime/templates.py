"""Templates: a planner's traces for one class of calls, which native code replays on the sizes of each new call.

A planner takes the same steps on any sizes until a branch goes the other way, so its traces form a tree. A guard that
fails jumps to the trace that went the other way there, and a call follows just one path, however many there are.
"""

import struct
from array import array
from typing import Any

import numpy as np

from autodiff.kernels import sizes
from autodiff.kernels.cpu.jit import helper, kernel, routine
from autodiff.kernels.cpu.runtime.objects import LENGTH, contents, drop, fields, items, keep, new_bytes, new_tuple
from autodiff.kernels.cpu.simd.pointers import Pointer, address_of, at_address, keep_rolled
from autodiff.kernels.sizes import (
    ADD,
    AT_MOST,
    DIVIDE,
    EQUAL,
    EXACT_BELOW,
    FLOOR_DIVIDE,
    GCD,
    LESS,
    MAX,
    MIN,
    MULTIPLY,
    SUBTRACT,
    Size,
    Trace,
)

# A row of the code is an operation, two registers, and where to go on if the result is false: 0 if it is no guard.
_ROW = 4
# The first row gives up, the second is where a guard goes that has no other trace yet, and the root follows.
_UNTRACED, _ROOT = _ROW, 2 * _ROW
# A trace ends in this operation, with the number of its sheet, or -1 to give up; and the register that says
# how many words its blank tables take.
_END = sizes.GIVEN
# The items of a packed template, and the words of its header.
_HEADER, _CODE, _CONSTANTS, _SHEETS, _KEPT = range(5)
FILL, _MOST_WORDS, _REGISTERS = range(3)


@helper
def _replay(parts: Pointer, given: Pointer, filled: int, memory: Pointer, words: Pointer) -> int:
    """Run the code on so many `given` numbers, with its registers in `memory`, and write the words of the sheet.

    Returns how many words of blank tables are to follow the longest sheet, or -1 if no trace holds.
    """
    constants = fields(parts[_CONSTANTS])[LENGTH] >> 3
    registers = at_address(memory, np.float64) + constants
    for i in range(constants):
        keep_rolled()
        registers[-1 - i] = at_address(contents(parts[_CONSTANTS]), np.float64)[i]
    for i in range(filled):
        keep_rolled()
        registers[i] = given[i]
    registers[filled] = address_of(words)
    registers[filled + 1] = address_of(words + contents(parts[_HEADER])[_MOST_WORDS])
    filled, code = filled + 1, at_address(contents(parts[_CODE]), np.int32)
    row = code + _ROOT
    while row[0] != _END:
        operation, x, y = row[0], registers[row[1]], registers[row[2]]
        if operation >= LESS:
            holds = (
                x < y or (x == y and operation == AT_MOST) if operation < EQUAL else (x == y) == (operation == EQUAL)
            )
            if row[3] and not holds:
                row = code + row[3]
                continue
            x = 1.0 if holds else 0.0
        elif operation == ADD:
            x += y
        elif operation == SUBTRACT:
            x -= y
        elif operation == MULTIPLY:
            x *= y
        elif operation == DIVIDE:
            x /= y
        elif operation == FLOOR_DIVIDE:
            x = np.floor(x / y)
        elif operation == MIN:
            x = min(x, y)
        elif operation == MAX:
            x = max(x, y)
        elif operation == GCD:
            while y:
                x, y = y, x - np.floor(x / y) * y
            x = abs(x)
        filled += 1
        registers[filled], row = x, row + _ROW if abs(x) < EXACT_BELOW else code + _UNTRACED
    if row[1] < 0:
        return -1
    sheet = contents(items(parts[_SHEETS])[row[1]])
    for i in range(sheet[0]):
        keep_rolled()
        words[i] = sheet[2 + i]
    for i in range(2 + sheet[0], sheet[1], 2):
        keep_rolled()
        words[sheet[i]] = int(registers[sheet[i + 1]])
    return int(registers[row[2]])


@kernel
def fill(template: int, layouts: int) -> int:
    """A new plan for the call with these layouts; or 0, without an error, if no trace holds for them."""
    parts = items(template)
    header = contents(parts[_HEADER])
    memory, given, count = new_bytes(0, 8 * header[_REGISTERS]), contents(layouts), fields(layouts)[LENGTH] >> 3
    # A sheet holds its own address, so one that turns out to need more room is written again.
    sheet, room, needed = 0, -1, 0
    while room < needed:
        drop(sheet)
        sheet, room = new_bytes(0, 8 * (header[_MOST_WORDS] + needed)), needed
        needed = _replay(parts, given, count, contents(memory), contents(sheet)) if sheet and memory else -1
    plan = new_tuple(2) if needed >= 0 else 0
    if plan:
        items(plan)[0], items(plan)[1] = keep(sheet), keep(parts[_KEPT])
    drop(sheet)
    drop(memory)
    return plan


def pack(words: list) -> bytes:
    """Whole numbers as native code reads them."""
    return struct.pack(f"{len(words)}q", *words)


class Template:
    """The tree of traces for calls that differ only in their arrays' sizes and strides."""

    def __init__(self) -> None:
        self.constants: dict[float, int] = {}
        self.code = array("i", [_END, -1, 0, 0] * 2)
        # For each trace: the number of its words, its length, the words, and then pairs of a word and its register.
        self.sheets: list[bytes] = []
        self.most_words = self.most_registers = 0
        self.kept: list = []

    def begin(self, layouts: bytes) -> tuple[Trace, int, int]:
        """A trace that is given the words of a key's layouts, and the addresses of its sheet and its blank tables."""
        trace = Trace(len(layouts) // 8 + 2, self.constants)
        return trace, trace.start(trace.given - 2, 0), trace.start(trace.given - 1, 0)

    def add(self, trace: Trace, words: list, kept: Any, blank_words: int) -> None:
        """Graft on a trace that makes a sheet of these words, which may point to what is `kept`."""
        room = trace.register(blank_words)
        found = [(at, trace.register(word)) for at, word in enumerate(words) if type(word) is Size]
        blanks = [number for pair in found if pair[1] >= 0 for number in pair]
        fixed = [word.value if type(word) is Size else word for word in words]
        sheet = pack([len(words), 2 + len(words) + len(blanks), *fixed, *blanks])
        rows = [*trace.rows, (_END, len(self.sheets), room, False)]
        if (shared := self._branch(rows) if self.sheets else 0) == len(rows):
            return
        for *row, is_guard in rows[shared:]:
            self.code.extend((*row, _UNTRACED * is_guard))
        self.sheets.append(sheet)
        self.kept.append(kept)
        self.most_words = max(self.most_words, len(words))
        self.most_registers = max(self.most_registers, trace.given + len(rows))

    def _branch(self, rows: list[tuple]) -> int:
        """Count the rows that the tree has already, and make the guard after them jump to the end of the code."""
        code, at, shared = self.code, _ROOT, 0
        while shared < len(rows):
            row = code[at], code[at + 1], code[at + 2], code[at + 3] > 0
            # Another thread may have added this very trace, with a sheet of another number.
            if row == rows[shared] or row[0] == rows[shared][0] == _END:
                at, shared = at + _ROW, shared + 1
            elif code[at + 3] > _UNTRACED:
                at = code[at + 3]
            elif code[at + 3]:
                code[at + 3] = len(code)
                break
            else:
                raise sizes.Untraceable("the planner took other steps on the same branches")
        return shared

    def packed(self) -> tuple:
        """What `fill` reads. It is a copy, since other threads may be using the last one."""
        header = [routine(fill, int, int, gives_int=True), self.most_words, len(self.constants) + self.most_registers]
        return pack(header), self.code.tobytes(), array("d", self.constants).tobytes(), tuple(self.sheets), self.kept
