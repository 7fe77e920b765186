"""Counting the arithmetic of matrix products, convolutions, attention and recurrent layers."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

from autodiff.core import Node, Sweep
from autodiff.inspection.notes import Origin, maker
from autodiff.inspection.observer import Application, Observer, tensors_in
from autodiff.inspection.text import Table

__all__ = ["FlopCounterMode"]


def flops_of(application: Application, result: Any) -> int:
    """Twice the multiplications that an op's definition has, whatever method its kernel takes; 0 for other ops."""
    shapes: list[tuple[int, ...]] = [getattr(x, "shape", ()) for x in application.arrays]
    match application.op.name:
        case "linear" | "matmul":
            return 2 * result.numel() * shapes[0][-1]
        case "conv":
            return 2 * result.numel() * math.prod(shapes[1][1:])
        case "conv_transposed":
            return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
        case "attention":
            return 2 * math.prod(result.shape[:-1]) * shapes[1][-2] * (shapes[0][-1] + shapes[2][-1])
        case "recurrent":
            return 2 * math.prod(shapes[0][:-1]) * sum(math.prod(shape) for shape in shapes[3:] if len(shape) == 2)
        case "contraction":
            how = application.params["how"]
            return 2 * math.prod(dict(zip(how.left + how.right, shapes[0] + shapes[1], strict=True)).values())
    return 0


class FlopCounterMode(Observer):
    """Count the FLOPs of a block, forward and backward, by op and by module. With `display`, print them at its end.

    A multiplication and its addition count as two. Elementwise ops, norms and reductions count as none.
    """

    def __init__(self, mods: Any = None, depth: int = 2, display: bool = True, custom_mapping: None = None) -> None:
        if custom_mapping:
            raise NotImplementedError("FlopCounterMode takes no custom_mapping, as tapegrad has no ATen ops to map")
        super().__init__()
        self.depth, self.display = depth, display
        self.flop_counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._of_rules: dict[Node, tuple[Origin, int]] = {}

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._of_rules.clear()
        if self.display:
            print(self.get_table())

    def _count(self, origin: Origin, op: str, flops: int) -> None:
        modules = [f"{origin.calls[0].kind}.{call.name}" for call in origin.calls[1:]]
        for name in dict.fromkeys(["Global", *(call.kind for call in origin.calls[:1]), *modules]):
            self.flop_counts[name][op] += flops

    def on_op(self, application: Application, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        if flops := flops_of(application, result):
            self._count(application.origin, application.op.name, flops)
            if node := next((maker(x._node) for x in tensors_in(result) if x._node), None):
                # Each factor's gradient is one more product. Attention also makes its scores again.
                factors = sum(parent is not None for parent in node.parents[:2])
                times = {"attention": 2.5, "recurrent": 2}.get(application.op.name, factors)
                self._of_rules[node] = application.origin, int(flops * times)
        return result

    def on_node(self, sweep: Sweep, proceed: Callable[[Node, Any], None], node: Node, g: Any) -> None:
        if known := self._of_rules.get(node):
            self._count(known[0], f"{node.name()} backward", known[1])
        proceed(node, g)

    def get_total_flops(self) -> int:
        """The count of the whole block."""
        return sum(self.flop_counts.get("Global", {}).values())

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        """For "Global" and for each module, with its children, the count of each op."""
        return {module: dict(counts) for module, counts in self.flop_counts.items()}

    def get_table(self, depth: int | None = None) -> str:
        """The counts as text, for modules down to `depth`."""
        shown = {name: ops for name, ops in self.flop_counts.items() if name.count(".") < (depth or self.depth or 999)}
        rows = [[name, op, flops] for name, ops in shown.items() for op, flops in ops.items()]
        return Table(["module", "op", "FLOPs"], rows, f"{self.get_total_flops():,} FLOPs in all").text()
