"""`nn.ops` against torchvision's Python parts, ONNX's reference implementation and plain loops."""

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.ops.neural import regions, suppression
from nn import ops
from tests.conftest import oracle
from tests.table import regions as loops


def close(ours, theirs, tolerance=1e-6):
    ours, theirs = (x if isinstance(x, np.ndarray) else x.detach().numpy() for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def onnx_op(kind, *inputs, **attributes):
    names = [f"x{i}" for i in range(len(inputs))]
    node = oracle("onnx.helper").make_node(kind, names, ["y"], **attributes)
    return oracle("onnx.reference").ReferenceEvaluator(node).run(None, dict(zip(names, inputs, strict=True)))[0]


@pytest.mark.parametrize("name", ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"])
def test_overlaps_and_their_losses(name, rng, torch, torchvision):
    def run(lib, module, name):
        inputs = [lib.tensor(x, requires_grad=True) for x in pair]
        result = getattr(module, name)(*inputs)
        result.square().sum().backward()
        return result, *(x.grad for x in inputs)

    pair = loops.boxes(2, 7, reach=9)(rng)
    for each in (name, f"{name}_loss")[: 1 + (name != "box_iou")]:
        for ours, theirs in zip(run(ad, ops, each), run(torch, torchvision.ops, each), strict=True):
            close(ours, theirs)


def test_box_helpers(rng, torch, torchvision):
    boxes, masks = loops.boxes(9, reach=9)(rng), rng.random((4, 5, 7)) < np.array([0, 0.1, 0.2, 1])[:, None, None]
    formats = ("xyxy", "xywh", "cxcywh")
    calls = [("box_convert", boxes, before, after) for before in formats for after in formats]
    calls += [("box_area", boxes), ("clip_boxes_to_image", boxes, (4, 6)), ("remove_small_boxes", boxes, 3)]
    for name, x, *options in [*calls, ("masks_to_boxes", masks), ("masks_to_boxes", masks[:0])]:
        close(getattr(ops, name)(x, *options), getattr(torchvision.ops, name)(torch.tensor(x), *options))
    assert ops.box_area(np.array([[0, 0, 200, 200]], np.uint8)).item() == 40000
    assert ops.generalized_box_iou_loss(boxes[:0], boxes[:0], "mean").item() == 0


def test_coding_matching_and_anchors(rng, torch, torchvision):
    detection, (boxes, references) = torchvision.models.detection, loops.boxes(2, 9, reach=9)(rng)
    ours, theirs = (home.BoxCoder((10.0, 10.0, 5.0, 5.0)) for home in (ops, detection._utils))
    close(ours.encode(boxes, references), theirs.encode_single(torch.tensor(boxes), torch.tensor(references)))
    close(ours.decode(5 * boxes, references), theirs.decode_single(torch.tensor(5 * boxes), torch.tensor(references)))

    quality = rng.integers(1, 10, (3, 40)) / np.array([[10], [12], [30]])
    for options in [(0.7, 0.4, False), (0.7, 0.4, True), (0.5, 0.5, True)]:
        close(ops.Matcher(*options)(ad.tensor(quality)), detection._utils.Matcher(*options)(torch.tensor(quality)))
    assert ops.Matcher(0.5, 0.5, True)(ad.zeros(0, 2)).tolist() == [-1, -1]
    assert ops.Matcher(0.5, 0.5, True)(ad.zeros(1, 2)).tolist() == [-1, -1]

    options, shapes = (((15, 32), (50, 77)), ((0.5, 1, 3),) * 2), [(1, 1, 5, 7), (1, 1, 3, 4)]
    images = detection.image_list.ImageList(torch.zeros(1, 3, 40, 56), [(40, 56)])
    wanted = detection.anchor_utils.AnchorGenerator(*options)(images, list(map(torch.zeros, shapes)))[0]
    close(ad.cat(ops.AnchorGenerator(*options)((40, 56), list(map(ad.zeros, shapes)))), wanted)


def test_sampling_is_balanced_and_uniform():
    rows = [[0] * 6 + [-1] * 6, [0] + [-1] * 11, [0] * 3 + [-2] * 8 + [-1], [-2] * 12]
    ad.manual_seed(0)
    matches = ad.tensor(rows * 300)
    indices, positive, used = ops.BalancedSampler(6, 1 / 3)(matches)
    assert positive.sum(1).tolist() == [2, 1, 2, 0] * 300 and used.sum(1).tolist() == [6, 6, 3, 0] * 300
    drawn = matches.gather(1, indices)
    assert (drawn[positive] == 0).all() and (drawn[used & ~positive] == -1).all()
    np.testing.assert_allclose(np.bincount(indices[::4].numpy().ravel()), [100] * 6 + [200] * 6, atol=30)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.7])
def test_nms(threshold, rng):
    boxes, scores, groups = (
        loops.boxes(60)(rng).astype(np.float32),
        rng.random(60, np.float32),
        rng.integers(3, size=60),
    )
    wanted = onnx_op("NonMaxSuppression", boxes[None], scores[None, None], np.array([60]), np.float32([threshold]))
    close(ops.nms(boxes, scores, threshold), wanted[:, 2])
    tied = scores.round(1)
    close(ops.batched_nms(boxes, tied, groups, threshold), loops.nms(boxes, tied, threshold, groups))
    assert ops.nms(boxes[:0], scores[:0], threshold).shape == (0,)


def test_padded_nms_and_its_form_in_tensor_ops(rng, monkeypatch):
    boxes, scores, groups = loops.boxes(3, 30)(rng), rng.random((3, 30)), rng.integers(2, size=(3, 30))
    valid = rng.random((3, 30)) < np.array([[0.8], [0.2], [0]])
    for form in (suppression.nms, suppression.nms.composite):
        monkeypatch.setattr(suppression, "nms", form)
        indices, kept = ops.padded_nms(*map(ad.tensor, (boxes, scores, groups, valid)), 0.2, 8)
        for i, own in enumerate(valid):
            wanted = loops.nms(boxes[i, own], scores[i, own], 0.2, groups[i, own])[:8]
            assert indices[i][kept[i]].tolist() == [np.flatnonzero(own)[k] for k in wanted]


@pytest.mark.parametrize("kernel, decay", [("gaussian", lambda x: np.exp(-2 * x * x)), ("linear", lambda x: 1 - x)])
def test_matrix_nms(kernel, decay, rng):
    masks, scores, labels = rng.random((8, 4, 4)) < 0.6, rng.random(8), rng.integers(2, size=8)

    def rivals(j):
        better = np.flatnonzero((scores > scores[j]) & (labels == labels[j]))
        return {i: (masks[i] & masks[j]).sum() / (masks[i] | masks[j]).sum() for i in better}

    decays = [
        [decay(iou) / decay(max(rivals(i).values(), default=0)) for i, iou in rivals(j).items()] for j in range(8)
    ]
    close(ops.matrix_nms(*map(ad.tensor, (masks, scores, labels)), kernel), scores * [min([1, *d]) for d in decays])


def test_in_fast_nms_a_removed_box_still_removes():
    # Neighbours overlap by 7 / 13, and the first and third by 4 / 16.
    boxes = ad.tensor([[left, 0.0, left + 10, 10] for left in (0, 3, 6, 40)])
    scores = ad.tensor([[9.0, 2], [8, 1], [7, 3], [6, 4]])
    assert ops.nms(boxes, scores[:, 0], 0.5).tolist() == [0, 2, 3]
    assert ops.fast_nms(boxes, scores, 0.5).T.tolist() == [[9, -np.inf, -np.inf, 6], [2, -np.inf, 3, 4]]
    assert ops.fast_nms(boxes[None], scores[None], 0.6, top_k=2)[0, :, 1].tolist() == [-np.inf, -np.inf, 3, 4]
    assert ops.fast_nms(boxes[:0], scores[:0], 0.5).shape == (0, 2)


@pytest.mark.parametrize("count", [0, 30])
def test_mask_nms_of_rectangles_is_that_of_their_boxes(count, rng):
    corners, pixels = rng.integers(5, size=(count, 4)) + np.array([0, 0, 5, 5]), np.arange(10)
    left, top, right, bottom = corners.T[:, :, None, None]
    masks = (left <= pixels) & (pixels < right) & (top <= pixels[:, None]) & (pixels[:, None] < bottom)
    scores, labels = ad.tensor(rng.random(count)), ad.tensor(rng.integers(2, size=count))
    wanted = ops.batched_nms(ad.tensor(corners).float(), scores, labels, 0.41)
    assert ops.mask_nms(ad.tensor(masks), scores, labels, 0.41).tolist() == wanted.tolist()


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_matches_onnx(samples, aligned, rng):
    x, boxes, images = rng.standard_normal((2, 3, 6, 7)), loops.boxes(8, reach=14)(rng), rng.integers(2, size=8)
    mode = "half_pixel" if aligned else "output_half_pixel"
    wanted = onnx_op(
        "RoiAlign", x, boxes, images, output_height=2, output_width=3, sampling_ratio=samples, spatial_scale=0.5,
        coordinate_transformation_mode=mode,
    )  # fmt: skip
    close(ops.RoIAlign((2, 3), 0.5, samples, aligned)(x, np.c_[images, boxes]), wanted)


def test_deform_conv_matches_onnx(rng):
    x, weight, offset = (rng.standard_normal(shape) for shape in [(1, 2, 4, 4), (3, 2, 2, 2), (1, 8, 3, 3)])
    close(ops.deform_conv2d(x, offset, weight), onnx_op("DeformConv", x, weight, offset))


POOLS = [
    (ops.RoIAlign((2, 3), 1, -1, True), lambda *xs: loops.roi_align(*xs, (2, 3), -1, True)),
    (ops.RoIPool((2, 3), 1), lambda *xs: loops.roi_pool(*xs, (2, 3))),
    (ops.PSRoIAlign((2, 3), 1, -1), lambda *xs: loops.ps_roi_align(*xs, (2, 3), -1)),
    (ops.PSRoIPool((2, 3), 1), lambda *xs: loops.ps_roi_pool(*xs, (2, 3))),
]


@pytest.mark.parametrize("pool, plain", POOLS)
def test_pooling_of_boxes_in_and_around_the_map(pool, plain, rng, monkeypatch):
    x, boxes = rng.standard_normal((2, 18, 5, 6)), loops.boxes(2, 8, reach=8)(rng)
    boxes[0, :3] = [[-20.3, -9.1, 30.2, 11.4], [2, 2, 2, 2], [0.5, 1.5, 2.5, 3.5]]
    wanted = plain(x, boxes)
    close(pool(x, boxes), wanted)
    close(pool(x, [boxes[0, :0], boxes[1]]), wanted[8:])
    assert pool(x, np.zeros((0, 5))).shape == (0, *wanted.shape[1:])
    for op in (regions.sum_bins, regions.best_in_bins):
        monkeypatch.setattr(ops.regions, op.name, op.composite)
    close(pool(x, boxes), wanted)


@pytest.mark.parametrize("pool", [pool for pool, _ in POOLS])
def test_huge_boxes_are_cheap_and_bad_ones_raise(pool):
    x = ad.ones(1, 6, 5, 5, requires_grad=True)
    y = pool(x, ad.tensor([[0, -3e38, -3e38, 3e38, 3e38], [0, -1e9, 0, 1e9, 1e30], [0, 1e20, 1e20, -1e20, 2e20]]))
    y.sum().backward()
    assert ((y >= 0) & (y <= 1)).all() and x.grad.isfinite().all()
    for box, message in [([0, 0, np.nan, 1, 1], "finite, got nan"), ([1, 0, 0, 1, 1], "1 images, got 1")]:
        with pytest.raises(ValueError, match=message):
            pool(x, ad.tensor([box]))
    with pytest.raises(ValueError, match=r"expected regions .* got \(2, 4\)"):
        pool(x, ad.ones(2, 4))


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_pooling_starts_plain_and_learns_offsets(modulated, rng):
    x, boxes = ad.randn(2, 3, 6, 6), loops.boxes(2, 3, reach=5)(rng)
    pool = ops.DeformRoIPool(3, (2, 3), 1, modulated=modulated, hidden=8)
    y = pool(x, boxes)
    close(y * (1 + modulated), ops.roi_align(x, boxes, (2, 3), 1, 2, True), 1e-5)
    y.sum().backward()
    assert pool.predictor[-2].bias.grad.ne(0).all()


def test_multi_scale_roi_align(rng):
    maps = {str(i): rng.standard_normal((2, 3, 64 >> i, 80 >> i)) for i in range(4)}
    sides = np.array([20, 111, 112, 224, 447, 448, 900.0])
    boxes = np.stack([0 * sides + 3, 0 * sides + 5, sides + 3, sides + 5], 1)
    pool = ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 3, 2)
    pooled = pool({name: ad.tensor(x) for name, x in maps.items()}, [boxes[:0], boxes], [(250, 300), (200, 320)])
    for box, level, found in zip(boxes, [0, 0, 1, 2, 2, 3, 3], pooled, strict=True):
        close(found, loops.roi_align(maps[str(level)][1:], box[None, None] / (4 << level), (3, 3), 2, False)[0])


def test_pasted_masks(rng, torch, torchvision):
    masks, boxes = rng.random((6, 4, 4)), np.abs(loops.boxes(6, reach=12)(rng)).reshape(6, 2, 2)
    boxes = np.sort(boxes, 1).reshape(6, 4)
    paste = torchvision.models.detection.roi_heads.paste_masks_in_image
    close(
        ops.paste_masks(masks, boxes, (25, 28), True),
        paste(torch.tensor(masks[:, None]), torch.tensor(boxes), (25, 28))[:, 0],
    )
    close(ops.paste_masks(masks[:1], [[2, 1, 6, 5]], (6, 8))[0], np.pad(masks[0], [(1, 1), (2, 2)]))


@pytest.mark.parametrize(
    "neck, strides",
    [
        (lambda: ops.PathAggregationNetwork([3, 4, 5], 6, ops.LastLevelP6P7(5, 6)), [8, 16, 32, 64, 128]),
        (lambda: ops.BiFPN([3, 4, 5], 6, repeats=2, extra_levels=1), [8, 16, 32, 64]),
    ],
)
def test_necks_carry_the_finest_level_up_and_the_coarsest_down(neck, strides):
    ad.manual_seed(0)
    maps = {8 << i: ad.randn(2, 3 + i, size, size, requires_grad=True) for i, size in enumerate([9, 5, 3])}
    mixed = neck()(maps)
    assert [(stride, *x.shape[1:3]) for stride, x in mixed.items()] == [(s, 6, -(-72 // s)) for s in strides]
    for source, sink in [(8, 32), (32, 8)]:
        assert ad.autograd.grad(mixed[sink].square()[0].sum(), maps[source], retain_graph=True)[0].abs().max() > 1e-4


def test_frozen_batch_norm_is_evaluation_without_parameters():
    model, x = nn.Sequential(nn.Sequential(nn.BatchNorm2d(3)), nn.ReLU()), ad.randn(4, 3, 2, 2)
    nn.init.normal_(model[0][0].weight)
    model(3 * x + 1)
    wanted = model.eval()(x)
    close(ops.freeze_batch_norm(model).train()(x), wanted)
    assert not list(model.parameters()) and len(model.state_dict()) == 4
