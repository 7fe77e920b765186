"""The `precision` of `fit` and `evaluate`."""

import pytest

import autodiff as ad
import nn
import optim

F = nn.functional


def setting():
    ad.manual_seed(0)
    x = ad.randn(48, 4)
    batches = list(zip(x.split(8), (x[:, 0] > x[:, 1]).long().split(8), strict=True))
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    return model, batches, optim.SGD(model.parameters(), 0.1, momentum=0.9)


def steep(logits, y):
    """Its gradients overflow in float16 at the scaler's first scales."""
    return 30 * F.cross_entropy(logits, y)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters())


def fitted(epochs=2, **options):
    """The weights, followed by each epoch's loss."""
    model, batches, optimizer = setting()
    history = nn.fit(model, batches, steep, optimizer, epochs, clip_norm=1, progress=False, **options)
    return ad.cat([weights(model).double(), ad.tensor(history["loss"], ad.float64)])


@pytest.mark.parametrize("precision", [ad.bfloat16, ad.float16], ids=str)
def test_it_takes_the_steps_of_a_loop_written_by_hand(precision):
    model, batches, optimizer = setting()
    scaler = ad.GradScaler("cpu", enabled=precision == ad.float16)
    for x, y in batches * 2:
        optimizer.zero_grad()
        with ad.autocast("cpu", precision):
            loss = steep(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert precision == ad.bfloat16 or scaler.get_scale() < 2**15
    assert [ad.equal(fitted(precision=kind)[:-2].float(), weights(model)) for kind in (precision, None)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_resumed_run_equals_an_unbroken_one(precision, compile, tmp_path):
    options = {"precision": precision, "compile": compile}
    fitted(1, checkpoint=tmp_path / "run", **options)
    with pytest.raises(ValueError, match=f"precision {precision}, not float32"):
        fitted(2, checkpoint=tmp_path / "run")
    assert ad.equal(fitted(2, checkpoint=tmp_path / "run", **options), unbroken := fitted(2, **options))
    assert ad.allclose(unbroken, fitted(2, precision=precision), atol=0.02)


def test_the_model_and_its_loss_are_autocast_and_metrics_get_float32():
    model, batches, optimizer = setting()
    seen = set()

    def loss(logits, y):
        seen.add(("loss", logits.dtype, ad.is_autocast_enabled("cpu")))
        return F.cross_entropy(logits, y)

    def metric(logits, y):
        seen.add(("metric", logits.dtype, ad.is_autocast_enabled("cpu")))
        return logits.mean()

    history = nn.fit(model, batches, loss, optimizer, validation=batches, metrics=[metric], precision="bfloat16")
    assert seen == {("loss", ad.bfloat16, True), ("metric", ad.float32, False)}
    assert history["val_loss"] == [nn.evaluate(model, batches, loss, precision=ad.bfloat16)["loss"]]
    exact = nn.evaluate(model, batches, loss)
    with ad.autocast("cpu"):
        assert nn.evaluate(model, batches, loss, precision="float32") == exact != nn.evaluate(model, batches, loss)


def test_what_cannot_be_done_raises_before_any_step():
    model, batches, optimizer = setting()
    with pytest.raises(ValueError, match="'bf16'"):
        nn.fit(model, batches, steep, optimizer, precision="bf16")
    with pytest.raises(ValueError, match="LBFGS cannot skip a step"):
        nn.fit(model, batches, steep, optim.LBFGS(model.parameters()), precision="float16")
    with pytest.raises(ValueError, match="weight is float64"):
        nn.evaluate(model.double(), batches, steep, precision="bfloat16")
