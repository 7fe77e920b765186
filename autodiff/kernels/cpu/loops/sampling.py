"""Draws in bulk: the bits of Philox and of the Mersenne Twister, and normal draws and permutations from such bits."""

import math

from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, cos, lanes, lanes_of, lanewise, load, log, sin, sqrt, store
from autodiff.kernels.reference.sampling import LAG, WORDS, temper, twist
from autodiff.kernels.reference.sampling import fractions as _fractions

_WORD = 2**32 - 1
for _function in twist, temper, _fractions:
    lanewise(_function)


def philox(counter: tuple, key: tuple) -> tuple:
    """Philox4x32-10 (Salmon and others, 2011): four 32-bit words from four and two, each held in a wider integer."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        p, q = (a & _WORD) * 0xD2511F53, (c & _WORD) * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ first, q, (p >> 32) ^ d ^ second, p
        first, second = first + 0x9E3779B9, second + 0xBB67AE85
    return a & _WORD, b & _WORD, c & _WORD, d & _WORD


def _uniform(high: Vector, low: Vector) -> Vector:
    """A float64 inside (0, 1), from 52 of the bits of two words."""
    one_to_two = ((high << 20) | (low >> 12) | (1023 << 52)).reinterpret()
    return one_to_two - (1 - 2.0**-53)


def _box_muller(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    """Two normal draws, for a uniform one in (0, 1] and another."""
    radius, angle = sqrt(-2 * log(first)), second * (2 * math.pi)
    return radius * cos(angle), radius * sin(angle)


lanewise(_box_muller)


@lanewise
def _normal_pair(number: Vector, key: tuple) -> tuple[Vector, Vector]:
    a, b, c, d = philox((number, number >> 32, key[2], key[3]), key[:2])
    return _box_muller(_uniform(a, b), _uniform(c, d))


@kernel
def draw_normal(part: int, parts: int, out: Pointer, key: Pointer, lane_numbers: Pointer, size: int) -> None:
    """Counter i gives element i of each half, so neither the threads nor the width of a vector change a draw."""
    half, step = (size + 1) // 2, lanes(key)
    first, stop = share((half + step - 1) // step, part, parts)
    for at in range(first * step, stop * step, step):
        x, y = _normal_pair(load(lane_numbers) + at, (key[0], key[1], key[2], key[3]))
        store(out + at, x, half - at)
        store(out + half + at, y, size - half - at)


@planner
def standard_normal(plan: Plan, key: Buffer, like: Buffer) -> Buffer:
    """Standard normal draws with the shape and dtype of `like`, for a key of four 32-bit words, as int64 in C order."""
    out = plan.output(like.shape, like.dtype)
    plan.launch(draw_normal, plan.parts(8 * out.size), out, key, plan.table(range(lanes_of(key.dtype))), out.size)
    return out


@kernel
def transform_blocks(part: int, parts: int, uniform: Pointer, out: Pointer, blocks: int) -> None:
    first, stop = share(blocks, part, parts)
    for block in range(first, stop):
        for j in range(0, 8, lanes(out)):
            at = 16 * block + j
            x, y = _box_muller(1 - load(uniform + at, 8 - j), load(uniform + at + 8, 8 - j))
            store(out + at, x, 8 - j)
            store(out + at + 8, y, 8 - j)


@planner
def normal_blocks(plan: Plan, uniform: Buffer) -> Buffer:
    """Box and Muller's transform of draws from [0, 1) of shape (N, 2, 8), in C order."""
    out = plan.output(uniform.shape, uniform.dtype)
    plan.launch(transform_blocks, plan.parts(8 * out.size), uniform, out, out.shape[0])
    return out


@kernel
def shuffle(part: int, parts: int, words: Pointer, order: Pointer, size: int) -> None:
    for at in range(size):
        order[at] = at
    for at in range(size - 1):
        other = at + words[at] % (size - at)
        order[at], order[other] = order[other], order[at]


@planner
def shuffled(plan: Plan, words: Buffer) -> Buffer:
    """Fisher and Yates's permutation of N + 1 numbers, for N random words in int64, in C order and not negative."""
    order = plan.output((words.size + 1,), words.dtype)
    plan.launch(shuffle, 1, words, order, order.size)
    return order


@kernel
def twist_rows(part: int, parts: int, key: Pointer, ring: Pointer, out: Pointer, size: int) -> None:
    """`ring` holds each new word twice, a state's length apart, so that no load has to wrap around."""
    for at in range(0, WORDS, lanes(key)):
        store(ring + at, load(key + at))
        store(out + at, temper(load(key + at)))
    for start in range(WORDS, size, WORDS):
        for at in range(0, WORDS, lanes(key)):
            word = twist(load(ring + at), load(ring + at + 1), load(ring + at + LAG))
            store(ring + at, word)
            store(ring + WORDS + at, word)
            store(out + start + at, temper(word))


@planner
def twisted(plan: Plan, like: Buffer, key: Buffer) -> tuple[Buffer, Buffer]:
    """The outputs of N states from `key` on, in the shape (N, 624) of `like`; and rows that begin with the last."""
    out, ring = plan.output(like.shape, key.dtype), plan.output((2, WORDS), key.dtype)
    plan.launch(twist_rows, 1, key, ring, out, out.size)
    return out, ring


@kernel
def take_fractions(part: int, parts: int, pairs: Pointer, out: Pointer, size: int) -> None:
    for at in range(0, size, lanes(out)):
        store(out + at, _fractions(load(pairs + at, size - at)), size - at)


@planner
def fractions(plan: Plan, pairs: Buffer) -> Buffer:
    """The 53 bits of a float64 draw for each pair of words, as int64 in C order."""
    out = plan.output(pairs.shape, pairs.dtype)
    plan.launch(take_fractions, 1, pairs, out, out.size)
    return out
