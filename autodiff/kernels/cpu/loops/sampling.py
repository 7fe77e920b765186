"""Normal draws in bulk: Box and Muller's transform of Philox's bits, computed in registers."""

import math

from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, cos, lanes, lanes_of, lanewise, load, log, sin, sqrt, store

_WORD = 2**32 - 1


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


@lanewise
def _normal_pair(number: Vector, key: tuple) -> tuple[Vector, Vector]:
    a, b, c, d = philox((number, number >> 32, key[2], key[3]), key[:2])
    radius, angle = sqrt(-2 * log(_uniform(a, b))), _uniform(c, d) * (2 * math.pi)
    return radius * cos(angle), radius * sin(angle)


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
