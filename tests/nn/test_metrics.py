"""Scores of whole data sets, against COCO's own loop, scikit-learn, and PQ from its definition."""

import itertools
import math

import numpy as np
import pytest
from sklearn.metrics import jaccard_score

import autodiff as ad
from nn.metrics import MeanAveragePrecision, MeanIoU, PanopticQuality


def scored(metric, outputs, targets):
    for output, target in zip(outputs, targets, strict=True):
        metric.update([output], [target])
    return metric.compute()


def objects(boxes, labels, **more):
    boxes, grid = np.reshape(boxes, (-1, 4)), np.arange(200)
    across, down = ((boxes[:, [axis]] <= grid) & (grid < boxes[:, [axis + 2]]) for axis in (0, 1))
    return {"boxes": boxes, "labels": np.array(labels), "masks": down[:, :, None] & across[:, None], **more}


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_average_precision_equals_cocos_summary(rng, iou_type, capsys):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    targets, outputs = [], []
    for count in (0, 5, 9, 3, 12):
        corners, sizes = rng.integers(5, 50, (count, 2)), rng.choice([20, 50, 130], (count, 1)).repeat(2, 1)
        boxes, labels = np.hstack([corners, corners + sizes]), rng.choice([3, 17], count)
        targets.append(objects(boxes, labels, iscrowd=rng.random(count) < 0.2))
        guesses = np.vstack([boxes + rng.integers(-5, 6, boxes.shape), [[0, 0, 40, 40]]])
        outputs.append(objects(guesses, [*labels, 3], scores=rng.random(count + 1)))
    found = scored(MeanAveragePrecision(iou_type), outputs, targets)
    assert capsys.readouterr().out == ""

    def listed(items, ours, theirs):
        return [
            {"image_id": image, "category_id": label, "bbox": [*box[:2], *(box[2:] - box[:2])], theirs: value}
            for image, item in enumerate(items)
            for box, label, value in zip(item["boxes"], item["labels"], item[ours], strict=True)
        ]

    truth = COCO()
    notes = [
        a | {"id": i, "area": math.prod(a["bbox"][2:])} for i, a in enumerate(listed(targets, "iscrowd", "iscrowd"), 1)
    ]
    truth.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(5)],
        "categories": [{"id": 3}, {"id": 17}],
        "annotations": notes,
    }
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(listed(outputs, "scores", "score")), "bbox")  # the masks fill their boxes
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert list(found.values()) == pytest.approx(reference.stats[:6])


@pytest.mark.parametrize(("thresholds", "most"), [(None, 100), ([1, 10, 1000], 150), ((60, 1, 10), 60)])
def test_average_precision_counts_so_many_detections(thresholds, most):
    # 150 objects of each size, each size a class, and all found. Precision is 1 up to the recall that is reached.
    sides = np.repeat([10, 50, 100], 150)[:, None]
    corners = np.arange(450)[:, None].repeat(2, 1) * 100
    truth = {"boxes": np.hstack([corners, corners + sides]), "labels": sides[:, 0]}
    metric = MeanAveragePrecision(max_detection_thresholds=thresholds)
    found = scored(metric, [truth | {"scores": np.linspace(1, 0.5, 450)}], [truth])
    assert found == pytest.approx(dict.fromkeys(metric.scores, (np.linspace(0, 1, 101) <= most / 150).mean()))


@pytest.mark.parametrize("thresholds", [100, [100], [1, 10, 0], [1, 10, 99.5]])
def test_bad_detection_thresholds(thresholds):
    with pytest.raises((ValueError, TypeError), match="max_detection_thresholds"):
        MeanAveragePrecision(max_detection_thresholds=thresholds)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_average_precision_of_nothing(iou_type):
    nothing, one = objects([], [], scores=ad.zeros(0)), objects([0, 0, 9, 9], [1], scores=ad.ones(1))
    missed = list(scored(MeanAveragePrecision(iou_type), [nothing], [one]).values())
    np.testing.assert_array_equal(missed, [0, 0, 0, 0, np.nan, np.nan])
    assert np.isnan(list(scored(MeanAveragePrecision(iou_type), [one], [nothing]).values())).all()


def test_mean_iou_equals_scikit_learns(rng):
    scores = [rng.normal(size=(5, size, 9)) - [[[0]], [[0]], [[99]], [[0]], [[0]]] for size in (4, 7)]
    labels = [rng.choice([0, 1, 4, 255], (size, 9)).astype(np.uint8) for size in (4, 7)]
    true, found = (np.concatenate(maps).ravel() for maps in (labels, [x.argmax(0) for x in scores]))
    true, found = true[true != 255], found[true != 255]
    expected = {"miou": jaccard_score(true, found, average="macro"), "pixel_accuracy": (true == found).mean()}
    assert scored(MeanIoU(), scores, labels) == pytest.approx(expected)
    assert scored(MeanIoU(), [ad.tensor(x).argmax(0) for x in scores], labels) == pytest.approx(expected)


def segments(panoptic, label):
    return {n: (panoptic[0] == label) & (panoptic[1] == n) for n in np.unique(panoptic[1][panoptic[0] == label])}


def quality_by_definition(outputs, targets, label):
    ious, wrong = [], 0
    for output, target in zip(outputs, targets, strict=True):
        found, true, void = segments(output, label), segments(target, label), target[0] == 0
        excused = void | true.pop(-1, False)
        pairs = {
            (i, j): (true[i] & found[j]).sum() / ((true[i] | found[j]) & ~void).sum()
            for i, j in itertools.product(true, found)
        }
        matches = {j: iou for (_, j), iou in pairs.items() if iou > 0.5}
        ious += matches.values()
        wrong += len(true) - len(matches) + sum(excused[found[j]].mean() <= 0.5 for j in found.keys() - matches.keys())
    return sum(ious) / (len(ious) + wrong / 2)


def test_panoptic_quality_equals_its_definition(rng):
    def blocks(first_number):
        return np.stack([rng.integers(4, size=(4, 4)), rng.integers(first_number, 5, (4, 4))]).repeat(5, 1).repeat(5, 2)

    targets = [blocks(-1) for _ in range(12)]
    outputs = [np.where(rng.random((20, 20)) < 0.8, np.roll(abs(target), 1, 2), blocks(0)) for target in targets]
    metric = PanopticQuality()
    expected = {label: quality_by_definition(outputs, targets, label) for label in (1, 2, 3)}
    assert 0.1 < scored(metric, outputs, targets)["pq"] == pytest.approx(np.mean(list(expected.values())))
    assert metric.per_class() == pytest.approx(expected)


@pytest.mark.parametrize(
    "metric, output, target, message",
    [
        (MeanIoU(), np.ones((3, 2, 2)), np.full((2, 2), 3), "label 3 is no class"),
        (MeanIoU(), np.ones((1, 2, 2)), np.ones((2, 2), int), "at least 2 classes"),
        (MeanIoU(), np.ones((3, 2, 2)), np.ones((2, 3), int), "one shape"),
        (PanopticQuality(), {"boxes": []}, np.ones((2, 2, 2), int), 'dict with "panoptic"'),
        (MeanAveragePrecision(), objects([5, 5, 2, 9], [1], scores=[1]), objects([], []), r"box \[5"),
        (MeanAveragePrecision(), objects([1, 1, 2, 9], [1], scores=[1, 1]), objects([], []), '"scores" must be 1'),
    ],
)
def test_bad_input_is_named_and_not_counted(metric, output, target, message):
    with pytest.raises(ValueError, match=message):
        metric.update([output], [target])
    assert np.isnan(list(metric.compute().values())).all()
