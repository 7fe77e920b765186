"""What falls to each part of a launch."""

from autodiff.kernels.cpu.simd.emitters import Builder, Int, Variable, emitter


@emitter
def share(builder: Builder, count: Int, part: Int, parts: Int) -> tuple[Int, Int]:
    """The range of `count` items that falls to one of `parts`."""
    return count * part // parts, count * (part + 1) // parts


@emitter
def share_elements(builder: Builder, shape: tuple, part: Int, parts: Int) -> tuple[Int, ...]:
    """How many elements of four axes fall to a part, and the index of its first. Parts meet on cache lines."""
    size = shape[0] * shape[1] * shape[2] * shape[3]
    found = [Variable(size), *(Variable(size.like(0)) for _ in shape)]
    # A small loop would wait for the divisions.
    with builder.if_then((parts > 1).value):
        first, stop = (lines * 64 for lines in share(builder, (size + 63) // 64, part, parts))
        row = first // shape[3]
        index = row // shape[2] // shape[1], row // shape[2] % shape[1], row % shape[2], first % shape[3]
        for variable, value in zip(found, (stop.at_most(size) - first, *index), strict=True):
            variable.set(value)
    return tuple(variable.get() for variable in found)
