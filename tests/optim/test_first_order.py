"""Steps, state and options, against PyTorch."""

import numpy as np
import pytest

import autodiff as ad
import optim

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.8, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.3, 0.5), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    ("RAdam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Adamax", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {}),
    ("NAdam", {"lr": 0.1, "betas": (0.5, 0.7), "weight_decay": 0.1, "momentum_decay": 0.5, "maximize": True}),
    ("NAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("ASGD", {"lr": 0.1, "lambd": 0.3, "alpha": 0.5, "t0": 2, "weight_decay": 0.1, "maximize": True}),
    ("Rprop", {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.03, 0.2), "maximize": True}),
]
TINY, LARGE = [(), (2, 3), (0, 2), (4,)], [(), (300, 131), (0, 2), (5, 3, 3, 3)]


def draw(rng, shape, dtype):
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0)
    return np.asarray(values, dtype)


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    tolerance = 100 * np.finfo(theirs.dtype).eps
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [(TINY, "float32"), (TINY, "float64"), (TINY, "complex128"), (LARGE, "float32"), (LARGE, "float64")],
)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_and_state_match_pytorch(torch, rng, name, options, shapes, dtype, request):
    if dtype != "float32":  # PyTorch keeps the numbers of NAdam and ASGD in its default dtype
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    values = [draw(rng, shape, dtype) for shape in shapes]
    ours, theirs = ([library.tensor(x, requires_grad=True) for x in values] for library in (ad, torch))
    optimizers = getattr(optim, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)
    for step in range(7):
        for i, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            # Gradients come in either order of axes, and the last parameter misses two steps.
            gradient = np.array(draw(rng, mine.shape, dtype), order="F" if step == 5 else "C")
            absent = i == 3 and step in (0, 3)
            mine.grad, other.grad = (None, None) if absent else (ad.tensor(gradient), torch.tensor(gradient))
            if step == 5:
                mine.grad = ad.from_numpy(gradient)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other)
    saved, expected = (optimizer.state_dict() for optimizer in optimizers)
    assert saved["param_groups"] == expected["param_groups"]
    assert saved["state"].keys() == expected["state"].keys()
    for position, state in expected["state"].items():
        assert saved["state"][position].keys() == state.keys()
        for key, value in state.items():
            assert_close(saved["state"][position][key], value)


def test_state_of_another_shape_is_refused_and_moments_follow_a_cast():
    weights = [ad.ones(n, requires_grad=True) for n in (2, 3)]
    first, second = (optim.Adam([w], lr=lr) for w, lr in zip(weights, (0.1, 0.2), strict=True))
    weights[0].grad = ad.ones(2)
    first.step()
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0, of shape \(3,\), has shape \(2,\)"):
        second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["lr"] == 0.2 and not second.state
    weights[0].data = weights[0].data.double()
    weights[0].grad = ad.ones(2, dtype=ad.float64)
    first.step()
    assert first.state[weights[0]]["exp_avg"].dtype == ad.float64


@pytest.mark.parametrize(("data", "message"), [(ad.ones(3000), "shape"), (ad.ones(1).expand(2), "read-only")])
def test_a_step_that_cannot_be_taken_changes_nothing(data, message):
    weights = [ad.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = optim.Adam([{"params": w} for w in weights])
    sum(weights).sum().backward()
    optimizer.step()
    before = weights[0].tolist()
    weights[1].data = data
    weights[1].grad = ad.ones_like(data)
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert weights[0].tolist() == before and [float(state["step"]) for state in optimizer.state.values()] == [1, 1]
