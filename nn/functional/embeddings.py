"""Looking up rows by their indices."""

import operator

import numpy as np

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import InputError
from autodiff.kernels import Lookup, to_host
from autodiff.ops.index.gathering import as_index
from autodiff.ops.index.lookups import embed, gather_along
from autodiff.ops.neural import losses
from autodiff.ops.routes.records import remembered

__all__ = ["embedding", "embedding_bag", "one_hot"]
_EMBEDDING = Lookup("embedding", 0)


@remembered
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` (count, width) at the indices `input` (...), as (..., width).

    Row `padding_idx` gets no gradient. With `max_norm`, the rows used are first shrunk to it in place. With
    `scale_grad_by_freq`, a row's gradient is divided by its number of uses. Gradients are dense, whatever `sparse` is.
    """
    weight = as_operand(weight)
    if weight.ndim != 2:
        raise InputError(f"embedding: expected a weight of shape (count, width), got {weight.shape}")
    count = weight.shape[0]
    if padding_idx is not None and not -count <= padding_idx < count:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {count} rows")
    index = as_index(input, "embedding")
    if max_norm is not None:
        with ad.no_grad():
            rows = gather_along(weight, index, how=_EMBEDDING)
            norms = rows.norm(norm_type, -1, keepdim=True)
            weight[index] = ad.where(norms > max_norm, rows * max_norm / (norms + 1e-7), rows)
    if padding_idx is None:
        rows = gather_along(weight, index, how=_EMBEDDING)
    else:
        rows = embed(weight, index, how=_EMBEDDING, frozen=operator.index(padding_idx) % count)
    if scale_grad_by_freq:
        uses = ad.bincount(index.flatten(), minlength=count)[index]
        rows = rows.detach() + (rows - rows.detach()) / uses[..., None]
    return rows


def _bag_sizes(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> np.ndarray:
    if offsets is None:
        return np.full(len(input), input.shape[1])
    edges = to_host(offsets.long()._values("embedding_bag"))
    edges = edges if include_last_offset else np.append(edges, len(input))
    sizes = edges[1:] - edges[:-1]
    if offsets.ndim != 1 or not edges.size or edges[0] != 0 or edges[-1] != len(input) or (sizes < 0).any():
        raise InputError(f"embedding_bag: offsets must rise from 0 to at most {len(input)}, got {offsets}")
    return sizes


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the embeddings in each bag, as (bags, width). An empty bag gives 0.

    The bags are the rows of `input` (bags, L), or the runs of `input` (N,) that start at `offsets`.
    """
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise InputError(f"embedding_bag: mode must be 'sum' or, without weights, 'mean' or 'max', got {mode!r}")
    if input.ndim != (2 if offsets is None else 1):
        raise InputError(f"embedding_bag: expected indices (bags, L), or (N,) with offsets, got shape {input.shape}")
    if per_sample_weights is not None and per_sample_weights.shape != input.shape:
        raise InputError(f"embedding_bag: weights of shape {per_sample_weights.shape} for indices of {input.shape}")
    if offsets is None and padding_idx is None and input.shape[1] and mode != "max":
        rows = embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq)
        rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
        return rows.sum(1) if mode == "sum" else rows.mean(1)
    indices, sizes = input.flatten(), _bag_sizes(input, offsets, include_last_offset)
    bags = ad.tensor(np.arange(len(sizes)).repeat(sizes), device=input.device)
    rows = embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    if padding_idx is not None:
        kept = indices != padding_idx % len(weight)
        rows, bags = rows[kept], bags[kept]
    empty = rows.new_zeros((len(sizes), rows.shape[1]))
    if mode == "max":
        return empty.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax", include_self=False)
    sums = empty.index_add(0, bags, rows)
    return sums if mode == "sum" else sums / ad.bincount(bags, minlength=len(sizes)).clamp(min=1)[:, None]


def one_hot(input: Operand, num_classes: int = -1) -> Tensor:
    """Indices (...) as int64 rows (..., num_classes) with a 1 at the index; by default, as wide as needed."""
    tensor = as_operand(input)
    count = int(tensor.amax()) + 1 if num_classes == -1 else num_classes
    return losses.one_hot(tensor, count=operator.index(count))
