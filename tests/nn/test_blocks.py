"""Each block against its formula, written in NumPy and SciPy from its state_dict, and against finite differences."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, softmax

import autodiff as ad
import nn


def relu(x):
    return np.maximum(x, 0)


def join(*maps):
    return np.concatenate(maps, 1)


def pooled(x, reduce, fill):
    return reduce(
        sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill), (3, 3), (2, 3)), (4, 5)
    )


class State:
    """Layers in NumPy, by their keys. Convolutions pad to keep the size, and normalisations are in training."""

    def __init__(self, block):
        self.values = {key: value.numpy() for key, value in block.state_dict().items()}

    def linear(self, key, x):
        return x @ self.values[f"{key}.weight"].T + self.values[f"{key}.bias"]

    def conv(self, key, x, stride=1, gap=1):
        weight = self.values[f"{key}.weight"]
        groups, spans = x.shape[1] // weight.shape[1], [(n - 1) * gap + 1 for n in weight.shape[2:]]
        x = np.pad(x, [(0, 0), (0, 0), *((n // 2, n // 2) for n in spans)])
        windows = sliding_window_view(x, spans, (2, 3))[:, :, ::stride, ::stride, ::gap, ::gap]
        pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
        y = join(*(np.einsum("nchwij,kcij->nkhw", *pair) for pair in pairs))
        return y + self.values.get(f"{key}.bias", np.zeros(1))[:, None, None]

    def norm(self, key, x, eps=1e-5):
        x = (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)
        return x * self.values[f"{key}.weight"][:, None, None] + self.values[f"{key}.bias"][:, None, None]

    def stage(self, key, x, **options):
        return relu(self.norm(f"{key}.1", self.conv(f"{key}.0", x, **options)))

    def tower(self, key, x, *kernels):
        for i, kernel in enumerate(kernels):
            x = self.unit(f"{key}.{i}", x, kernel)
        return x

    def unit(self, key, x, kernel=1):
        assert self.values[f"{key}.conv.weight"].shape[2:] == tuple(np.broadcast_to(kernel, 2))
        return relu(self.norm(f"{key}.bn", self.conv(f"{key}.conv", x), 1e-3))


def basic(s, x):
    return relu(x + s.norm("bn2", s.conv("conv2", relu(s.norm("bn1", s.conv("conv1", x))))))


def bottleneck(s, x):
    assert s.values["conv2.weight"].shape == (4, 2, 3, 3)
    y = relu(s.norm("bn2", s.conv("conv2", relu(s.norm("bn1", s.conv("conv1", x))), 2, 2)))
    return relu(s.norm("bn3", s.conv("conv3", y)) + s.norm("downsample.1", s.conv("downsample.0", x, 2)))


def preactivated_basic(s, x):
    x = relu(s.norm("bn1", x))
    return s.conv("conv2", relu(s.norm("bn2", s.conv("conv1", x, 2)))) + s.conv("downsample.0", x, 2)


def preactivated_bottleneck(s, x):
    y = x
    for i in (1, 2, 3):
        y = s.conv(f"conv{i}", relu(s.norm(f"bn{i}", y)))
    return x + y


def inverted(s, x):
    return x + s.norm("conv.3", s.conv("conv.2", s.stage("conv.1", s.stage("conv.0", x).clip(0, 6)).clip(0, 6)))


def dense(s, x):
    for key in ("denselayer1", "denselayer2"):
        y = s.conv(f"{key}.conv1", relu(s.norm(f"{key}.norm1", x)))
        x = join(x, s.conv(f"{key}.conv2", relu(s.norm(f"{key}.norm2", y))))
    return x


def transition(s, x):
    return s.conv("conv", relu(s.norm("norm", x)))[..., :2, :2].mean((2, 3), keepdims=True)


def fire(s, x):
    x = relu(s.conv("squeeze", x))
    return relu(join(s.conv("expand1x1", x), s.conv("expand3x3", x)))


def inception(second, third, *pooling):
    return lambda s, x: join(
        s.unit("branch1", x),
        s.tower("branch2", x, 1, *second),
        s.tower("branch3", x, 1, *third),
        s.unit("branch4.1", pooled(x, *pooling)),
    )


def residual_inception(*branches):
    return lambda s, x: relu(
        x
        + 0.1 * s.conv("project", join(*(s.tower(f"branches.{i}", x, *kernels) for i, kernels in enumerate(branches))))
    )


def highway(s, x):
    gate = expit(s.linear("gate", x))
    return gate * relu(s.linear("transform", x)) + (1 - gate) * x


def excited(s, x):
    return x * expit(s.conv("fc2", relu(s.conv("fc1", x.mean((2, 3), keepdims=True)))))


def selective(s, x):
    near, far = s.stage("branches.0", x), s.stage("branches.1", x, gap=2)
    a, b = np.split(s.conv("select", s.stage("fuse", (near + far).mean((2, 3), keepdims=True))), 2, 1)
    return expit(a - b) * near + expit(b - a) * far


def transformed(s, x):
    from scipy.ndimage import map_coordinates

    thetas = s.linear("regressor", x.reshape(2, -1)).reshape(2, 2, 3) + np.eye(2, 3)
    points = np.array([[-0.5, 0.5], [0, 0], [1, 1]])
    places = ((thetas @ points + 1) * 3 - 1)[:, ::-1] / 2
    return np.array(
        [
            [[map_coordinates(plane, at, order=1, mode="grid-constant")] for plane in image]
            for image, at in zip(x, places, strict=True)
        ]
    )


def non_local(mode):
    def formula(s, x):
        rows = x.reshape(2, 4, 9).swapaxes(1, 2)
        a, b = (rows if mode == "gaussian" else s.linear(key, rows) for key in ("theta", "phi"))
        b = b.swapaxes(1, 2)
        weights = {"dot_product": a @ b / 9, "concatenation": relu(a[..., :1] + b[:, :1]) / 9}.get(
            mode, softmax(a @ b, 2)
        )
        return x + s.linear("out", weights @ s.linear("g", rows)).swapaxes(1, 2).reshape(x.shape)

    return lambda: nn.NonLocalBlock(4, mode=mode), formula


def gabor(s, x):
    angle, frequency, sigma, aspect, phase = (
        s.values[key][..., None, None] for key in ("angle", "frequency", "sigma", "aspect", "phase")
    )
    turned = (np.arange(-2, 3) + 1j * np.arange(-1, 2)[:, None]) * np.exp(-1j * angle)
    envelope = np.exp(-(turned.real**2 + aspect**2 * turned.imag**2) / (2 * sigma**2))
    s.values["filters.weight"] = envelope * np.cos(frequency * turned.real + phase)
    return s.conv("filters", x)


ROW, COLUMN = (1, 5), (5, 1)
BLOCKS = {
    "mlp": (lambda: nn.MLP(3, [4, 2]), lambda s, x: s.linear("3", relu(s.linear("0", x)))),
    "conv_norm": (
        lambda: nn.Conv2dNormActivation(4, 2, (3, 1), 2, dilation=2),
        lambda s, x: relu(s.norm("1", s.conv("0", x, 2, 2))),
    ),
    "mlp_conv": (lambda: nn.MLPConv(4, [3, 2], 3, padding=1), lambda s, x: relu(s.conv("2", relu(s.conv("0", x))))),
    "highway": (lambda: nn.Highway(3), highway),
    "basic": (lambda: nn.BasicBlock(4, 4), basic),
    "resnext": (lambda: nn.Bottleneck(4, 1, 2, groups=2, base_width=128, dilation=2), bottleneck),
    "preactivated_basic": (lambda: nn.PreActBasicBlock(4, 2, 2), preactivated_basic),
    "preactivated_bottleneck": (lambda: nn.PreActBottleneck(4, 1), preactivated_bottleneck),
    "inverted": (lambda: nn.InvertedResidual(4, 4, 1, 2), inverted),
    "dense": (lambda: nn.DenseBlock(2, 4, 2, 1), dense),
    "transition": (lambda: nn.Transition(4, 2), transition),
    "fire": (lambda: nn.Fire(4, 2, 1, 3), fire),
    "inception": (lambda: nn.Inception(4, 1, 2, 1, 2, 1, 1, wide_kernel=5), inception([3], [5], np.max, -np.inf)),
    "two_threes": (lambda: nn.FactoredInception(4, 1, 2, 1, 2, 1, 1), inception([3], [3, 3], np.mean, 0)),
    "factored": (
        lambda: nn.FactoredInception(4, 1, 2, 1, 2, 1, 1, n=5),
        inception([ROW, COLUMN], [ROW, COLUMN] * 2, np.mean, 0),
    ),
    "residual_inception": (lambda: nn.ResidualInception(4, 2), residual_inception([1], [1, 3], [1, 3, 3])),
    "residual_factored": (lambda: nn.ResidualInception(4, 2, n=5), residual_inception([1], [1, ROW, COLUMN])),
    "excitation": (lambda: nn.SqueezeExcitation(4, 3), excited),
    "selective": (lambda: nn.SelectiveKernel(4, 2, min_width=3), selective),
    "transformer": (lambda: nn.SpatialTransformer(nn.Identity(), 36, (1, 2)), transformed),
    **{mode: non_local(mode) for mode in nn.NonLocalBlock.MODES},
    "depthwise": (
        lambda: nn.DepthwiseSeparableConv2d(4, 2, 3, 2, 1, depth_multiplier=2),
        lambda s, x: s.conv("pointwise", s.conv("depthwise", x, 2)),
    ),
    "spatial": (
        lambda: nn.SpatiallySeparableConv2d(4, 2, (3, 5), 2, (1, 2)),
        lambda s, x: s.conv("horizontal", s.conv("vertical", x))[..., ::2, ::2],
    ),
    "resize": (lambda: nn.ResizeConv2d(4, 1), lambda s, x: s.conv("conv", np.kron(x, np.ones((2, 2))))),
    "gabor": (lambda: nn.GaborConv2d(4, 2, (3, 5), padding="same"), gabor),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_formula_and_gradients(name, rng):
    build, formula = BLOCKS[name]
    ad.manual_seed(0)
    block, x = build().double(), rng.standard_normal((2, 4, 3, 3))
    with ad.no_grad():
        for parameter in block.parameters():
            parameter += ad.tensor(rng.normal(0, 0.1, parameter.shape))
    y = block(ad.tensor(x))
    np.testing.assert_allclose(y.detach().numpy(), formula(State(block), x), atol=1e-9, strict=True)
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in block.parameters())
    assert ad.gradcheck(lambda x: block(x).sin().sum(), [x])


def test_blocks_that_start_as_the_identity():
    x = ad.randn(2, 4, 3, 5)
    np.testing.assert_allclose(nn.SpatialTransformer(nn.Identity(), 60)(x).detach().numpy(), x.numpy(), atol=1e-5)
    assert ad.equal(nn.NonLocalBlock(4)(x.unsqueeze(2)), x.unsqueeze(2))


@pytest.mark.parametrize("mode", ["row", "batch"])
def test_stochastic_depth(mode):
    ad.manual_seed(0)
    layer, x = nn.StochasticDepth(0.75, mode), ad.ones(20, 2, 3)
    draws = np.array([layer(x).numpy() for _ in range(300)])
    assert set(draws.ravel()) == {0, 4} and abs(draws.mean() - 1) < 0.3
    assert not draws.std((2, 3)).any() and draws.std(1).any() == (mode == "row")
    assert layer.eval()(x) is x


def test_causal_convolution_sees_only_the_past():
    layer, x = nn.CausalConv1d(1, 1, 2, dilation=2, bias=False), ad.tensor([[[1.0, 2, 3, 4]]])
    layer.load_state_dict({"weight": ad.tensor([[[10.0, 1]]])})
    assert layer(x).tolist() == [[[1, 2, 13, 24]]]


def test_deformable_layer_without_offsets_is_a_convolution():
    layer, plain, x = nn.DeformConv2d(4, 2, 3, 2, 1, groups=2), nn.Conv2d(4, 2, 3, 2, 1, groups=2), ad.randn(2, 4, 5, 6)
    plain.load_state_dict(layer.state_dict())
    assert ad.allclose(layer(x, ad.zeros(2, 18, 3, 3), ad.ones(2, 9, 3, 3)), plain(x), atol=1e-5)


def test_learned_groups_keep_their_heaviest_inputs():
    layer = nn.LearnedGroupConv2d(3, 4, groups=2, condense_factor=3)
    weight = ad.tensor([[3.0, 0, -1], [4, 1, 1], [0, 1, -6], [0, 0, 8]]).reshape(4, 3, 1, 1)
    layer.load_state_dict({"weight": weight}, strict=False)
    assert layer.group_lasso().item() == pytest.approx(17 + 2**0.5)
    layer.condense()
    assert layer.mask.tolist() == [[True, False, True], [False, True, True]]
    layer.condense()
    x = ad.tensor([1.0, 10, 100]).reshape(1, 3, 1, 1)
    assert layer(x).flatten().tolist() == [3, 4, -600, 800] and ad.gradcheck(layer, [x])
    layer.group_lasso().backward()
    np.testing.assert_allclose(
        layer.weight.grad.flatten(1).numpy(), [[0.6, 0, 0], [0.8, 0, 0], [0, 0, -0.6], [0, 0, 0.8]], 1e-6
    )
    with pytest.raises(RuntimeError, match="stages"):
        layer.condense()
