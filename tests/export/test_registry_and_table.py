"""The registry's models, and the table of ops, give the same numbers in ONNX Runtime."""

import contextlib
import warnings

import numpy as np
import pytest

import autodiff as ad
import nn
from tests.export.harness import assert_agrees, exported, kinds_in
from tests.table import all_cases

QUICK = {"resnet_mini", "shufflenet_v2_mini", "unet_mini", "causal_transformer", "fasterrcnn_fpn_mini", "yolov5_mini"}
# These ask OpenCV for their proposals.
WITH_SELECTIVE_SEARCH = ("rcnn", "sppnet", "fastrcnn")


def minis(task):
    return [name for name in nn.models.names(task) if name.endswith("_mini")]


def marked(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.large) for name in names]


@pytest.mark.parametrize("name", marked(minis("classification") + minis("segmentation")))
def test_classifiers_and_segmenters(name):
    model = nn.models.create(name, in_channels=3).eval()
    is_segmenter, rank = name in nn.models.names("segmentation"), 3 if name == "vnet_mini" else 2
    axes = {0: "batch"} | {axis: f"side {axis}" for axis in range(2, 2 + rank) if is_segmenter}
    source = exported(model, ad.rand(1, 3, *[28] * rank), dynamic_shapes=[axes])
    assert_agrees(source, model, ad.rand(3, 3, *[21 if is_segmenter else 28] * rank))


@pytest.mark.parametrize("name", marked(["rnn_generator", "causal_transformer", "wavenet", "tcn", "trellisnet"]))
def test_sequence_models(name):
    model = nn.models.create(name).eval()
    source = exported(model, ad.randint(9, (1, 6)), dynamic_shapes=[{0: "batch", 1: "time"}])
    assert_agrees(source, model, ad.randint(9, (3, 17)))


@pytest.mark.parametrize("name", marked([n for n in minis("detection") if not n.startswith(WITH_SELECTIVE_SEARCH)]))
def test_detectors(name):
    ad.manual_seed(0)
    model = nn.models.create(name, num_classes=4).eval()
    selection = getattr(model, "roi_heads", model).selection
    selection.score_thresh, selection.detections_per_img = 0.0, 10
    with ad.no_grad():  # new heads give nearly equal scores, whose order would depend on rounding
        for weight in model.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight, a=1)
        for norm in [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]:
            norm.train().momentum = 1.0
        model(ad.rand(4, 3, 64, 80))
    model.eval()
    source = exported(model, ad.rand(1, 3, 64, 80), dynamic_shapes=[{2: "height", 3: "width"}])
    images = ad.rand(1, 3, 75, 50)
    assert len(model(images)[0]["boxes"]) > 2
    assert_agrees(source, model, images, tolerance=1e-3)
    assert "NonMaxSuppression" in kinds_in(source) and ("RoiAlign" in kinds_in(source)) == ("rcnn" in name)


@pytest.mark.large
def test_each_case_of_the_table_agrees_or_names_what_it_lacks():
    count = 0
    for case in all_cases():
        inputs = [ad.tensor(x) for x in case.arrays(np.float32)]

        def model(*tensors, case=case):
            return case.call(ad, *tensors)

        with contextlib.suppress(Lacking), warnings.catch_warnings(action="ignore"):
            source = _exported_unless_lacking(model, inputs)
            assert_agrees(source, model, *[ad.tensor(x) for x in case.arrays(np.float32, sample=1)], tolerance=2e-4)
            count += 1
    assert count >= 440


class Lacking(Exception):
    pass


def _exported_unless_lacking(model, inputs):
    try:
        return exported(model, *inputs, verify=False)
    except ad.onnx.ExportError as error:
        raise Lacking if "no ONNX form" in str(error) or "dropout is on" in str(error) else error from None
