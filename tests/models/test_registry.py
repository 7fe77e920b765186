"""Finding models by name, and classifiers as backbones."""

import fnmatch
import functools
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import autodiff as ad
import nn

WITHOUT_MAPS = ("hmax_mini", "lecun1989_mini", "neocognitron_mini")
WITH_MAPS = [name for name in fnmatch.filter(nn.models.names("classification"), "*_mini") if name not in WITHOUT_MAPS]


def test_models_load_on_first_access():
    script = "import sys, nn; assert 'autodiff.nn.models' not in sys.modules; nn.models.names()"
    script += "; assert not {'huggingface_hub', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("ResNet-18", {}, ValueError, "no model is named 'ResNet-18'. Close names: resnet18"),
        ("resnet18", {"classes": 3}, TypeError, "no option 'classes'. Its options are .*num_classes"),
        ("resnet18", {"num_classes": 0}, ValueError, "num_classes must be a positive integer, got 0"),
        ("resnet18", {"in_channels": 1.5}, ValueError, "in_channels must be a positive integer"),
        ("resnet18", {"out_strides": (8,)}, ValueError, "needs features_only"),
        ("resnet18", {"replace_stride_with_dilation": [True]}, ValueError, "needs 3 flags"),
        ("resnet18", {"stem": "tall"}, ValueError, "stem must be one of"),
        ("resnet_mini", {"features_only": True, "out_strides": (4, 8)}, ValueError, r"strides \[2, 4\], not \(4, 8\)"),
        ("hmax_mini", {"features_only": True}, TypeError, "HMAX has no feature maps"),
        ("inception_v4_mini", {"aux_logits": True}, ValueError, "no auxiliary heads"),
        ("regnet_mini", {"w_m": 1}, ValueError, "w_m > 1"),
    ],
)
def test_a_mistake_is_named(name, options, error, message):
    with pytest.raises(error, match=message):
        nn.models.create(name, **options)


def test_a_family_registers_its_variants(monkeypatch):
    monkeypatch.setattr("nn.models.registry._VARIANTS", {})
    nn.models.register("generative", nn.Linear, {"line": {"in_features": 2, "out_features": 3}})
    assert nn.models.create("line", out_features=5).weight.shape == (5, 2)
    assert nn.models.create("line").weight.shape == (3, 2)
    assert nn.models.names() == nn.models.names("generative") == ["line"] and nn.models.names("detection") == []
    with pytest.raises(ValueError, match="taken"):
        nn.models.register("generative", nn.Linear, {"line": {}})
    with pytest.raises(ValueError, match="task must be one of"):
        nn.models.names("classify")
    with pytest.raises(ValueError, match="needs a classifier"):
        nn.models.create("line", features_only=True)


@pytest.mark.parametrize("name", WITH_MAPS)
def test_a_backbone_has_the_classifiers_keys_and_the_maps_that_it_declares(name):
    model = nn.models.create(name)
    before = model.state_dict()
    backbone = nn.models.Backbone(model)
    assert all(ad.equal(value, before[key]) for key, value in backbone.state_dict().items())
    assert all(layer.training for layer in backbone.modules())
    maps = backbone(ad.randn(2, 1 if name.startswith("le") else 3, 128, 128))
    assert {stride: map.shape[1] for stride, map in maps.items()} == backbone.channels
    # Unpadded layers lose a few pixels.
    assert all(-4 <= map.shape[2] - 128 // stride <= 0 for stride, map in maps.items())
    sum(map.sum() for map in maps.values()).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0"])
def test_the_maps_are_timms(torch, timm, name, tmp_path):
    whole, expected = timm.create_model(name), timm.create_model(name, features_only=True)
    expected.load_state_dict(whole.state_dict(), strict=False)
    timm.models._hub.save_for_hf(whole, tmp_path, safe_serialization=True)
    backbone = nn.models.create(name, tmp_path / "model.safetensors", features_only=True)
    for layer in backbone.modules():
        layer.training = not isinstance(layer, nn.StochasticDepth)
    ad.manual_seed(0)
    maps = backbone(x := ad.randn(4, 3, 64, 96))
    assert list(maps) == expected.feature_info.reduction()
    for found, other in zip(maps.values(), expected(torch.tensor(x.numpy())), strict=True):
        assert_allclose(found.numpy(), other.detach().numpy(), atol=1e-3)


def test_strides_follow_dilation_and_later_layers_are_left_out():
    create = functools.partial(nn.models.create, "resnet18", width=8, features_only=True)
    assert create(replace_stride_with_dilation=[False, True, True]).channels == {2: 8, 4: 8, 8: 64}
    backbone = create(out_strides=(16, 4))
    assert list(backbone(ad.randn(2, 3, 32, 32))) == [4, 16]
    assert {key.split(".")[0] for key in backbone.state_dict()} == {"conv1", "bn1", "layer1", "layer2", "layer3"}


def test_a_backbone_runs_a_layer_that_was_replaced():
    backbone = nn.models.create("vgg_mini", features_only=True, out_strides=(1,))
    backbone.features[2] = nn.Sigmoid()
    assert backbone(ad.randn(2, 3, 8, 8))[1].min() > 0
