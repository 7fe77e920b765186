"""Placement: blocks that are never alive together share the memory of one arena."""

import bisect
from collections.abc import Sequence

from autodiff.kernels import Buffer, Loop, Step


class _Arena:
    """Offsets for blocks that come and go: the smallest gap that fits, or else the end."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> tuple[int, int]:
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= nbytes]
        gap = min(fitting, key=lambda gap: gap[1] - gap[0], default=None)
        if gap is None:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
        else:
            start, at = gap[0], self.gaps.index(gap)
            self.gaps[at : at + 1] = [(start + nbytes, gap[1])] if start + nbytes < gap[1] else []
        return start, start + nbytes

    def release(self, span: tuple[int, int]) -> None:
        (start, stop), at = span, bisect.bisect(self.gaps, span)
        if at < len(self.gaps) and self.gaps[at][0] == stop:
            stop = self.gaps.pop(at)[1]
        if at and self.gaps[at - 1][1] == start:
            at -= 1
            start = self.gaps.pop(at)[0]
        self.gaps.insert(at, (start, stop))


def _overwritable(loop: Loop, output: Buffer, dying: set[int], sizes: dict[int, int]) -> int | None:
    """A block that ends at this loop, and whose every element the loop reads just before it would write `output`'s."""
    for block in sorted(dying - loop.writes):
        same = all(buffer.placed(output.slot) == output for buffer in loop.inputs if buffer.slot == block)
        if same and sizes[block] == sizes[output.slot]:
            return block
    return None


def place(steps: Sequence[Step], sizes: dict[int, int], results: Sequence[int]) -> tuple[dict[int, int], int]:
    """The offset of each block in `sizes`, and the size of the arena. Those among `results` last to the end."""
    last: dict[int, Step | None] = {block: step for step in steps for block in step.reads | step.writes}
    last |= dict.fromkeys(results)
    arena = _Arena()
    offsets: dict[int, int] = {}
    spans: dict[int, tuple[int, int]] = {}
    for step in steps:
        used = {block for block in step.reads | step.writes if block in sizes}
        dying = {block for block in used if last[block] is step}
        for output in step.outputs if isinstance(step, Loop) else ():
            if output.slot in used and output.slot not in spans:
                old = _overwritable(step, output, dying & spans.keys(), sizes)  # type: ignore[arg-type]
                if old is not None:
                    spans[output.slot] = spans.pop(old)
                    offsets[output.slot] = offsets[old]
        for block in sorted(used):
            if block not in offsets:
                spans[block] = arena.take(sizes[block])
                offsets[block] = spans[block][0]
        for block in dying & spans.keys():
            arena.release(spans.pop(block))
    # Results that no step touches, such as those without elements.
    offsets |= {block: arena.take(sizes[block])[0] for block in sorted(sizes.keys() - offsets.keys())}
    return offsets, arena.size
