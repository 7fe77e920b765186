"""torchvision's own Python under the alias: transforms, operators, image files and models."""

import importlib
import inspect
import warnings

import numpy as np
import pytest

from tests.libraries.harness import compare, randint, randn, same_weights


def _picture(dtype="uint8", size=(21, 26)):
    import torch

    levels = randint(256, 3, *size).to(torch.uint8)
    return levels if dtype == "uint8" else levels / 255


def _described(value):
    """With the class of each tensor, and what torchvision keeps on it. Levels become floats, which may differ by 1."""
    import torch

    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_described, value)]
    if hasattr(value, "getbands"):
        return [value.mode, np.array(value).astype(np.float32)]
    if not isinstance(value, torch.Tensor):
        return value
    kept = {name: str(item) for name, item in vars(value).items() if name in ("format", "canvas_size")}
    return [type(value).__name__, str(value.dtype), kept, value.as_subclass(torch.Tensor).float()]


def resized_levels():
    import torch.nn.functional as F

    x = _picture(size=(40, 57))[None]
    options = [{"mode": mode, "antialias": smooth} for mode in ("bilinear", "bicubic") for smooth in (False, True)]
    options += [{"mode": "bilinear", "align_corners": True}]
    return [F.interpolate(x, size, **option) for size in [(17, 23), (40, 90), (64, 57)] for option in options]


def test_uint8_images_are_resized_to_the_same_levels():
    compare(resized_levels)


def _sample(dtype):
    import torch
    from torchvision import tv_tensors

    corners = torch.tensor([[2.0, 3, 12, 15], [10, 1, 25, 9], [5, 5, 5.5, 20]])
    return {
        "image": tv_tensors.Image(_picture(dtype)),
        "clip": tv_tensors.Video(torch.stack([_picture(dtype), _picture(dtype)])),
        "boxes": tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(21, 26)),
        "turned": tv_tensors.BoundingBoxes([[12.0, 10, 8, 4, 30]] * 3, format="CXCYWHR", canvas_size=(21, 26)),
        "points": tv_tensors.KeyPoints(corners[:, :2], canvas_size=(21, 26)),
        "masks": tv_tensors.Mask(randint(3, 3, 21, 26).to(torch.uint8)),
        "labels": torch.arange(3),
    }


class SameDraws:
    """Makes PyTorch's random functions draw from NumPy, so that both runs choose alike."""

    def __enter__(self):
        import torch

        rng = np.random.default_rng(1)

        def shape(sizes):
            return tuple(sizes[0]) if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes

        def whole(low, high=None, size=None, **options):
            low, high, size = (0, low, high) if size is None else (0, low, size) if high is None else (low, high, size)
            return torch.tensor(rng.integers(int(low), int(high), tuple(size)))

        def filled(draw):
            return lambda x, a=0, b=1, **options: x.copy_(torch.tensor(draw(float(a), float(b), tuple(x.shape))))

        draws = {
            (torch, "rand"): lambda *sizes, size=None, **_: torch.tensor(rng.random(size or shape(sizes))).float(),
            (torch, "randint"): whole,
            (torch, "randperm"): lambda n, **_: torch.tensor(rng.permutation(n)),
            (torch, "randn_like"): lambda x, dtype=None: torch.tensor(rng.normal(size=x.shape)).to(dtype or x.dtype),
            (torch, "multinomial"): lambda p, n: torch.tensor(rng.integers(len(p), size=n)),
            (torch, "_sample_dirichlet"): lambda a: torch.tensor(
                rng.dirichlet([1] * a.shape[-1], a.shape[:-1])
            ).float(),
            (torch.Tensor, "uniform_"): filled(rng.uniform),
            (torch.Tensor, "normal_"): filled(rng.normal),
        }
        self.before = {place: vars(place[0]).get(place[1]) for place in draws}
        for (owner, name), draw in draws.items():
            setattr(owner, name, draw)

    def __exit__(self, *error):
        for (owner, name), before in self.before.items():
            delattr(owner, name) if before is None else setattr(owner, name, before)


# The arguments of the transforms that need any, or that would otherwise often do nothing.
TRANSFORMS = {
    **dict.fromkeys(["CenterCrop", "RandomCrop", "RandomResizedCrop", "Resize", "RandomShortestSize"], (12,)),
    **dict.fromkeys(["RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale", "RandomInvert"], (1.0,)),
    **dict.fromkeys(["RandomAutocontrast", "RandomEqualize", "RandomErasing"], (1.0,)),
    **dict.fromkeys(["ClampBoundingBoxes", "ClampKeyPoints", "Grayscale", "Identity", "RGB", "ToImage"], ()),
    **dict.fromkeys(["RandomChannelPermutation", "RandomIoUCrop", "RandomPhotometricDistort", "ToPureTensor"], ()),
    **dict.fromkeys(["AutoAugment", "RandAugment", "AugMix", "GaussianNoise"], ()),
    **dict.fromkeys(["ElasticTransform", "SanitizeBoundingBoxes", "SanitizeKeyPoints", "ToPILImage"], ()),
    **dict.fromkeys(["FiveCrop", "TenCrop", "GaussianBlur", "Pad", "UniformTemporalSubsample"], (3,)),
    "ColorJitter": (0.4, 0.4, 0.4, 0.2),
    "ConvertBoundingBoxFormat": ("CXCYWH",),
    "ConvertImageDtype": (),
    "JPEG": (60,),
    "Normalize": ([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
    "RandomAdjustSharpness": (2.0, 1.0),
    "RandomAffine": (30, (0.1, 0.2), (0.8, 1.2), 10),
    "RandomPerspective": (0.4, 1.0),
    "RandomPosterize": (3, 1.0),
    "RandomResize": (10, 30),
    "RandomRotation": (40,),
    "RandomSolarize": (0.5, 1.0),
    "RandomZoomOut": (0, (1.0, 2.0), 1.0),
    "ScaleJitter": ((16, 16),),
    "SetClampingMode": ("hard",),
    "TrivialAugmentWide": (32,),  # with 31 strengths, a threshold of solarizing ties with a level
}


def transformed(name, dtype):
    from torchvision import transforms as first_version
    from torchvision.transforms import v2

    if name == "JPEG" and not _has_compiled_code():
        pytest.skip("torchvision's compiled ops do not load")
    sample, transform = _sample(dtype), getattr(v2, name)(*TRANSFORMS[name])
    if "Aug" in name or name in ("FiveCrop", "TenCrop", "ToPILImage"):
        sample = sample["image"]
    elif name.startswith(("Sanitize", "RandomIoU", "ConvertBound")):
        del sample["turned"]
    with SameDraws():
        results = [transform(sample) for _ in range(12 if "Aug" in name else 2)]
        if hasattr(first_version, name) and name != "ConvertImageDtype" and not ("Aug" in name and dtype != "uint8"):
            results += [getattr(first_version, name)(*TRANSFORMS[name])(_picture(dtype))]
    return _described(results)


_NEEDS = {"JPEG": "uint8", "Normalize": "float32", "RandomEqualize": "uint8", "RandomPosterize": "uint8"}
TRANSFORM_CASES = [
    (name, kind) for name in TRANSFORMS for kind in ("float32", "uint8") if _NEEDS.get(name, kind) == kind
]


def _quick(cases, *names):
    """The cases, of which all but those that start with one of these names are large."""
    return [pytest.param(*case, marks=() if case[0] in names else pytest.mark.large) for case in cases]


@pytest.mark.parametrize(("name", "dtype"), _quick(TRANSFORM_CASES, "RandomResizedCrop", "RandomHorizontalFlip"))
def test_transforms(name, dtype):
    # torchvision cuts computed levels off, so float32's last bit can change one by 1.
    compare(transformed, name, dtype, needs="torchvision", tolerance=1 / 128 if dtype == "uint8" else 1e-4)


def loaded_in_workers():
    import copy
    import io

    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    class Samples(list):
        def __getitem__(self, index):
            return v2.RandomHorizontalFlip(1.0)(super().__getitem__(index))

    samples = Samples([_sample("uint8"), _sample("uint8")])
    apart = next(iter(torch.utils.data.DataLoader(samples, 2, num_workers=1, collate_fn=tuple)))
    stacked = next(iter(torch.utils.data.DataLoader(samples, 2)))
    boxes, file = apart[0]["boxes"], io.BytesIO()
    torch.save(boxes, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with tv_tensors.set_return_type("TVTensor"):
        kept = boxes + 1
    return _described([apart, stacked, saved, kept, boxes + 1, boxes.data, boxes.to(torch.int64), copy.deepcopy(boxes)])


def test_tv_tensors_keep_their_class_where_they_do_on_pytorch():
    compare(loaded_in_workers, needs="torchvision")


def _has_compiled_code():
    """They load under the alias, but on the real PyTorch only if torchvision was built for the very same build."""
    import torchvision

    return torchvision.extension._has_ops()


def pooled_regions(name, options):
    import torch
    from torchvision import ops

    if not _has_compiled_code() and name != "roi_align":  # which has a form in Python too
        pytest.skip("torchvision's compiled ops do not load")
    x = randn(2, 12, 9, 11).requires_grad_()
    regions = torch.tensor([[0, 1.2, 2.1, 15.4, 11.3], [1, -3, 4, 30, 9.4], [1, 6.2, 6.2, 6.4, 6.6]])
    if name in ("ps_roi_pool", "roi_align"):
        # At the map's edge, torchvision's gradient of the one is off, and so is its Python form of the other.
        regions = regions.clamp(0, 14)
    if _has_compiled_code():
        y = getattr(ops, name)(x, regions, (2, 3), 0.5, *options)
    else:
        in_python = inspect.unwrap(importlib.import_module("torchvision.ops.roi_align")._roi_align)
        y = in_python(x, regions, 0.5, 2, 3, *options)
    (y * randn(*y.shape)).sum().backward()
    return y, x.grad


POOLINGS = [("roi_align", (2, True)), ("roi_align", (-1, False)), ("roi_pool", ()), ("ps_roi_pool", ())]


@pytest.mark.parametrize(("name", "options"), _quick([*POOLINGS, ("ps_roi_align", (2,))], "roi_align"))
def test_pooled_regions(name, options):
    compare(pooled_regions, name, options, needs="torchvision")


def other_compiled_ops():
    import torch
    from torchvision import ops

    if not _has_compiled_code():
        pytest.skip("torchvision's compiled ops do not load")
    layer = same_weights(ops.DeformConv2d(4, 6, (3, 2), stride=(1, 2), padding=1, groups=2))
    x, offset, mask = (randn(2, *shape).requires_grad_() for shape in [(4, 5, 6), (24, 5, 4), (12, 5, 4)])
    (y := layer(x, offset, mask) + layer(x, offset)).square().sum().backward()
    corners, scores = randn(60, 2) * 3, randn(60)
    boxes = torch.cat([corners, corners + randn(60, 2).abs() * 6], 1)
    turned = torch.cat([corners, boxes[:, 2:] - corners, 90 * randn(60, 1)], 1)
    with torch.autocast("cpu"):
        narrow = ops.nms(boxes.bfloat16(), scores, 0.3)
    kept = ops.nms(boxes, scores, 0.3), ops.batched_nms(boxes, scores, randint(3, 60), 0.3), narrow
    return y, x.grad, offset.grad, mask.grad, layer.weight.grad, kept, ops.box_iou(turned, turned[:9], fmt="cxcywhr")


@pytest.mark.large
def test_other_compiled_ops():
    compare(other_compiled_ops, needs="torchvision")


def decoded(format, mode):
    import io

    import torch
    import torchvision
    from PIL import Image

    if not _has_compiled_code():
        pytest.skip("torchvision's compiled ops do not load")
    levels, file, exif = randint(256, 9, 14, 4).numpy().astype(np.uint8), io.BytesIO(), Image.Exif()
    exif[274] = 6
    picture = Image.fromarray(levels[..., 0].astype(np.uint16) * 250 if mode == "I;16" else levels).convert(mode)
    picture.save(file, format, exif=exif)
    content = torch.tensor(list(file.getvalue()), dtype=torch.uint8)
    wanted = ["UNCHANGED", "RGB", *["GRAY"] * (format in ("JPEG", "PNG")), *["RGBA", "GRAY_ALPHA"] * (format == "PNG")]
    wanted = wanted[:3] if mode == "1" else wanted  # to which torchvision adds an alpha of 1, and not of 255
    with warnings.catch_warnings(action="ignore"):
        return _described([torchvision.io.decode_image(content, kind, kind == "RGB") for kind in wanted])


FILES = {"JPEG": "RGB L CMYK", "PNG": "RGB RGBA L LA P 1 I;16", "GIF": "P", "WEBP": "RGB RGBA"}


@pytest.mark.large
@pytest.mark.parametrize(("format", "mode"), [(format, mode) for format in FILES for mode in FILES[format].split()])
def test_image_files(format, mode):
    compare(decoded, format, mode, needs="torchvision", tolerance=1 / 128)  # libpng rounds grey levels down


def _use_plain_suppression():
    """Give the real torchvision, which may lack its compiled ops, the two that detectors need."""
    import torch
    import torchvision

    def nms(boxes, scores, iou_threshold):
        order, kept = scores.argsort(descending=True, stable=True), []
        while len(order):
            kept.append(int(order[0]))
            overlaps = torchvision.ops.box_iou(boxes[order[:1]], boxes[order[1:]])[0]
            order = order[1:][~(overlaps > iou_threshold)]  # two boxes without area give NaN, and both stay
        return torch.tensor(kept, dtype=torch.int64)

    module = importlib.import_module("torchvision.ops.roi_align")
    torchvision.ops.boxes.nms, module._roi_align = nms, inspect.unwrap(module._roi_align)


def _model(name, **options):
    import torch
    import torchvision

    build = torchvision.models.get_model_builder(name)
    options |= {"weights_backbone": None} if "weights_backbone" in inspect.signature(build).parameters else {}
    with warnings.catch_warnings(action="ignore"):
        model = build(weights=None, num_classes=5, **options)
    for parameter in model.parameters():
        if not parameter.any():  # so that no head or branch is switched off
            torch.nn.init.normal_(parameter, std=0.02)
    return same_weights(model)


def predicted(name, shape, dtype="float32"):
    """The outputs, and the gradients of the input and of the first and the last weights."""
    import torch

    dtype = getattr(torch, dtype)
    model, x = _model(name).eval().to(dtype), randn(*shape).to(dtype).requires_grad_()
    y = model(x)
    y = y["out"] if isinstance(y, dict) else y
    (y * randn(*y.shape)).sum().backward()
    first, *_, last = (p.grad for p in model.parameters() if p.grad is not None)
    return y, x.grad, first, last


SMALL = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s mnasnet0_5 mobilenet_v2
mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn
deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large"""
MODELS = [(name, (1, 3, 64, 64), "float32") for name in SMALL.split()]
MODELS += [(name, (1, 3, 224, 224), "float32") for name in ("vit_b_32", "maxvit_t")]
MODELS += [("inception_v3", (1, 3, 80, 80), "float32"), ("swin3d_t", (1, 3, 4, 32, 32), "float32")]
# In float32, rounding puts a few of their ReLUs on the other side of 0, which shows in the input's gradient.
MODELS += [(name, (1, 3, 64, 64), "float64") for name in ("googlenet", "fcn_resnet50")]
MODELS += [("r2plus1d_18", (1, 3, 4, 32, 32), "float64")]


@pytest.mark.parametrize(("name", "shape", "dtype"), _quick(MODELS, "squeezenet1_1"))
def test_classifiers_and_segmenters(name, shape, dtype):
    compare(predicted, name, shape, dtype, needs="torchvision")


def extracted():
    import copy

    from torchvision.models.feature_extraction import create_feature_extractor

    nodes = {"layer2": "late", "layer1.0.relu_1": "second", "layer1.0.relu": "first", "maxpool": "early"}
    extractor = create_feature_extractor(_model("resnet18"), nodes)
    features = copy.deepcopy(extractor).double().eval()(randn(1, 3, 32, 32).double())
    return features, list(features), extractor.state_dict()["layer1.0.conv1.weight"]


@pytest.mark.large
def test_inner_features():
    compare(extracted, needs="torchvision")


def detected(name):
    """The losses in training, and the best detections."""
    import torch

    if not _has_compiled_code():
        _use_plain_suppression()
    options = {"score_thresh": 0.0} if "rcnn" not in name else {"box_score_thresh": 0.0}
    options |= {} if "ssd" in name else {"min_size": 64, "max_size": 96}
    options |= {"rpn_post_nms_top_n_train": 12, "rpn_post_nms_top_n_test": 12} if "rcnn" in name else {}
    model, images = _model(name, **options), [_picture("float32", (64, 80)), _picture("float32", (72, 64))]
    target = {"boxes": torch.tensor([[4.0, 6, 40, 50], [30, 20, 60, 45]]), "labels": torch.tensor([1, 3])}
    target |= {"masks": randint(2, 2, 72, 80).to(torch.uint8), "keypoints": randint(30, 2, 17, 3).float() + 12}
    targets = [target | {"masks": target["masks"][:, : x.shape[1], : x.shape[2]]} for x in images]
    with SameDraws():
        losses = model(images, targets)
    sum(losses.values()).backward()
    last = [p.grad for p in model.parameters() if p.grad is not None and p.ndim > 1][-1]
    with torch.no_grad():
        found = model.eval()(images[:1])[0]
    return losses, last, {key: value[:3] for key, value in found.items()}


DETECTORS = """fasterrcnn_mobilenet_v3_large_fpn maskrcnn_resnet50_fpn keypointrcnn_resnet50_fpn
retinanet_resnet50_fpn_v2 fcos_resnet50_fpn ssdlite320_mobilenet_v3_large"""


@pytest.mark.large
@pytest.mark.parametrize("name", DETECTORS.split())
def test_detectors(name):
    compare(detected, name, needs="torchvision")
