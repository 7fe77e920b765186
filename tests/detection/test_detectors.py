"""What every detector promises. Each name that ends in "_mini" is tested, for boxes, instances and panoptic maps."""

import copy
import functools

import numpy as np
import pytest

import autodiff as ad
import nn
import optim

NAMES = [name for task in ("detection", "instances") for name in nn.models.names(task) if name.endswith("_mini")]
CLASSES = 4
SIZES = [(64, 64), (45, 58)]
BOXES = [[[6, 8, 30, 36], [34, 28, 60, 58]], [[20, 10, 48, 40]]]
every_detector = pytest.mark.parametrize("name", NAMES)


def scene(size, boxes):
    """Rectangles in their label's colour. The target has the keys of every task; what is left is the first stuff."""
    image = np.random.default_rng(0).uniform(0, 0.2, (3, *size)).astype(np.float32)
    masks, panoptic = np.zeros((len(boxes), *size), np.uint8), np.zeros((2, *size), np.int64)
    panoptic[0] = CLASSES
    for i, (left, top, right, bottom) in enumerate(boxes):
        image[i, top:bottom, left:right] = masks[i, top:bottom, left:right] = 1
        panoptic[:, top:bottom, left:right] = i + 1
    target = {
        "boxes": np.array(boxes, np.float32).reshape(-1, 4),
        "labels": np.arange(1, len(boxes) + 1),
        "masks": masks,
        "semantic": panoptic[0],
        "panoptic": panoptic,
    }
    return ad.tensor(image), {key: ad.tensor(value) for key, value in target.items()}


def scenes(boxes=BOXES):
    return [list(column) for column in zip(*map(scene, SIZES, boxes), strict=True)]


def new(name, seed=0):
    ad.manual_seed(seed)
    return nn.models.create(name, num_classes=CLASSES)


@functools.cache
def trained(name):
    """A model after a few steps on the two scenes, and the loss of each step."""
    model = new(name)
    history = nn.fit(model, [tuple(scenes())], None, optim.Adam(model.parameters(), 1e-3), epochs=20, progress=False)
    return model.eval(), history["loss"]


def predictions(model, images):
    with ad.no_grad():
        return model.eval()(images)


def assert_equal(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        ad.testing.assert_close(ours, theirs, rtol=0, atol=0)


@every_detector
def test_every_parameter_has_a_gradient(name):
    model = new(name)
    losses = model(*scenes())
    assert all(loss.shape == () and loss.dtype == ad.float32 for loss in losses.values())
    sum(losses.values()).backward()
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.large
@every_detector
def test_autocast_leaves_boxes_scores_and_losses_in_float32(name):
    want = sum(new(name)(*scenes()).values())
    with ad.autocast("cpu"):
        model = new(name)
        losses, found = model(*scenes()), predictions(model, scenes()[0])
    assert {x.dtype for x in (*losses.values(), found[0]["boxes"], found[0]["scores"])} == {ad.float32}
    assert sum(losses.values()).item() == pytest.approx(want.item(), rel=0.03)


@every_detector
@pytest.mark.parametrize("boxes", [[[], []], [[], BOXES[1]]], ids=["none", "some"])
def test_images_without_objects_train(name, boxes):
    model = new(name)
    loss = sum(model(*scenes(boxes)).values())
    loss.backward()
    assert loss.isfinite() and all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())


@every_detector
def test_the_loss_falls(name):
    _, losses = trained(name)
    assert np.mean(losses[-3:]) < 0.8 * losses[0]


@every_detector
@pytest.mark.parametrize("is_trained", [False, True])
def test_predictions_follow_the_convention(name, is_trained):
    model = trained(name)[0] if is_trained else new(name)
    for found, (height, width) in zip(predictions(model, scenes()[0]), SIZES, strict=True):
        boxes, labels, scores = (found[key].numpy() for key in ("boxes", "labels", "scores"))
        assert (boxes.shape, labels.shape, labels.dtype) == ((len(scores), 4), scores.shape, np.int64)
        assert ((boxes[:, :2] >= 0) & (boxes[:, :2] <= boxes[:, 2:]) & (boxes[:, 2:] <= (width, height))).all()
        assert ((labels >= 1) & (labels < CLASSES) & (scores >= 0) & (scores <= 1)).all()
        assert (np.diff(scores) <= 0).all()
        assert ("masks" in found) == (name in nn.models.names("instances"))
        if "masks" in found:
            assert found["masks"].shape == (len(scores), 1, height, width)
            assert ((found["masks"] >= 0) & (found["masks"] <= 1)).all()
        if "panoptic" in found:
            assert found["panoptic"].shape == (2, height, width)


@every_detector
def test_a_saved_model_predicts_the_same_from_a_list_or_a_batch(name, tmp_path):
    model, fresh, image = trained(name)[0], new(name, seed=1), scenes()[0][0]
    nn.save(tmp_path / "model", model)
    nn.load(tmp_path / "model", fresh)
    images = [image, image.flip(2)]
    assert_equal(predictions(fresh, ad.stack(images)), predictions(model, images))


BAD_TARGETS = [
    ("boxes", [[20.0, 10, 20, 40]], r"targets\[1\]\['boxes'\]\[0\] is \[20.0, 10.0, 20.0, 40.0\]"),
    ("boxes", [[20.0, 10, np.nan, 40]], r"targets\[1\]\['boxes'\]\[0\] is \[20.0, 10.0, nan"),
    ("boxes", [[20.0, 10, np.inf, 40]], r"targets\[1\]\['boxes'\]\[0\] is \[20.0, 10.0, inf"),
    ("boxes", [[20.0, 45, 30, 50]], r"targets\[1\]\['boxes'\]\[0\] .* 45 rows and 58 columns"),
    ("boxes", [20.0, 10, 48, 40], r"targets\[1\]\['boxes'\] must have shape \(objects, 4\), got \(4,\)"),
    ("boxes", [[20, 10, 48, 40], [1]], r"targets\[1\]\['boxes'\] must be a tensor .* got \[\[20"),
    ("labels", [0], r"targets\[1\]\['labels'\]\[0\] is 0"),
    ("labels", [CLASSES], r"targets\[1\]\['labels'\]\[0\] is 4"),
    ("labels", [1.0], r"targets\[1\]\['labels'\] must be 1 integers.* float32"),
    ("labels", [1, 2], r"targets\[1\]\['labels'\] must be 1 integers.* \(2,\)"),
    ("masks", np.ones((1, 58, 45), bool), r"targets\[1\]\['masks'\] must have shape \(1, 45, 58\)"),
    ("masks", np.full((1, 45, 58), 255, np.uint8), r"targets\[1\]\['masks'\]\[0\] .* \[255\]"),
]


@every_detector
def test_bad_input_is_named_before_anything_changes(name):
    model, (images, targets) = new(name), scenes()
    before = copy.deepcopy(model.state_dict())
    calls = [
        (images, [targets[0], targets[1] | {key: value}], message)
        for key, value, message in BAD_TARGETS
        if key != "masks" or model.needs_masks
    ]
    calls += [
        (images, None, "needs targets"),
        (images, targets[:1], "each of the 2 images; got 1"),
        (images, [targets[0], {"boxes": targets[1]["boxes"]}], r"targets\[1\] must be a dict with"),
        ([images[0], (255 * images[1]).to(ad.uint8)], targets, r"images\[1\] is uint8"),
        ([images[0], images[1] * np.nan], targets, r"images\[1\] holds NaN"),
        ([images[0], images[1] * 255], targets, r"images\[1\] holds 255"),
        (images[0], targets, r"images is float32 of shape \(3, 64, 64\)"),
        ([], [], "no images"),
    ]
    for *arguments, message in calls:
        with pytest.raises(ValueError, match=message):
            model(*arguments)
    ad.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["maskrcnn_mini", "retinanet_mini"])
def test_crowds_teach_nothing(name):
    images, plain = scenes([BOXES[0][:1], []])
    crowded = [own | {"iscrowd": ad.tensor(flags)} for own, flags in zip(scenes()[1], ([0, 1], [1]), strict=True)]
    ad.testing.assert_close(new(name)(images, crowded), new(name)(images, plain))
    with pytest.raises(ValueError, match=r"targets\[0\]\['iscrowd'\] must be 2 flags"):
        new(name)(images, [own | {"iscrowd": [0]} for own in crowded])


@pytest.mark.parametrize("name", ["fastrcnn_mini", "retinanet_mini"])
def test_a_grey_image_fills_every_channel(name):
    (first, second), targets = scenes()
    grey, repeated = ([image, second] for image in (first[:1], first[:1].repeat(3, 1, 1)))
    ad.testing.assert_close(new(name)(grey, targets), new(name)(repeated, targets))


def test_scoring_reads_the_proposals_of_the_targets():
    model, (images, targets) = new("fastrcnn_mini"), scenes()
    model.proposer = lambda image: pytest.fail("the proposer ran")
    batch = images, [own | {"proposals": own["boxes"]} for own in targets]
    assert nn.evaluate(model, [batch], metrics=["ap50"])["ap50"] > 0.3
