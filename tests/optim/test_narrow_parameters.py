"""Optimizers and clipping keep float32 for 16-bit parameters."""

import io

import pytest

import autodiff as ad
import nn
import optim

pytestmark = pytest.mark.parametrize("dtype", [ad.bfloat16, ad.float16], ids=str)
KINDS = {
    "SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 1e-9}, "Adadelta": {}, "RMSprop": {},
    "AdamW": {"amsgrad": True}, "RAdam": {}, "Adamax": {},
}  # fmt: skip


def moments(optimizer):
    return [x for state in optimizer.state.values() for name, x in state.items() if name != "step"]


@pytest.mark.parametrize(("kind", "size"), [*((kind, 6) for kind in KINDS), ("AdamW", 70_000)])
def test_a_step_is_that_of_float32_rounded(kind, size, dtype):
    ad.manual_seed(0)
    narrow = ad.randn(size, dtype=dtype, requires_grad=True)
    wide = narrow.detach().float().requires_grad_()
    optimizers = [getattr(optim, kind)([w], lr=0.05, **KINDS[kind]) for w in (narrow, wide)]
    for _ in range(3):
        # In float16, the squares of the small ones are 0.
        narrow.grad = (ad.randn(size) * ad.logspace(-5, 1, size)).to(dtype)
        wide.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
        ad.testing.assert_close(narrow, wide.to(dtype))
        ad.testing.assert_close(*map(moments, optimizers), rtol=1e-5, atol=0)
        wide.detach().copy_(narrow.detach())


def test_state_stays_float32_in_files_and_through_a_cast(dtype, tmp_path):
    def stepped(model, optimizer):
        for parameter in model.parameters():
            parameter.grad = ad.full_like(parameter, 1e-4)
        optimizer.step()
        return model, optimizer

    def fresh():
        return (model := nn.Linear(2, 2).to(dtype)), optim.Adam(model.parameters())

    model = nn.Linear(2, 2)
    _, optimizer = stepped(model, optim.Adam(model.parameters()))
    stepped(model.to(dtype), optimizer)
    assert {x.dtype for x in moments(optimizer)} == {ad.float32}
    ad.save(optimizer.state_dict(), file := io.BytesIO())
    nn.save(tmp_path / "run", model, optimizer)
    (_, loaded), resumed = fresh(), fresh()
    loaded.load_state_dict(ad.load(io.BytesIO(file.getvalue())))
    nn.load(tmp_path / "run", *resumed)
    for other in (loaded, resumed[1]):
        ad.testing.assert_close(moments(other), moments(optimizer), rtol=0, atol=0)
    ad.testing.assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_lbfgs_descends(dtype):
    w = ad.zeros(3, dtype=dtype, requires_grad=True)
    optimizer = optim.LBFGS([w], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (w - 2).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert w.dtype == dtype and w.tolist() == pytest.approx([2] * 3, abs=0.02)


@pytest.mark.parametrize(("order", "norm"), [(2, 32768 * 8), (1, 32768 * 64)])
def test_clipping_a_norm_beyond_float16(order, norm, dtype):
    parameters = [ad.zeros(32, dtype=dtype, requires_grad=True) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = ad.full_like(parameter, 32768)
    assert nn.utils.clip_grad_norm_(parameters, 2**-6, order).item() == norm
    assert all(x.grad.dtype == dtype and x.grad.tolist() == [32768 / norm / 64] * 32 for x in parameters)
