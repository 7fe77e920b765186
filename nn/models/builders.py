"""The classifiers as `torchvision.models` builds them, with its published weights: `resnet18(weights="DEFAULT")`."""

import enum
import functools
import re
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor

from ..data import transforms
from .pretrained import class_names
from .registry import create

_FOLDER = "https://download.pytorch.org/models"
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# For each model, its versions of weights: the file, the size of the resized image and of the crop, and any filter.
_PUBLISHED = {
    "AlexNet": "alexnet-owt-7be5be79 256 224",
    "DenseNet121": "densenet121-a639ec97 256 224",
    "DenseNet161": "densenet161-8d451a50 256 224",
    "DenseNet169": "densenet169-b2777c0a 256 224",
    "DenseNet201": "densenet201-c1103571 256 224",
    "EfficientNet_B0": "efficientnet_b0_rwightman-7f5810bc 256 224 bicubic",
    "EfficientNet_B1": "efficientnet_b1_rwightman-bac287d4 256 240 bicubic, efficientnet_b1-c27df63c 255 240",
    "EfficientNet_B2": "efficientnet_b2_rwightman-c35c1473 288 288 bicubic",
    "EfficientNet_B3": "efficientnet_b3_rwightman-b3899882 320 300 bicubic",
    "EfficientNet_B4": "efficientnet_b4_rwightman-23ab8bcd 384 380 bicubic",
    "EfficientNet_B5": "efficientnet_b5_lukemelas-1a07897c 456 456 bicubic",
    "EfficientNet_B6": "efficientnet_b6_lukemelas-24a108a5 528 528 bicubic",
    "EfficientNet_B7": "efficientnet_b7_lukemelas-c5b4e57e 600 600 bicubic",
    "EfficientNet_V2_L": "efficientnet_v2_l-59c71312 480 480 bicubic",
    "EfficientNet_V2_M": "efficientnet_v2_m-dc08266a 480 480",
    "EfficientNet_V2_S": "efficientnet_v2_s-dd5fe13b 384 384",
    "GoogLeNet": "googlenet-1378be20 256 224",
    "Inception_V3": "inception_v3_google-0cc3c7bd 342 299",
    "MNASNet0_5": "mnasnet0.5_top1_67.823-3ffadce67e 256 224",
    "MNASNet0_75": "mnasnet0_75-7090bc5f 232 224",
    "MNASNet1_0": "mnasnet1.0_top1_73.512-f206786ef8 256 224",
    "MNASNet1_3": "mnasnet1_3-a4c69d6f 232 224",
    "MobileNet_V2": "mobilenet_v2-b0353104 256 224, mobilenet_v2-7ebf99e0 232 224",
    "MobileNet_V3_Large": "mobilenet_v3_large-8738ca79 256 224, mobilenet_v3_large-5c1a4163 232 224",
    "MobileNet_V3_Small": "mobilenet_v3_small-047dcff4 256 224",
    "RegNet_X_1_6GF": "regnet_x_1_6gf-e3633e7f 256 224, regnet_x_1_6gf-a12f2b72 232 224",
    "RegNet_X_3_2GF": "regnet_x_3_2gf-f342aeae 256 224, regnet_x_3_2gf-7071aa85 232 224",
    "RegNet_X_400MF": "regnet_x_400mf-adf1edd5 256 224, regnet_x_400mf-62229a5f 232 224",
    "RegNet_X_800MF": "regnet_x_800mf-ad17e45c 256 224, regnet_x_800mf-94a99ebd 232 224",
    "RegNet_X_8GF": "regnet_x_8gf-03ceed89 256 224, regnet_x_8gf-2b70d774 232 224",
    "RegNet_Y_1_6GF": "regnet_y_1_6gf-b11a554e 256 224, regnet_y_1_6gf-0d7bc02a 232 224",
    "RegNet_Y_3_2GF": "regnet_y_3_2gf-b5a9779c 256 224, regnet_y_3_2gf-9180c971 232 224",
    "RegNet_Y_400MF": "regnet_y_400mf-c65dace8 256 224, regnet_y_400mf-e6988f5f 232 224",
    "RegNet_Y_800MF": "regnet_y_800mf-1b27b58c 256 224, regnet_y_800mf-58fc7688 232 224",
    "RegNet_Y_8GF": "regnet_y_8gf-d0d0e4a8 256 224, regnet_y_8gf-dc2b1b54 232 224",
    "ResNet101": "resnet101-63fe2227 256 224, resnet101-cd907fc2 232 224",
    "ResNet152": "resnet152-394f9c45 256 224, resnet152-f82ba261 232 224",
    "ResNet18": "resnet18-f37072fd 256 224",
    "ResNet34": "resnet34-b627a593 256 224",
    "ResNet50": "resnet50-0676ba61 256 224, resnet50-11ad3fa6 232 224",
    "ResNeXt101_32X8D": "resnext101_32x8d-8ba56ff5 256 224, resnext101_32x8d-110c445d 232 224",
    "ResNeXt101_64X4D": "resnext101_64x4d-173b62eb 232 224",
    "ResNeXt50_32X4D": "resnext50_32x4d-7cdf4587 256 224, resnext50_32x4d-1a0047aa 232 224",
    "ShuffleNet_V2_X0_5": "shufflenetv2_x0.5-f707e7126e 256 224",
    "ShuffleNet_V2_X1_0": "shufflenetv2_x1-5666bf0f80 256 224",
    "ShuffleNet_V2_X1_5": "shufflenetv2_x1_5-3c479a10 232 224",
    "ShuffleNet_V2_X2_0": "shufflenetv2_x2_0-8be3c8ee 232 224",
    "SqueezeNet1_0": "squeezenet1_0-b66bff10 256 224",
    "SqueezeNet1_1": "squeezenet1_1-b8a52dc0 256 224",
    "VGG11": "vgg11-8a719046 256 224",
    "VGG11_BN": "vgg11_bn-6002323d 256 224",
    "VGG13": "vgg13-19584684 256 224",
    "VGG13_BN": "vgg13_bn-abd245e5 256 224",
    "VGG16": "vgg16-397923af 256 224",
    "VGG16_BN": "vgg16_bn-6c64b313 256 224",
    "VGG19": "vgg19-dcbb9e9d 256 224",
    "VGG19_BN": "vgg19_bn-c79401a0 256 224",
    "Wide_ResNet101_2": "wide_resnet101_2-32ee1156 256 224, wide_resnet101_2-d733dc28 232 224",
    "Wide_ResNet50_2": "wide_resnet50_2-95faca4d 256 224, wide_resnet50_2-9ba9bcbe 232 224",
}
_TITLES = {title.lower(): title for title in _PUBLISHED}


class WeightsEnum(enum.Enum):
    """One model's published weights. `DEFAULT` is the latest version."""

    @property
    def url(self) -> str:
        """Where the file is."""
        return f"{_FOLDER}/{self.value.split()[0]}.pth"

    @property
    def meta(self) -> dict[str, Any]:
        """Under "categories", the name of each class."""
        names = [synonyms.partition(",")[0] for synonyms in class_names()]
        names[134], names[639] = "crane bird", "maillot tank suit"  # whose first names come twice
        return {"categories": names}

    def transforms(self) -> transforms.Compose:
        """From a PIL image or a tensor, to the input that these weights expect."""
        _, size, crop, interpolation, *_ = f"{self.value} bilinear".split()
        statistics = (0.5, 0.5) if "efficientnet_v2_l" in self.value else (_MEAN, _STD)
        steps = transforms.Resize(int(size), interpolation), transforms.CenterCrop(int(crop)), _as_tensor
        return transforms.Compose([*steps, transforms.ConvertImageDtype(), transforms.Normalize(*statistics)])

    def get_state_dict(self, progress: bool = True, check_hash: bool = True) -> dict[str, Tensor]:
        """The weights, from the cache of `ad.hub` or else downloaded."""
        weights = ad.hub.load_state_dict_from_url(self.url, progress=progress, check_hash=check_hash)
        # DenseNet's files date from when a layer's name could hold a dot.
        return {re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", key): value for key, value in weights.items()}


def _as_tensor(image: Any) -> Tensor:
    return image if isinstance(image, Tensor) else transforms.PILToTensor()(image)


def _known(name: str) -> str:
    if name.lower() not in _TITLES:
        raise ValueError(f"Unknown model {name}: list_models() gives those that need no torchvision")
    return name.lower()


@functools.cache
def _versions(name: str) -> Any:
    versions = _PUBLISHED[_TITLES[name]].split(", ")
    members = {f"IMAGENET1K_V{number}": text for number, text in enumerate(versions, 1)} | {"DEFAULT": versions[-1]}
    return WeightsEnum(f"{_TITLES[name]}_Weights", members, module=__name__)  # type: ignore[call-arg]


def get_model_weights(name: str) -> Any:
    """The `WeightsEnum` of a model."""
    return _versions(_known(name))


def get_weight(name: str) -> WeightsEnum:
    """The weights with a full name such as "ResNet50_Weights.IMAGENET1K_V2"."""
    model, _, version = name.partition("_Weights.")
    return get_model_weights(model)[version]


def list_models() -> list[str]:
    """The names that `get_model` knows."""
    return sorted(_TITLES)


def _renormalised(model: Any, inputs: tuple) -> Tensor:
    """From ImageNet's normalisation to [-1, 1], in which the Inception networks were trained."""
    mean, std = (inputs[0].new_tensor(values)[:, None, None] for values in (_MEAN, _STD))
    return (inputs[0] * std + mean - 0.5) / 0.5


def get_model(name: str, pretrained: Any = False, progress: bool = True, *, weights: Any = None, **options: Any) -> Any:
    """A classifier. `weights` is a member of its `WeightsEnum`, or that member's name; `pretrained` is the first."""
    name, weights = _known(name), weights or (pretrained is True and "IMAGENET1K_V1") or pretrained or None
    weights = _versions(name)[weights.rpartition(".")[2]] if isinstance(weights, str) else weights
    if weights is not None and not isinstance(weights, _versions(name)):
        raise TypeError(f"{name}: expected one of {_versions(name).__name__}, got {weights!r}")
    if name in ("googlenet", "inception_v3"):
        options.pop("init_weights", None)
        renormalises = options.pop("transform_input", weights is not None)
        if name == "googlenet" and weights is not None:
            options.setdefault("aux_logits", False)
    else:
        renormalises = False
    model = create(name, **options)
    if weights is not None:
        found = weights.get_state_dict(progress)
        has_heads = options.get("aux_logits", True)
        found = {key: value for key, value in found.items() if has_heads or not key.lower().startswith("aux")}
        # The oldest files have no counts of batches.
        counts = {key: value for key, value in model.state_dict().items() if key.endswith("num_batches_tracked")}
        model.load_state_dict(counts | found)
    if renormalises:
        model.register_forward_pre_hook(_renormalised)
    return model


def __getattr__(name: str) -> Callable:
    if name in _TITLES:
        return functools.partial(get_model, name)
    if name.endswith("_Weights") and name.removesuffix("_Weights") in _PUBLISHED:
        return get_model_weights(name.removesuffix("_Weights"))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_TITLES, *(f"{title}_Weights" for title in _PUBLISHED)]
