"""The GPU's kernels against PyTorch in float64, at sizes that take their vector, split and cuBLAS paths."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels.cuda import tuning
from autodiff.kernels.registry import REGISTRY, load
from autodiff.trees import leaves


def assert_near(got, want, tolerance):
    got, want = got.detach().cpu().numpy(), want.detach().numpy()
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= tolerance * max(np.linalg.norm(want), 1e-2)


def sequential(*names_and_args):
    return lambda nn: nn.Sequential(*(getattr(nn, name)(*args) for name, *args in names_and_args))


LAYERS = {
    "linear": (lambda nn: nn.Linear(36, 20), (3, 50, 36)),
    "conv": (lambda nn: nn.Conv2d(8, 12, 3, 2, 1), (4, 8, 10, 9)),
    "conv 1d": (lambda nn: nn.Conv1d(3, 4, 2, dilation=3), (2, 3, 17)),
    "conv 3d": (lambda nn: nn.Conv3d(2, 4, 3, padding=1), (2, 2, 4, 5, 3)),
    "depthwise": (lambda nn: nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 7, 7)),
    "transposed": (lambda nn: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 6)),
    "batch norm": (lambda nn: nn.BatchNorm2d(5), (16, 5, 48, 48)),
    "batch norm, channels-last": (
        sequential(("Conv2d", 2, 40, 1, 1, 0, 1, 1, False), ("BatchNorm2d", 40), ("SiLU",)),
        (8, 2, 12, 12),
    ),
    "batch norm, rectified": (sequential(("BatchNorm1d", 7), ("ReLU",)), (2100, 7)),
    "group norm": (lambda nn: nn.GroupNorm(2, 8), (3, 8, 10, 10)),
    "layer norm": (lambda nn: nn.LayerNorm(300), (5, 40, 300)),
    "max pool": (lambda nn: nn.MaxPool2d(3, 2, 1), (2, 8, 13, 12)),
    "average pool": (lambda nn: nn.AvgPool2d(3, 2, 1, True, False), (2, 4, 12, 11)),
    "global pool": (sequential(("MaxPool2d", 1), ("AdaptiveAvgPool2d", 1)), (2, 12, 20, 20)),
    "softmax": (lambda nn: nn.Softmax(1), (3, 20000)),
    "upsample": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), (2, 3, 5, 6)),
    "lstm": (lambda nn: nn.LSTM(5, 132, 2, bidirectional=True), (3, 6, 5)),
    "gru": (lambda nn: nn.GRU(5, 35), (4, 5, 5)),
    "rnn": (lambda nn: nn.RNN(5, 8, nonlinearity="relu"), (4, 3, 5)),
    "transformer": (lambda nn: nn.TransformerEncoderLayer(16, 2, 32, 0.0), (9, 3, 16)),
}


def compare(torch, rng, build, shape, dtype):
    theirs, ours = build(torch.nn).double(), build(ad.nn).to("cuda", dtype)
    ours.load_state_dict(theirs.state_dict())
    x, found = rng.standard_normal(shape) + 1, []
    for layer, given in ((ours, ad.tensor(x, dtype, "cuda")), (theirs, torch.tensor(x))):
        outputs = leaves(layer(given.requires_grad_()))
        sum((3 * y).sin().sum() for y in outputs).backward()
        found.append([*outputs, given.grad, *(p.grad for p in layer.parameters()), *layer.buffers()])
    for got, want in zip(*found, strict=True):
        assert got.is_cuda
        assert_near(got, want, 2e-3 if dtype == ad.float32 else 1e-9)


@pytest.mark.parametrize("dtype", [ad.float32, ad.float64], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, dtype, torch, rng):
    compare(torch, rng, *LAYERS[name], dtype)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_large_recurrent_steps_go_through_cublas(kind, torch, rng, monkeypatch):
    monkeypatch.setattr(tuning, "FUSED_STEP_PRODUCTS", 0)
    compare(torch, rng, lambda nn: getattr(nn, kind)(3, 7, bidirectional=True), (3, 5, 3), ad.float64)


LARGE_SHAPES = [pytest.param(shape, marks=pytest.mark.large) for shape in ((3, 40004), (33, 5, 130))]


@pytest.mark.parametrize("shape", [(70000,), (9001, 8), (6, 700, 12), *LARGE_SHAPES])
def test_reductions_over_every_axis(shape, rng):
    values = rng.standard_normal(shape).astype(np.float32)
    for array in (values, values.T, values[1:]):
        x = ad.tensor(values, device="cuda")
        x = x if array is values else x.T if array.shape != values[1:].shape else x[1:]
        for dim in (*range(x.ndim), tuple(range(x.ndim))):
            np.testing.assert_allclose(x.sum(dim).cpu(), array.sum(dim, np.float64), rtol=1e-6, atol=1e-6)
            np.testing.assert_array_equal(x.amax(dim).cpu(), array.max(dim))
            np.testing.assert_array_equal((x > 0).sum(dim).cpu(), (array > 0).sum(dim))
        np.testing.assert_array_equal(x.argmin(0).cpu(), array.argmin(0))


@pytest.mark.parametrize("shape", [(300, 1000), (2, 4, 70, 70)])
def test_cross_entropy(shape, torch, rng):
    scores, weight = rng.standard_normal(shape), rng.random(shape[1])
    labels, found = rng.integers(-1, shape[1], shape[:1] + shape[2:]), []
    for lib, device, dtype in ((ad, "cuda", ad.float32), (torch, "cpu", torch.float64)):
        x, w = (lib.tensor(array, dtype=dtype, device=device) for array in (scores, weight))
        y = lib.tensor(labels, device=device)
        loss = lib.nn.functional.cross_entropy(x.requires_grad_(), y, w, ignore_index=-1, label_smoothing=0.1)
        loss.backward()
        found.append((loss, x.grad))
    for got, want in zip(*found, strict=True):
        assert_near(got, want, 1e-5)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "RAdam"])
def test_optimizer_updates_many_parameters_at_once(name, torch, rng):
    starts, found = [rng.standard_normal(size) for size in (1, 2500, 1024, *range(70))], []
    for lib, device in ((ad, "cuda"), (torch, "cpu")):
        parameters = [lib.tensor(start, device=device, requires_grad=True) for start in starts]
        optimizer = getattr(lib.optim, name)(parameters, lr=0.1, weight_decay=0.01)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            optimizer.step()
        found.append(lib.cat(parameters))
    assert_near(*found, 1e-6)


def test_a_seed_gives_the_same_dropout_and_draws_on_both_devices():
    found = []
    for device in ("cpu", "cuda"):
        ad.manual_seed(3)
        x = ad.randn(4, 6, 5, 7, device=device).transpose(1, 2)
        found.append((ad.nn.functional.dropout(x, 0.3) + ad.rand_like(x)).cpu())
    np.testing.assert_allclose(*found, atol=1e-6)


def test_forbidding_tf32_keeps_float32_precision(torch, rng, monkeypatch):
    x, weight = rng.standard_normal((8, 64, 16, 16)), rng.standard_normal((64, 64, 3, 3))
    want = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(weight))
    operands = [ad.tensor(array, ad.float32, "cuda") for array in (x, weight)]
    assert_near(ad.nn.functional.conv2d(*operands), want, 1e-5)
    monkeypatch.setattr(ad.backends.cudnn, "allow_tf32", True)
    assert_near(ad.nn.functional.conv2d(*operands), want, 1e-3)
    a, b = (ad.tensor(x.reshape(-1, 256), ad.float32, "cuda") for _ in range(2))
    assert_near(a @ b.T, torch.tensor(x.reshape(-1, 256) @ x.reshape(-1, 256).T), 1e-5)


def test_every_entry_for_the_gpu_names_a_function():
    for name, kernel in REGISTRY.items():
        for entry in kernel.entries.get("cuda", {}).values():
            assert callable(getattr(load(entry.module), name))
