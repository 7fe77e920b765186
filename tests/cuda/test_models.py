"""Whole models train and predict on the GPU."""

import pytest

import autodiff as ad
import nn
import optim
from autodiff.trees import leaves
from nn.data import DataLoader, TensorDataset


def assert_trained_on_the_gpu(model, loss):
    loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    assert gradients and all(x.is_cuda for x in gradients) and nn.utils.get_total_norm(gradients).isfinite()


@pytest.mark.large
@pytest.mark.parametrize(
    "name", ["resnet_mini", "efficientnet_mini", "densenet_mini", "shufflenet_v2_mini", "unet_mini", "deeplabv3_mini"]
)
def test_image_models(name):
    model, images = nn.models.create(name).cuda(), ad.rand(2, 3, 32, 32, device="cuda")
    assert_trained_on_the_gpu(model, sum(y.square().mean() for y in leaves(model(images))))
    with_tape = leaves(model.eval()(images))
    with ad.no_grad():
        for got, want in zip(leaves(model(images)), with_tape, strict=True):
            assert ad.allclose(got, want, 1e-3, 1e-4)


@pytest.mark.large
@pytest.mark.parametrize("name", ["maskrcnn_mini", "retinanet_mini"])
def test_detectors(name):
    model, images = nn.models.create(name, num_classes=3).cuda(), [ad.rand(3, 64, 64, device="cuda")]
    target = {"boxes": ad.tensor([[8.0, 8, 40, 48]]), "labels": ad.tensor([1]), "masks": ad.ones(1, 64, 64).bool()}
    losses = model(images, [{key: value.cuda() for key, value in target.items()}])
    assert_trained_on_the_gpu(model, sum(losses.values()))
    with ad.no_grad():
        assert all(y.is_cuda for y in leaves(model.eval()(images)))


@pytest.mark.parametrize("compiled", [False, True])
def test_fit_moves_batches_to_the_model(compiled):
    ad.manual_seed(0)
    x, model = ad.randn(64, 4), nn.Linear(4, 2, device="cuda")
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=16)
    options = {"validation": loader, "metrics": ["accuracy"], "progress": False, "compile": compiled}
    nn.fit(model, loader, nn.functional.cross_entropy, optim.SGD(model.parameters(), 1.0), 5, **options)
    assert nn.evaluate(model, loader, nn.functional.cross_entropy, ["accuracy"])["accuracy"] > 0.9
