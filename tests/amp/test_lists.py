"""Which functions autocast lowers or widens, against PyTorch."""

import re

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.ops.casting import POLICIES, Policy
from autodiff.trees import leaves
from tests.table import all_cases
from tests.twins import built_twice

F = nn.functional
CASES = all_cases()
# These are on none of PyTorch's lists. There they come out in 16 bits through their steps, and here in float32.
WIDER_HERE = re.compile(
    r"distributions (Normal|Independent|Multi|Bernoulli)|linalg (pinv|matrix_|norm)|cov|F.gaussian|F.mse_loss-weight"
    r"|affine_grid|pad_sequence"
)
# The order in which several factors are multiplied decides there whether the last product is lowered.
ORDER_MATTERS = {"einsum-ij,ij,->j", "einsum-ij,jk,kl,l,m->im"}
# Cases that multiply matrices on their way to a float32 result.
HAS_PRODUCTS = "linalg|einsum|distributions Multi|F.large_margin"


def dtype_names(result):
    tensors = leaves(tuple(result) if isinstance(result, tuple) else result)
    return [str(y.dtype).removeprefix("torch.") for y in tensors if hasattr(y, "dtype")]


def operands(lib, case, narrowed=0):
    """The inputs in float32, but for the first `narrowed` floats."""
    tensors = [lib.tensor(x) for x in case.arrays(np.float32)]
    for i in [i for i, x in enumerate(tensors) if x.is_floating_point()][:narrowed]:
        tensors[i] = tensors[i].bfloat16()
    return tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [x for x in CASES if x.torch and x.name not in ORDER_MATTERS], ids=lambda x: x.name)
def test_results_have_pytorchs_dtypes(case, torch):
    for narrowed in (0, 1, len(case.inputs)):
        try:
            with torch.autocast("cpu"):
                want = dtype_names(case.call(torch, *operands(torch, case, narrowed)))
        except (RuntimeError, ValueError, TypeError):
            assert narrowed or "linalg" in case.name or "complex" in case.name
            continue
        with ad.autocast("cpu"):
            got = dtype_names(case.call(ad, *operands(ad, case, narrowed)))
        if WIDER_HERE.match(case.name):
            got = [theirs if ours == "float32" else ours for ours, theirs in zip(got, want, strict=True)]
        assert got == want


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_forward_mode_lowers_what_a_plain_call_does_and_no_more(case):
    tensors = operands(ad, case)
    moved = [i for i, x in enumerate(tensors) if x.is_floating_point()][:1]

    def call(*xs):
        return case.call(ad, *(xs[0] if i in moved else x for i, x in enumerate(tensors)))

    def pushed():
        primals = tuple(tensors[i] for i in moved)
        return leaves(ad.jvp(call, primals, tuple(map(ad.ones_like, primals))))

    if moved:
        with ad.autocast("cpu"):
            plain, found = case.call(ad, *tensors), pushed()
        assert dtype_names(found)[: len(dtype_names(plain))] == dtype_names(plain)
        if "bfloat16" not in dtype_names(plain) and not re.match(HAS_PRODUCTS, case.name):
            for got, want in zip(found, pushed(), strict=True):
                assert got is want is None or np.array_equal(got.numpy(), want.numpy(), equal_nan=True)


def test_every_function_that_pytorch_lists_is_listed(torch):
    names = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    names = {re.sub(r"aten::(linalg_|fft_)?|\..*", "", name) for name in names}
    ours = {name for name in names if any(hasattr(home, name) for home in (ad, ad.linalg, ad.fft, F))}
    in_their_bodies = {"cat", "stack", "linear", *(name for name in ours if name.startswith("conv"))}
    second_names = {"inverse", "pinverse", "grid_sampler"}  # of `inv`, `pinv` and `grid_sample`
    assert ours - POLICIES.keys() == in_their_bodies | second_names
    assert all(any(hasattr(home, name) for home in (ad, ad.linalg, ad.fft, F)) for name in POLICIES)
    assert not ours & {name for name, policy in POLICIES.items() if policy is Policy.KEEP}


LAYERS = {
    "Linear": (lambda nn: nn.Linear(6, 4), (5, 6)),
    "Conv1d": (lambda nn: nn.Conv1d(2, 4, 3, padding=1, padding_mode="reflect"), (2, 2, 6)),
    "ConvTranspose2d": (lambda nn: nn.ConvTranspose2d(2, 3, 2, 2), (2, 2, 3, 3)),
    "BatchNorm2d": (lambda nn: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh()), (3, 2, 5, 5)),
    "GroupNorm": (lambda nn: nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.AvgPool2d(2)), (3, 2, 6, 6)),
    "LayerNorm": (lambda nn: nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.LayerNorm(8)), (5, 6)),
    "PReLU": (lambda nn: nn.PReLU(), (5, 6)),
    "spectral_norm": (lambda nn: nn.utils.spectral_norm(nn.Linear(6, 4)), (5, 6)),
    "TransformerEncoderLayer": (lambda nn: nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu"), (4, 2, 8)),
    **{name: (lambda nn, name=name: getattr(nn, name)(6, 4), (3, 2, 6)) for name in ("RNN", "GRU", "LSTM")},
    **{name: (lambda nn, name=name: getattr(nn, name)(6, 4), (2, 6)) for name in ("RNNCell", "GRUCell", "LSTMCell")},
}


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.large)])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_pytorchs_dtypes_and_float32_gradients(name, dtype, torch, rng):
    build, shape = LAYERS[name]
    x, found = rng.standard_normal(shape, np.float32), []
    for lib, layer in zip((ad, torch), built_twice(torch, lambda lib: build(lib.nn)), strict=True):
        # oneDNN trains no LSTM in float16.
        with lib.autocast("cpu", getattr(lib, "bfloat16" if (lib, name) == (torch, "LSTM") else dtype)):
            outputs = leaves(layer(lib.tensor(x)))
        weights = np.random.default_rng(1).standard_normal(outputs[0].shape, np.float32)
        (outputs[0] * lib.tensor(weights)).sum().backward()
        found.append([*outputs, *(parameter.grad for parameter in layer.parameters())])
    assert dtype_names(found[0]) == [kind.replace("bfloat16", dtype) for kind in dtype_names(found[1])]
    got, want = (np.concatenate([y.detach().float().numpy().ravel() for y in side]) for side in found)
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_anchors_keep_every_pixel_of_a_large_image():
    x = ad.ones(1, 1, 2, 200)
    boxes = [nn.ops.grid_anchors([(33, 33)], feature_map, 8) for feature_map in (x, x.bfloat16())]
    assert boxes[1].dtype == ad.float32 and ad.equal(*boxes)


def test_doubles_integers_and_writes_are_left_alone(rng):
    x = ad.tensor(rng.standard_normal((3, 3), np.float32))
    exact, out = x @ x, ad.empty(3, 3)
    with ad.autocast("cpu"):
        assert (x.double() @ x).dtype == ad.float64 and (x.long() @ x.long()).dtype == ad.int64
        assert ad.equal(F.linear(x, x.double()), x.double() @ x.double().T)
        assert ad.equal(ad.zeros(3, 3).addmm_(x, x), exact) and ad.equal(ad.mm(x, x, out=out), exact)
        assert (x.numpy() @ x).dtype == ad.matmul(input=x, other=x.numpy()).dtype == ad.bfloat16


def test_steps_of_functions_that_need_their_digits_are_not_lowered(rng):
    x, masks = ad.tensor(rng.standard_normal((3, 5), np.float32)), ad.tensor(rng.random((2, 40, 40)) < 0.7)
    square, layer = x[:, :3], nn.utils.parametrizations.orthogonal(nn.Linear(5, 3))

    def results():
        angles, overlaps = ad.einsum("i,j->ij", ad.arange(1000.0), x[0]), nn.ops.mask_iou(masks, masks)
        return [angles, overlaps, *ad.linalg.qr(x), square.mv(x[:, 0]), ad.cov(x), square.matrix_power(3), layer.weight]

    with ad.autocast("cpu"):
        found = results()
    assert all(map(ad.equal, found, results()))
