"""torchdiffeq under the alias: every solver, the adjoint method, and events."""

import pytest

from tests.libraries.harness import compare, randn, same_weights

ADAPTIVE = "dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun", "scipy_solver"
FIXED = "euler", "midpoint", "heun2", "heun3", "rk4", "explicit_adams", "implicit_adams", "fixed_adams"


def field():
    import torch

    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))

        def forward(self, t, y):
            return self.net(y) * torch.cos(t)

    return same_weights(Field()).double()


def solved(method, adjoint):
    import torch
    import torchdiffeq

    f, start = field(), randn(4, 3).double().requires_grad_()
    times = torch.tensor([0, 0.3, 1.0], dtype=torch.float64, requires_grad=method != "scipy_solver")
    options = {"step_size": 0.1} if method in FIXED else None
    solve = torchdiffeq.odeint_adjoint if adjoint else torchdiffeq.odeint
    path = solve(f, start, times, method=method, options=options, rtol=1e-4, atol=1e-6)
    if path.requires_grad:
        path.square().sum().backward()
    return path, start.grad, times.grad, [p.grad for p in f.parameters()]


def bounce(adjoint):
    """When a falling ball lands, and how that depends on its height."""
    import torch
    import torchdiffeq

    class Fall(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gravity = torch.nn.Parameter(torch.tensor([9.8], dtype=torch.float64))

        def forward(self, t, state):
            return state[1], -self.gravity

    fall, height = Fall(), torch.tensor([10.0], dtype=torch.float64, requires_grad=True)
    time, states = torchdiffeq.odeint_event(
        fall,
        (height, torch.zeros_like(height)),
        torch.zeros((), dtype=torch.float64),
        event_fn=lambda t, state: state[0],
        odeint_interface=torchdiffeq.odeint_adjoint if adjoint else torchdiffeq.odeint,
    )
    (time + states[1][-1].sum()).backward()
    return time, states, height.grad, fall.gravity.grad


def options():
    import torch
    import torchdiffeq

    f, start, times = field().float(), randn(4, 3), torch.linspace(1, 0, 4)
    wave = torchdiffeq.odeint(lambda t, z: 1j * z, torch.complex(start, start), times)
    steps = torchdiffeq.odeint(f, start, times, options={"step_t": times[1:2], "jump_t": times[2:3]})
    cubic = torchdiffeq.odeint(f, start, times, method="rk4", options={"step_size": 0.4, "interp": "cubic"})
    torchdiffeq.odeint_adjoint(f, start, times, adjoint_options={"norm": "seminorm"}).sum().backward()
    return wave, steps, cubic, [p.grad for p in f.parameters()]


def check(function, *args, tolerance=1e-7):
    # An adaptive step follows from a difference of nearly equal numbers, so rounding moves it by far more than 1e-16.
    compare(function, *args, needs="torchdiffeq", tolerance=tolerance)


def test_the_default_solver():
    check(solved, "dopri5", True)


@pytest.mark.large
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("method", ADAPTIVE + FIXED)
def test_solver(method, adjoint):
    check(solved, method, adjoint)


@pytest.mark.large
@pytest.mark.parametrize("adjoint", [False, True])
def test_events(adjoint):
    check(bounce, adjoint)


@pytest.mark.large
def test_options_in_single_precision():
    check(options, tolerance=1e-4)
