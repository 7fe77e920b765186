"""Random factories, and the methods that fill a tensor with draws."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor, as_operand, mode, primitive, wrap
from autodiff.core.levels import levels
from autodiff.devices import CPU, META, Device, default, for_new_tensor
from autodiff.dtypes import DType
from autodiff.errors import DtypeError, InputError
from autodiff.ops.declare import Sizes, function, in_fallback, method, op, require
from autodiff.ops.effects import effect, recorder
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.overriding import overridable
from autodiff.ops.tensors.creation import LikeOptions, Options, created, new_shape, takes_out, with_device_of
from autodiff.random.generators import Generator, current_generator, spare
from autodiff.random.twister import Twister, coin_flips

__all__ = [
    "bernoulli", "multinomial", "normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "randperm",
]  # fmt: skip
# From this many normal draws on, the stream gives only a key, for a kernel. Changing it changes what a seed draws.
_BULK_NORMALS = 8192


class DrawOptions(Options, total=False):
    """The keywords of every random factory."""

    generator: Generator | None


class DrawLikeOptions(DrawOptions, LikeOptions):
    """The keywords of a random factory that takes its parameters' shape."""


def draw(sample: Callable, shape: tuple[int, ...], generator: Generator | None = None, **options: Any) -> Tensor:
    """The tensor `sample(numpy_generator, shape)`. Every random op draws through here; vmap may add leading axes."""
    batches: list[Any] = [level for level in levels() if level.draws_apart()]
    shape = (*(batch.size for batch in batches), *shape)

    is_meta = (options or default.device) and for_new_tensor(options.get("device")) is META

    def values() -> Any:
        if is_meta:  # a batch of no draws shows the dtype
            return kernels.repeated_zero(shape, sample(spare.stream, (0, *shape)).dtype)
        return sample((generator or current_generator()).borrow_stream(), shape)

    if recorder() and (device := options.pop("device", None)) is not None:
        # An op, which a replay repeats.
        result = wrap(effect("a random draw", values)).to(device)
        result.requires_grad = options.get("requires_grad", False)
    else:
        result = created(effect("a random draw", values), **options)
    for batch in batches:
        result = batch.lift(result)
    return result


def in_order_of(model: Tensor, make: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
    """`make(model.shape)`. PyTorch's draws go through a transposed view in the order of its memory."""
    if not pytorch.mersenne_twister or model._recipe is None or model.is_contiguous():
        return make(model.shape)
    order = np.argsort([-step for step in model.stride()], kind="stable").tolist()
    return make(tuple(model.shape[dim] for dim in order)).permute(np.argsort(order).tolist())


def _below(bound: float, dtype: np.dtype) -> float:
    """The 16-bit float just under `bound`, once that is rounded: the most that a draw from below it may round to."""
    return kernels.quietly(lambda: np.nextafter(dtype.type(bound), dtype.type(-math.inf)).item())


def _sampler(distribution: str, dtype: DType, name: str) -> Callable:
    """A sampler for `draw` that calls a method of NumPy's generator: twice for each complex number."""
    dtype = dtypes.as_dtype(dtype)
    if dtype not in dtypes.INEXACT:
        raise DtypeError(f"{name} draws floats or complex numbers, not {dtype}")

    def sample(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        if dtype in dtypes.NARROW_FLOATS:
            values = _sampler(distribution, dtypes.FALLBACK[dtype], name)(rng, shape)
            values = np.asarray(kernels.rounded(values, dtype))
            if distribution == "random":
                values[values == 1] = 0 if pytorch.mersenne_twister else _below(1, dtype)
            return values
        is_bulk = distribution == "standard_normal" and type(rng) is not Twister and math.prod(shape) >= _BULK_NORMALS
        if dtype in dtypes.FLOATING and is_bulk:
            key = rng.bit_generator.random_raw(2).view(np.uint32).astype(np.int64)
            return kernels.standard_normal(key, kernels.repeated_zero(shape, dtype))
        if dtype in dtypes.FLOATING:
            return getattr(rng, distribution)(shape, dtype)
        parts = getattr(rng, distribution)((*shape, 2), np.finfo(dtype).dtype)
        return parts.view(dtype)[..., 0] * (math.sqrt(0.5) if distribution == "standard_normal" else 1)

    return sample


def _like(
    factory: Callable, model: Operand, dtype: DType = None, memory_format: object = None, **options: Any
) -> Tensor:
    model = as_operand(model)
    options = with_device_of(model, options) | {"dtype": model.dtype if dtype is None else dtype}
    if options.get("requires_grad"):  # a leaf is no view
        return factory(size=model.shape, **options)
    return in_order_of(model, lambda shape: factory(size=shape, **options))


@takes_out
def rand(*lengths: Sizes, size: Sizes | None = None, dtype: DType = None, **options: Unpack[DrawOptions]) -> Tensor:
    """Uniform draws from [0, 1), in the given shape. Random factories also take `generator`."""
    return draw(_sampler("random", dtype, "rand"), new_shape(lengths, size, "rand"), **options)


@takes_out
def randn(*lengths: Sizes, size: Sizes | None = None, dtype: DType = None, **options: Unpack[DrawOptions]) -> Tensor:
    """Standard normal draws, in the given shape. The parts of complex ones have variance 1/2."""
    return draw(_sampler("standard_normal", dtype, "randn"), new_shape(lengths, size, "randn"), **options)


def rand_like(input: Operand, **options: Unpack[DrawLikeOptions]) -> Tensor:
    """`rand` in the shape and dtype of `input`."""
    return _like(rand, input, **options)


def randn_like(input: Operand, **options: Unpack[DrawLikeOptions]) -> Tensor:
    """`randn` in the shape and dtype of `input`."""
    return _like(randn, input, **options)


def _whole_range(dtype: np.dtype) -> tuple[int, int]:
    """The lowest and highest of the consecutive whole numbers that a dtype holds."""
    if dtype in dtypes.EXACT:
        return dtypes.BOUNDS[dtype]
    limit = int(2 / dtypes.float_info(dtype).eps)
    return -limit, limit


def _check_holds(dtype: np.dtype, low: int, high: int, name: str) -> None:
    lowest, highest = _whole_range(dtype)
    if low < lowest or high - 1 > highest:
        raise InputError(f"{name}: {dtype} cannot hold every whole number in [{low}, {high})")


@takes_out
def randint(
    low: int = 0,
    high: Sizes | None = None,
    size: Sizes | None = None,
    *,
    dtype: DType = None,
    **options: Unpack[DrawOptions],
) -> Tensor:
    """Whole numbers from [low, high), of shape `size`; `randint(high, size)` starts from 0."""
    given: tuple = (0, low, high) if size is None else (0, low, size) if high is None else (low, high, size)
    start, stop = map(int, given[:2])
    if start >= stop:
        raise InputError(f"randint: there is no whole number in [{start}, {stop})")
    shape, dtype = new_shape((), given[2], "randint"), dtypes.as_dtype(dtypes.int64 if dtype is None else dtype)
    _check_holds(dtype, start, stop, "randint")
    return draw(lambda rng, shape: rng.integers(start, stop, shape).astype(dtype, copy=False), shape, **options)


def randint_like(input: Operand, low: int = 0, high: int | None = None, **options: Unpack[DrawLikeOptions]) -> Tensor:
    """`randint` in the shape and dtype of `input`; a single bound is `high`."""
    low, high = (0, low) if high is None else (low, high)
    return _like(randint, input, low=low, high=high, **options)


@takes_out
def randperm(n: int, *, dtype: DType = None, **options: Unpack[DrawOptions]) -> Tensor:
    """0, ..., n - 1 in a random order."""
    shape, dtype = new_shape((n,), None, "randperm"), dtypes.as_dtype(dtypes.int64 if dtype is None else dtype)
    _check_holds(dtype, 0, n, "randperm")
    if mode.generator is not None and options.get("generator") is None:
        options["generator"] = mode.generator.for_permutation()

    def sample(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        rows = rng.permuted(np.broadcast_to(np.arange(n), shape), axis=-1) if shape[1:] else rng.permutation(n)
        return rows.astype(dtype, copy=False)

    return draw(sample, shape, **options)


def _drawn_on(tensor: Tensor) -> Device:
    """Where the draws that are to fill a tensor are made, whatever the default device is."""
    return META if tensor.is_meta else default.device and CPU


def _draws_for(tensor: Tensor, distribution: str, generator: Generator | None, name: str) -> Tensor:
    """Draws in the shape of a tensor, and in the dtype that computes for it."""
    sample = _sampler(distribution, dtypes.FALLBACK[tensor.dtype], name)
    return in_order_of(tensor, lambda shape: draw(sample, shape, generator, device=_drawn_on(tensor)))


@method
def uniform_(tensor: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform draws from [from_, to), and return the tensor."""
    if from_ > to:
        raise InputError(f"uniform_: the lower bound {from_} exceeds the upper bound {to}")
    if tensor.is_meta:
        return tensor
    start = from_ + from_ * 1j if tensor.dtype in dtypes.COMPLEX else from_
    values = _draws_for(tensor, "random", generator, "uniform_") * (to - from_) + start
    if tensor.dtype in dtypes.NARROW_FLOATS:
        most = max(from_, _below(float(to), tensor.dtype))
        values = values.to(tensor.dtype)
        values = values.masked_fill(values > most, from_ if pytorch.mersenne_twister else most)
    return tensor.copy_(values)


def _normals_for(tensor: Tensor, mean: float, std: float, generator: Generator | None) -> Tensor:
    if std < 0:
        raise InputError(f"normal_: std cannot be negative, got {std}")
    return _draws_for(tensor, "standard_normal", generator, "normal_") * std + mean


@method
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal draws, and return the tensor."""
    return tensor if tensor.is_meta else tensor.copy_(_normals_for(tensor, mean, std, generator))


@method
def exponential_(tensor: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential draws of mean 1 / lambd, and return the tensor."""
    if not lambd > 0:
        raise InputError(f"exponential_: lambd must be positive, got {lambd}")
    return tensor.copy_(_draws_for(tensor, "standard_exponential", generator, "exponential_") * (1 / lambd))


@method
def log_normal_(tensor: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with draws whose logarithms are normal with `mean` and `std`, and return the tensor."""
    return tensor.copy_(_normals_for(tensor, mean, std, generator).exp())


@method
def cauchy_(tensor: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with Cauchy draws, half of which lie within `sigma` of `median`; return the tensor."""
    if not sigma > 0:
        raise InputError(f"cauchy_: sigma must be positive, got {sigma}")
    angles = _draws_for(tensor, "random", generator, "cauchy_") * math.pi - math.pi / 2
    return tensor.copy_(angles.tan() * sigma + median)


@method
def geometric_(tensor: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers of trials up to the first success, which has probability p; return the tensor."""
    if not 0 < p <= 1:
        raise InputError(f"geometric_: p must lie in (0, 1], got {p}")
    return tensor.copy_(
        draw(lambda rng, shape: rng.geometric(p, shape), tensor.shape, generator, device=_drawn_on(tensor))
    )


@method
def random_(
    tensor: Tensor, from_: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fill with whole numbers from [from_, to), and return the tensor. One bound is `to`; none, the dtype's limit."""
    if from_ is None and to is None:
        to = _whole_range(tensor.dtype)[1] + 1
    return tensor.copy_(randint_like(tensor, from_ or 0, to, generator=generator))


@function
def normal(
    mean: Operand = 0.0, std: Operand = 1.0, size: Sizes | None = None, **options: Unpack[DrawLikeOptions]
) -> Tensor:
    """Normal draws for broadcast tensors or numbers `mean` and `std`, or of shape `size`. They carry no gradient."""
    if options.get("device") is None and not isinstance(mean, Tensor) and not isinstance(std, Tensor):
        options["device"] = default.device
    mean, std = (x.detach().to(options.get("dtype")) for x in promoted([mean, std], to_float=True))
    require(std >= 0, std, "normal: std cannot be negative")
    shape = check_broadcast("normal", mean.shape, std.shape, new_shape((), size, "normal"))
    requires_grad = options.pop("requires_grad", False)
    noise = randn(shape, **with_device_of(mean, with_device_of(std, options)) | {"dtype": dtypes.FALLBACK[mean.dtype]})
    result = (noise * in_fallback(std) + in_fallback(mean)).to(mean.dtype)
    return result.requires_grad_() if requires_grad else result


@function
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """A Poisson draw for each rate in `input`, in its dtype."""
    require((input >= 0) & (input < math.inf), input, "poisson: rates must be finite and not negative")
    rates = np.array(kernels.to_host(input._values("poisson")))
    shape, device = input.shape, input.device
    return draw(lambda rng, shape: rng.poisson(rates, shape).astype(rates.dtype), shape, generator, device=device)


@function
def binomial(count: Operand, prob: Operand, generator: Generator | None = None) -> Tensor:
    """The successes in `count` trials of probability `prob`, for each element of the two, broadcast."""
    trials, p = promoted([count, _probabilities(prob, "binomial") if isinstance(prob, Tensor) else prob], to_float=True)
    require((trials >= 0) & (trials % 1 == 0), trials, "binomial: counts must be whole numbers of 0 or more")
    shape, dtype = check_broadcast("binomial", trials.shape, p.shape), p._array.dtype
    n, chances = (kernels.to_host(x._values("binomial")).astype(float) for x in (trials, p))
    return draw(
        lambda rng, shape: rng.binomial(n.astype(int), chances, shape).astype(dtype), shape, generator, device=p.device
    )


def _probabilities(p: Operand, name: str) -> Tensor:
    p = (p if isinstance(p, Tensor) else as_operand(np.asarray(p, float))).detach()
    require((p >= 0) & (p <= 1), p, f"{name}: probabilities must lie in [0, 1]")
    return p


def _coin_flips(p: Operand, model: Tensor, generator: Generator | None, name: str) -> Tensor:
    if isinstance(p, float) and 0 <= p <= 1:
        return draw(partial(coin_flips, p=p), model.shape, generator, device=_drawn_on(model))
    p = _probabilities(p, name)
    # In float64, or events rarer than 2⁻²⁴ would come too often, as they do in PyTorch.
    dtype = dtypes.float32 if pytorch.mersenne_twister and p.dtype != dtypes.float64 else dtypes.float64
    return rand(model.shape, dtype=dtype, generator=generator, device=p.device) < p


@op
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability in each element of `input` (or with `p`), else 0; in its shape and dtype."""
    return _coin_flips(input if p is None else p, input, generator, "bernoulli").to(input)


@method
def bernoulli_(tensor: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, a number or a tensor, and else with 0; return the tensor."""
    return tensor.copy_(_coin_flips(p, tensor, generator, "bernoulli_"))


@primitive(batching="broadcast")
def _checked_weights(weights: np.ndarray, *, needed: int) -> np.ndarray:
    """Rows of weights in float64, of which `needed` must be above 0 in each."""
    copy = kernels.copy(weights, dtypes.float64)
    values = kernels.to_host(copy)
    if values.size and not 0 <= values.min() <= values.max() < math.inf:
        bad = values[~((values >= 0) & (values < math.inf))][0]
        raise InputError(f"multinomial: weights must be finite and not negative, got {bad}")
    if (fewest := np.add.reduce(values > 0, -1).min(initial=needed)) < needed:
        raise InputError(f"multinomial: each row needs at least {needed} weights above 0, got {fewest}")
    return copy


@primitive(batching="expand")
def _choices(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    totals = kernels.recurrence(None, weights, reverse=False)
    return kernels.insertion_points(totals / totals[..., -1:], uniform, right=True)


@op
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices (num_samples,) or (N, num_samples), drawn in proportion to the weights (C,) or (N, C)."""
    if input.ndim not in (1, 2) or num_samples < 1:
        raise InputError(f"multinomial: cannot draw {num_samples} samples from weights of shape {input.shape}")
    needed = 1 if replacement else num_samples
    weights = _checked_weights(input.detach(), needed=needed)
    if needed > 1 or (pytorch.mersenne_twister and num_samples == 1):
        # With Gumbel noise, the order of the logarithms is that of draws made one after another.
        noise = draw(lambda rng, shape: rng.gumbel(size=shape), weights.shape, generator, device=input.device)
        return (weights.log() + noise).topk(num_samples).indices
    shape = (*weights.shape[:-1], num_samples)
    return _choices(weights, draw(lambda rng, shape: rng.random(shape), shape, generator, device=input.device))


overridable(globals())
