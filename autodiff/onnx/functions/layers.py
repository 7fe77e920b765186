"""Sorting, products and layers."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from autodiff import dtypes
from autodiff.core import Tensor, as_operand
from autodiff.onnx.forms.indexing import padded
from autodiff.onnx.functions.table import as_numbers, made, meaning, takes
from autodiff.onnx.graph import concatenate
from autodiff.onnx.sizes import has_sizes, pinned, same
from autodiff.onnx.tracer import Tracer
from autodiff.trees import leaves


@takes("sort", "argsort", "median", "nanmedian", "mode")
def _sort(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    with tracer.changed(meanings={"sorted_positions": {"count": None}}):
        return plain(*args, **kwargs)


@takes("topk")
def _topk(tracer: Tracer, plain: Callable, input: Tensor, k: Any, *args: Any, **kwargs: Any) -> Any:
    return meaning(tracer, {"sorted_positions": {"count": (k := as_numbers(k))}}, plain, input, k, *args, **kwargs)


@takes("matmul")
def _matmul(tracer: Tracer, plain: Callable, input: Any, other: Any) -> Any:
    a, b = as_operand(input), as_operand(other)
    if not (tracer.is_traced(a) or tracer.is_traced(b)) or a._trace or b._trace or a._array.dtype != b._array.dtype:
        return NotImplemented
    with tracer.paused():
        result = plain(a, b).clone()
    return tracer.bind(result, tracer.value_of(a).op("MatMul", tracer.value_of(b)))


def _of_ranks(*names: str) -> list[str]:
    return [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]


@takes("linear", "batch_norm", "recurrent_layer", *_of_ranks("conv", "conv_transpose", "lp_pool"))
def _for_any_size(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    """The forms of these functions' ops take nothing from the input's size."""
    if plain.__name__ == "recurrent_layer" and (args[5][-1] is not None or args[2].ndim == 2):
        return NotImplemented  # it is made of other ops
    return meaning(tracer, {}, plain, *pinned(args), **pinned(kwargs))


def _named(plain: Callable, args: tuple, kwargs: dict) -> dict[str, Any]:
    bound = inspect.signature(plain).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _per_axis(given: Any, rank: int) -> list[Any]:
    found = as_numbers(given)
    return found * (rank if len(found) == 1 else 1) if isinstance(found, list) else [found] * rank


@takes(*_of_ranks("max_pool", "avg_pool"))
def _pool(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    given, rank = _named(plain, args, kwargs), int(plain.__name__[-2])
    x, kernel = given["input"], _per_axis(given["kernel_size"], rank)
    is_usual = (
        not any(leaves(given["padding"])) and not given.get("return_indices") and not given.get("divisor_override")
    )
    if has_sizes(kernel) and same(kernel, x.shape[-rank:]) and is_usual:
        return (x.amax if "max" in plain.__name__ else x.mean)(tuple(range(-rank, 0)), True)
    meanings = {name: {"ceil_mode": given["ceil_mode"]} for name in ("max_pool", "avg_pool")}
    return meaning(tracer, meanings, plain, *pinned(args), **pinned(kwargs))


@takes(*_of_ranks("adaptive_max_pool", "adaptive_avg_pool"))
def _adaptive_pool(tracer: Tracer, plain: Callable, input: Tensor, output_size: Any, *args: Any, **kwargs: Any) -> Any:
    wanted = _per_axis(output_size, rank := int(plain.__name__[-2]))
    lengths = [n if m is None else m for n, m in zip(input.shape[-rank:], wanted, strict=False)]
    meanings = {name: {"lengths": lengths} for name in ("max_pool", "avg_pool")}
    return meaning(tracer, meanings, plain, input, wanted, *args, **kwargs)


@takes("interpolate")
def _interpolate(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    given = _named(plain, args, kwargs)
    sizes, scales = as_operand(given["input"]).shape[2:], None
    if given["size"] is None and given["scale_factor"] is not None:
        scales = [int(k) if k == int(k) else k for k in pinned(_per_axis(given["scale_factor"], len(sizes)))]
        lengths = [math.floor(n * k) for n, k in zip(sizes, scales, strict=False)]
    else:
        lengths = _per_axis(given["size"], len(sizes))
        given["size"] = given["size"] if given["size"] is None else lengths
    if given["input"]._array.dtype not in dtypes.FLOATING:
        pinned((sizes, lengths))
    options = {"lengths": lengths, "scales": None if given["recompute_scale_factor"] else scales}
    return meaning(tracer, {"resample": options, "avg_pool": {"lengths": lengths}}, plain, **given)


@takes("dropout")
def _dropout(
    tracer: Tracer, plain: Callable, input: Any, p: float = 0.5, training: bool = True, *_: Any, **__: Any
) -> Any:
    if training and p:
        raise tracer.refuse("dropout is on, and draws random numbers", "Pass training=self.training to it")
    return NotImplemented


@takes("unfold")
def _unfold(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    given = _named(plain, args, kwargs)
    if "kernel_size" not in given or given["input"].ndim != 4 or not has_sizes(given["input"].shape[2:]):
        return NotImplemented  # the method of this name has a form
    axes = zip(*(_per_axis(given[name], 2) for name in ("kernel_size", "dilation", "padding", "stride")), strict=True)
    x, graph = tracer.value_of(given["input"]), tracer.graph
    for dim, (taps, gap, padding, step) in zip((2, 4), axes, strict=True):
        x = padded(x, widths=[(padding, padding), *[(0, 0)] * (dim == 2)])
        count = (x.shape[dim] - gap * (taps - 1) - 1) // step + 1
        x = x.at(dim, (graph.arange(taps) * gap).unsqueeze(1) + graph.arange(count) * step)
    batch, channels, height, rows, width, columns = x.shape
    return made(tracer, x.moved(3, 4).reshape(batch, channels * height * width, rows * columns), plain, **given)


@takes("grid_sample")
def _grid_sample(tracer: Tracer, plain: Callable, *args: Any, **kwargs: Any) -> Any:
    given, opset = _named(plain, args, kwargs), tracer.graph.opset
    if opset < 16 or given["input"].ndim != 4 or given["input"]._array.dtype != dtypes.float32:
        return NotImplemented
    if given["mode"] == "bicubic":  # whose padding ONNX applies before it finds the taps, and not to each
        return NotImplemented
    x, grid = (tracer.value_of(given[name]) for name in ("input", "grid"))
    mode = given["mode"].removeprefix("bi") if opset >= 20 else given["mode"]
    options = {"padding_mode": given["padding_mode"], "align_corners": int(bool(given["align_corners"]))}
    return made(tracer, x.op("GridSample", x.like(grid), mode=mode, **options), plain, **given)


@takes("align_regions")
def _align_regions(tracer: Tracer, plain: Callable, *args: Any) -> Any:
    maps, scales, level, images, corners, (height, width), samples, aligned = args
    options = {"output_height": height, "output_width": width, "sampling_ratio": max(samples, 0)}
    if tracer.graph.opset >= 16:
        options["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    elif aligned:
        return NotImplemented
    regions, parts, rows = [*map(tracer.value_of, (corners, images))], [], []
    for i, (x, scale) in enumerate(zip(maps, pinned(scales), strict=True)):
        if level is not None:
            rows.append((tracer.value_of(level) == i).op("NonZero").at(0, 0))
        own = [y.at(0, rows[-1]) for y in regions] if rows else regions
        parts.append(tracer.value_of(x).op("RoiAlign", *own, spatial_scale=float(scale), **options))
    value, count = concatenate(parts, 0), regions[0].shape[0]
    if rows:  # back into the boxes' order
        value = value.at(0, concatenate(rows, 0).op("TopK", [count], largest=0, outputs=2, shape=[count])[1])
    return made(tracer, value, plain, *args)
