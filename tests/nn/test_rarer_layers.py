"""Lazy layers, pruning, fusion, and the rarer losses and poolings, against PyTorch."""

import copy
import importlib
import pickle

import numpy as np
import pytest

import autodiff as ad
import nn
import nn.functional as F
from tests.twins import assert_same_results, built_twice, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(size_average|deprecated|Lazy modules)")
both_meanings = pytest.mark.parametrize("meaning", ["rng", "pytorch_meaning"], ids=["native", "alias"])


def agree(torch, rng, call, *shapes):
    """`call(lib, *inputs)` has the same values and gradients."""
    layers = nn.Identity(), torch.nn.Identity()
    assert_same_results(torch, layers, lambda lib, _, *x: call(lib, *x), [rng.normal(size=shape) for shape in shapes])


@both_meanings
@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("Linear", (3,), (2, 5)),
        ("Conv2d", (4, 3, 1, 1, 1, 2), (2, 6, 4, 4)),
        ("Conv1d", (4, 3), (6, 5)),
        ("ConvTranspose1d", (4, 2, 2, 0, 1, 2, False), (2, 6, 3)),
        ("BatchNorm1d", (), (4, 3)),
        ("InstanceNorm2d", (), (2, 3, 2, 2)),
    ],
)
def test_lazy_layers(torch, rng, name, args, shape, meaning, request):
    request.getfixturevalue(meaning)
    x, theirs = rng.normal(size=shape), getattr(torch.nn, f"Lazy{name}")(*args).double()
    theirs(torch.tensor(x))
    called, loaded = (pickle.loads(pickle.dumps(getattr(nn, f"Lazy{name}")(*args).double())) for _ in range(2))
    held = list(called.parameters())
    called.load_state_dict(copy.deepcopy(called).state_dict())
    assert called.has_uninitialized_params()
    called(ad.tensor(x))
    assert type(called) is getattr(nn, name) and called.weight is held[0] and type(held[0]) is nn.Parameter
    assert called.weight.any() and not called._may_have_hooks
    assert [x.shape for x in called.state_dict().values()] == [x.shape for x in theirs.state_dict().values()]
    loaded.load_state_dict({key: ad.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    assert_same_results(torch, (loaded, theirs), lambda lib, layer, x: layer(x), [x])
    assert repr(loaded) == repr(called)


def test_a_lazy_member_refuses_what_would_do_nothing():
    layer = nn.LazyLinear(2)
    for use in (nn.init.normal_, nn.init.zeros_, lambda weight: weight.numel()):
        with pytest.raises(ValueError, match="has no shape yet"):
            use(layer.weight)
    with pytest.raises(RuntimeError, match="missing keys"):
        layer.load_state_dict({"weight": ad.ones(2, 3)})
    assert layer(ad.ones(5)).shape == (2,)


@both_meanings
def test_pruning(torch, rng, meaning, request):
    request.getfixturevalue(meaning)
    models = built_twice(torch, lambda lib: lib.nn.Sequential(lib.nn.Linear(6, 5), lib.nn.Linear(5, 4)).double())
    for lib, (first, second) in zip((ad, torch), models, strict=True):
        prune = importlib.import_module(f"{lib.__name__}.nn.utils.prune")
        prune.ln_structured(first, "weight", 1, 2, 0)
        prune.ln_structured(first, "weight", 0.3, 1, 1)
        prune.l1_unstructured(first, "weight", 0.25)
        prune.l1_unstructured(second, "bias", 1, importance_scores=lib.tensor([3.0, 1, 2, 4]).double())
        prune.global_unstructured([(first, "weight"), (second, "weight")], prune.L1Unstructured, amount=0.3)
        prune.remove(second, "weight")
        assert prune.is_pruned(first)
    assert list(models[0].state_dict()) == list(models[1].state_dict())
    assert_same_results(torch, models, lambda lib, model, x: model(x), [rng.normal(size=(3, 6))])
    assert copy.deepcopy(models[0])[0].weight_mask.tolist() == models[1][0].weight_mask.tolist()


def test_building_without_initialising():
    layer = nn.utils.skip_init(nn.Conv1d, 2, 3, 4, dtype=ad.float64)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((3, 2, 4), ad.float64, "cpu")
    assert layer.share_memory().weight.is_shared() and layer.weight.requires_grad


def test_pruning_at_random_and_in_error():
    layer = nn.utils.prune.random_structured(nn.Linear(4, 6), "weight", 0.5, 0)
    assert sorted(layer.weight_mask.sum(1).tolist()) == [0, 0, 0, 4, 4, 4]
    assert nn.utils.prune.random_unstructured(layer, "weight", 5).weight_mask.sum() == 7
    with pytest.raises(ValueError, match="more than the 6"):
        nn.utils.prune.l1_unstructured(layer, "bias", 7)
    assert isinstance(layer.bias, nn.Parameter)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(2, 4, 3), (3, 2, 5)),
        (nn.ConvTranspose1d(6, 4, 2, groups=2), (3, 6, 5)),
        (nn.Linear(2, 4, False), (3, 2)),
    ],
)
def test_fusion_with_batch_norm(layer, shape):
    norm, x = nn.BatchNorm1d(4), ad.randn(shape)
    norm.load_state_dict({key: ad.rand(4) + 0.5 for key in ("weight", "bias", "running_mean", "running_var")})
    fuse = nn.utils.fuse_linear_bn_eval if x.ndim == 2 else nn.utils.fuse_conv_bn_eval
    with pytest.raises(ValueError, match="evaluation mode"):
        fuse(layer.train(), norm)
    ad.testing.assert_close(fuse(layer.eval(), norm.eval())(x), norm(layer(x)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_for_several_labels(torch, rng, reduction):
    labels, shares = [[3, 0, -1, 1], [2, 2, 1, 0], [-1, 0, 0, 0]], rng.random((3, 4))

    def call(lib, x):
        hinge = lib.nn.MultiLabelMarginLoss(reduction=reduction)
        soft = lib.nn.MultiLabelSoftMarginLoss(lib.tensor(shares[0]), reduction=reduction)
        return hinge(x, lib.tensor(labels)), hinge(x[0], lib.tensor(labels[0])), soft(x, lib.tensor(shares))

    agree(torch, rng, call, (3, 4))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [None, 2])
def test_linear_cross_entropy(torch, rng, reduction, rows):
    def build(lib):
        options = lib.nn.LinearCrossEntropyOptions(batch_chunk_size=rows) if rows and lib is ad else None
        settings = {"weight": lib.tensor([1.0, 2, 3, 4]), "ignore_index": 3, "reduction": reduction, "options": options}
        return lib.nn.LinearCrossEntropyLoss(3, 4, bias=True, **settings).double()

    layers, x = built_twice(torch, build), rng.normal(size=(5, 3))
    assert_same_results(torch, layers, lambda lib, layer, x: layer(x, lib.tensor([0, 3, 2, 1, 2])), [x])


def test_adaptive_softmax(torch, rng):
    def call(lib, layer, x):
        labels = lib.tensor([0, 9, 4, 1, 7, 3])
        chosen = layer.predict(x * 5).double()
        return *layer(x, labels), *layer(x[1], labels[1]), layer.log_prob(x), chosen

    layers = twins(torch, "AdaptiveLogSoftmaxWithLoss", 8, 10, [2, 5], 2.0, True)
    assert_same_results(torch, layers, call, [rng.normal(size=(6, 8))])


@pytest.mark.parametrize(
    ("size", "options"), [((9, 7), {"output_ratio": 0.6}), ((6, 7, 8), {"output_size": (3, 1, 5)})]
)
def test_fractional_pooling(torch, rng, size, options):
    shifts = rng.random((2, 3, len(size)))

    def call(lib, x):
        kind = getattr(lib.nn, f"FractionalMaxPool{len(size)}d")
        y, indices = kind(2, return_indices=True, _random_samples=lib.tensor(shifts), **options)(x)
        return y, indices.double()

    agree(torch, rng, call, (2, 3, *size))
    assert F.fractional_max_pool2d_with_indices(ad.randn(3, 8, 8), 2, 4)[1].shape == (3, 4, 4)


@pytest.mark.parametrize("static", [False, True])
def test_attention_as_a_function(torch, rng, static):
    def call(lib, x, memory, weight, bias, last, fixed):
        options = {"use_separate_proj_weight": True, "q_proj_weight": weight[:4], "k_proj_weight": weight[4:8, :3]}
        options |= {"v_proj_weight": weight[8:, :3], "key_padding_mask": lib.eye(2, 5, dtype=lib.bool)}
        options |= {"static_k": fixed} if static else {}
        arguments = 4, 2, None, bias, None, None, True, 0.5, last, None, False
        outputs = lib.nn.functional.multi_head_attention_forward(x, memory, memory, *arguments, **options)
        return *outputs, fixed.sum()

    agree(torch, rng, call, (3, 2, 4), (5, 2, 3), (12, 4), (12,), (4, 4), (4, 5, 2))


def test_attention_survives_a_passing_change_of_its_weight(pytorch_meaning):
    layer, x, gradients = nn.MultiheadAttention(4, 2), ad.randn(3, 4, requires_grad=True), []
    base = layer.out_proj._parameters.pop("weight")
    for is_undone in (False, True):
        layer.out_proj.weight = base + 1
        y = layer(x, x, x)[0].square().sum()
        if is_undone:
            layer.out_proj.weight.data -= 1
        gradients += ad.autograd.grad(y, x)
    assert gradients[0].equal(gradients[1])


def test_older_spellings(torch, rng):
    def call(lib, x, y):
        F, labels = lib.nn.functional, lib.tensor([0, 2])
        losses = F.mse_loss(x, y, False), F.l1_loss(x, y, reduce=False), F.cross_entropy(x, labels, None, False, 2)
        layers = lib.nn.SmoothL1Loss(None, None, "sum", 0.5)(x, y), lib.nn.KLDivLoss(size_average=False)(x, y.exp())
        maps = F.upsample_bilinear(x[None, None], 5), F.upsample_nearest(x[None, None], scale_factor=2)
        others = F.softmax(x, 1, _stacklevel=5), F.sigmoid(input=x)
        return *losses, *layers, *maps, *others, F.max_pool1d_with_indices(x, 2)[1].double()

    agree(torch, rng, call, (2, 3), (2, 3))
    with pytest.raises(TypeError, match="write reduction='sum'"):
        F.mse_loss(ad.ones(1), ad.ones(1), "sum")
    with pytest.raises(TypeError, match="dtype by keyword"):
        F.softmax(ad.ones(1), 0, ad.float64)


@pytest.mark.filterwarnings("ignore:.*(target (size|has shape)|has no dim|num_features)")
def test_what_only_the_alias_allows(torch, rng, pytorch_meaning):
    def call(lib, x, y):
        F, labels = lib.nn.functional, lib.tensor([0.0, 1, -1]).double()
        broadcast = F.mse_loss(x[:, :1], y[:, 0]), F.huber_loss(x, y[0]), F.kl_div(x, y[0].exp(), reduction="sum")
        unsigned = F.hinge_embedding_loss(x[:, 0], labels), F.cosine_embedding_loss(x, y, labels)
        return *broadcast, *unsigned, F.softmax(lib.stack([x, y])), lib.nn.InstanceNorm1d(7)(x[None])

    agree(torch, rng, call, (3, 4), (3, 4))
    with pytest.warns(UserWarning, match="likely to give a wrong loss"):
        F.l1_loss(ad.ones(3, 1), ad.ones(3))


def test_pytorchs_base_classes(torch, rng):
    def build(lib):
        inner = nn.layers.convolution if lib is ad else torch.nn.modules.conv

        class Own(inner._ConvNd):
            def forward(self, x):
                return lib.conv1d(x, self.weight) if lib is torch else F.conv1d(x, self.weight)

        convolution = Own(2, 3, (2,), (1,), (1,), (1,), False, (0,), 1, False, "zeros")
        assert list(convolution._reversed_padding_repeated_twice) == [1, 1]
        assert lib.nn.GRU(1, 1, bias=False)._flat_weights_names == ["weight_ih_l0", "weight_hh_l0"]
        assert lib.nn.RNNCellBase(2, 3, True, 5).weight_hh.shape == (15, 3) and lib.nn.RNN(1, 1).mode == "RNN_TANH"
        assert not isinstance(lib.nn.EmbeddingBag(1, 1), lib.nn.Embedding)
        return convolution.double()

    assert_same_results(torch, built_twice(torch, build), lambda lib, layer, x: layer(x), [rng.normal(size=(1, 2, 4))])


@pytest.mark.parametrize("rank", [2, 3])
def test_drop_block(torchvision, torch, rank):
    shape, name = (8, 50, *[7] * rank), f"DropBlock{rank}d"
    ours, theirs = (
        getattr(nn.ops, name)(0.2, 3)(ad.ones(shape)),
        getattr(torchvision.ops, name)(0.2, 3)(torch.ones(shape)),
    )
    assert ours.mean().item() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose((ours == 0).float().mean().item(), (theirs == 0).float().mean().item(), atol=0.04)
    pool = getattr(F, f"max_pool{rank}d")
    whole_blocks = 1 - pool((ours != 0).float(), 3, 1)
    assert (pool(F.pad(whole_blocks, [2] * 2 * rank), 3, 1) == (ours == 0)).all()


def test_blocks_of_torchvision(torchvision, torch, rng):
    def build(lib):
        ops = nn.ops if lib is ad else torchvision.ops
        return lib.nn.Sequential(ops.Conv3dNormActivation(2, 3, dilation=2), ops.Permute([0, 2, 3, 4, 1])).double()

    x = rng.normal(size=(2, 2, 3, 3, 3))
    assert_same_results(torch, built_twice(torch, build), lambda lib, layer, x: layer(x), [x])
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert set(nn.ops.stochastic_depth(ad.ones(50, 2), 0.5, "row").sum(1).tolist()) == {0, 4}
