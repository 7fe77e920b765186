"""The graph: ops in the order in which they ran, on values that say where and how each array lies.

A value is a `Buffer`: a shape, a dtype, strides, and a place in a numbered block of memory. Values in one block are
aliases, so a view is a node whose output lies in its input's block, and a write is one that `overwrites` an input.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autodiff.core import ArrayOp, Op
from autodiff.kernels import Buffer, Draft, Step, array_at
from autodiff.kernels.strided import identity

# A view that no op made. `place` counts from the first element of `x`.
ALIAS = ArrayOp("alias", lambda x, place: array_at(x, place, place.byte_strides))


@dataclass(eq=False)
class OpNode:
    """`outputs = op.forward(*inputs, **options)`. An input or an output may be None."""

    op: Op
    options: dict
    inputs: list[Any]
    outputs: list[Any]
    overwrites: list[Buffer] = field(default_factory=list)
    # Its launches, loops and Python calls; None until it is lowered. A view has none.
    steps: list[Step] | None = None
    # The nodes that it stands for, if a pass has made it of others.
    parts: list["OpNode"] = field(default_factory=list)

    @property
    def acts(self) -> bool:
        """Whether it must run even if nothing uses it, as an effect or a check must."""
        return any(step.acts for step in self.steps or ())

    @property
    def reads(self) -> set[int]:
        return {value.slot for value in self.inputs if value}

    @property
    def writes(self) -> set[int]:
        return {value.slot for value in (*self.outputs, *self.overwrites) if value}


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> str:
    return f"{dtype}{list(shape)}" + ("" if Buffer(0, 0, shape, strides, dtype).is_dense() else f" strides {strides}")


class Graph(NamedTuple):
    """Nodes that may read and write the blocks in `given`, and fill those in `results`. `draft` holds the constants."""

    draft: Draft
    nodes: list[OpNode]
    given: list[int]
    results: list[int]

    def __str__(self) -> str:
        # For each block, its number here and the names of its values: %3, and for its views %3.1, %3.2...
        names: dict[int, tuple[int, dict[tuple, str]]] = {}

        def name(value: Buffer) -> str:
            number, known = names.setdefault(value.slot, (len(names), {}))
            return known.setdefault(identity(value), f"%{number}.{len(known)}" if known else f"%{number}")

        def declared(value: Buffer) -> str:
            return f"{name(value)}: {_layout(value.shape, value.strides, value.dtype)}"

        lines = [f"input {declared(self.draft.whole(block))}" for block in self.given]
        for node in self.nodes:
            for value in node.inputs:
                if value and value.slot not in names:
                    block = self.draft.blocks[value.slot]
                    number = f" = {block.values}" if not block.shape and not block.on_gpu else ""
                    lines.append(f"constant {declared(value)}{number}")
            arguments = [name(value) if value else "None" for value in node.inputs]
            arguments += [f"{key}={option!r}" for key, option in node.options.items()]
            call = f"{node.op.name}({', '.join(arguments)})"
            call += f"; writes {', '.join(map(name, node.overwrites))}" if node.overwrites else ""
            made = ", ".join(declared(value) for value in node.outputs if value)
            lines.append(f"{made} = {call}" if made else call)
        return "\n".join([*lines, f"return {', '.join(f'%{names[b][0]}' for b in self.results if b in names)}"])
