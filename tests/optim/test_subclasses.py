"""Subclasses and hooks of optimizers and schedulers, against PyTorch; and state that follows its names."""

import copy
import math

import pytest

import autodiff as ad
import optim


def stepped(lib, kind, **options):
    weight = lib.ones(2, requires_grad=True)
    weight.grad = lib.tensor([1.0, -2.0])
    optimizer = kind([weight], **options)
    optimizer.step()
    return optimizer, weight


def test_hooks_run_as_in_pytorch(torch):
    def run(lib):
        (optimizer, weight), calls = stepped(lib, lib.optim.SGD, lr=0.5, momentum=0.5), []

        def halve(optimizer, state):
            state["param_groups"][0]["lr"] = state.pop("rate") / 2

        optimizer.register_step_pre_hook(lambda o, args, kwargs: (args, {"closure": lambda: 7}))
        optimizer.register_step_post_hook(lambda o, args, kwargs: calls.append((args == (o,), weight.tolist())))
        optimizer.register_step_post_hook(lambda *_: calls.append("removed")).remove()
        optimizer.register_state_dict_pre_hook(lambda o: calls.append("second"))
        optimizer.register_state_dict_pre_hook(lambda o: calls.append("first"), prepend=True)
        optimizer.register_state_dict_post_hook(lambda o, state: state | {"rate": 3})
        optimizer.register_load_state_dict_pre_hook(halve)
        optimizer.register_load_state_dict_post_hook(lambda o: calls.append(o.param_groups[0]["lr"]))
        optimizer.load_state_dict(state := optimizer.state_dict())
        return optimizer.step(), copy.deepcopy(optimizer).step(), calls, sorted(state)

    assert run(ad) == run(torch)


def test_hooks_run_once_around_a_step_of_any_origin():
    calls = []

    class Logging:
        def step(self):
            calls.append("step")
            super().step()

    class Mixed(Logging, optim.SGD):
        pass

    class Own(optim.SGD):
        def step(self):
            calls.append("step")
            super().step()

    class Patched(Own):
        pass

    Patched.step = lambda self: Own.step(self)
    for kind in Mixed, Own, Patched:
        optimizer, _ = stepped(ad, kind)
        optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
        calls.clear()
        optimizer.step()
        assert calls == ["hook", "step"]


def test_a_compiled_step_notices_a_new_hook():
    optimizer, weight = stepped(ad, optim.SGD, lr=1)
    step = ad.compile(lambda: optimizer.step(), fullgraph=True)
    step(), step()
    handle = optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(-1, 1))
    step(), step()
    assert weight.tolist() == [-1, 1]
    handle.remove()
    step()
    assert weight.tolist() == [-2, 3]


def test_setstate_brings_an_older_state_up_to_date(torch):
    def run(lib):
        class Cautious(lib.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1, "margin": 2.0, "caution": True})

            def __setstate__(self, state):
                super().__setstate__(state)
                for group in self.param_groups:
                    group.setdefault("margin", 0.0)
                    group.setdefault("caution", False)

        optimizer = Cautious([lib.ones(1, requires_grad=True)])
        optimizer.load_state_dict({"state": {}, "param_groups": [{"params": [0], "lr": 0.5}]})
        return optimizer.state_dict()

    assert run(ad) == run(torch)


def test_adamw_stays_decoupled_with_the_state_of_an_adam(torch):
    def run(lib):
        optimizer, weight = stepped(lib, lib.optim.AdamW)
        optimizer.load_state_dict(stepped(lib, lib.optim.Adam, lr=0.5, weight_decay=0.5)[0].state_dict())
        optimizer.step()
        return weight.tolist()

    assert run(ad) == pytest.approx(run(torch), abs=1e-6)


def test_a_load_that_a_hook_stops_changes_nothing():
    optimizer, weight = stepped(ad, optim.Adam)
    moments = optimizer.state[weight]
    optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.load_state_dict(stepped(ad, optim.Adam, lr=7)[0].state_dict())
    assert optimizer.state[weight] is moments and optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("kind, name", [(optim.Adam, "_init_group"), (optim.LBFGS, "_gather_flat_grad")])
def test_an_override_that_no_step_would_call_raises(kind, name):
    optimizer = type("Own", (kind,), {name: lambda self: None})([ad.ones(1, requires_grad=True)])
    with pytest.raises(NotImplementedError, match=f"Own defines {name}"):
        optimizer.step(lambda: 0)


def named(*groups, kind=optim.SGD, **options):
    """An optimizer with a group for each string, whose letters name parameters with their codes as gradients."""
    pairs = [[(name, ad.zeros(1, requires_grad=True)) for name in group] for group in groups]
    for name, parameter in (pair for group in pairs for pair in group):
        parameter.grad = ad.tensor([float(ord(name))])
    return kind([{"params": group} for group in pairs], **options)


@pytest.mark.parametrize("groups, found", [(("ba", "dc"), "badc"), (("ab", "cd"), "abcd"), (("AB", "CD"), "abcd")])
def test_state_follows_the_names_or_else_the_order(groups, found):
    source, target = named("ab", "cd", momentum=0.9), named(*groups, momentum=0.9)
    source.step()
    target.load_state_dict(source.state_dict())
    moments = [target.state[p]["momentum_buffer"].item() for group in target.param_groups for p in group["params"]]
    assert moments == list(map(ord, found))
    assert tuple("".join(group["param_names"]) for group in target.param_groups) == groups


@pytest.mark.parametrize("saved, own", [("ab cd", "cd ab"), ("ab cd", "ac bd"), ("ab", "bc"), ("aab", "aba")])
def test_names_that_cannot_be_followed_raise(saved, own):
    with pytest.raises(ValueError, match="has another place"):
        named(*own.split()).load_state_dict(named(*saved.split()).state_dict())


def test_the_state_of_one_vector_needs_its_order():
    with pytest.raises(ValueError, match="in the order"):
        named("ba", kind=optim.LBFGS).load_state_dict(named("ab", kind=optim.LBFGS).state_dict())


def fading_restarts(self):
    return [base * 0.5**self.T_i * math.cos(self.T_cur / self.T_i) for base in self.base_lrs]


def subtract(self, epoch):
    self.optimizer.param_groups[0]["lr"] -= epoch / 100


def start_later(self):
    self._step_count, self.last_epoch = 1, 2


SCHEDULES = [
    ("CosineAnnealingWarmRestarts", (2, 2), "get_lr", fading_restarts),
    ("CyclicLR", (0.1, 1.0, 2), "scale_fn", lambda self, x: 1 / x),
    ("OneCycleLR", (1.0, 12), "_annealing_cos", lambda self, start, end, pct: start + (end - start) * pct**2),
    ("StepLR", (2, 0.5), "_initial_step", start_later),
    ("StepLR", (2,), "get_lr", lambda self: [5.0 if self._is_initial else 1 / self.last_epoch]),
    ("ReduceLROnPlateau", ("min", 0.5, 1), "_reduce_lr", subtract),
    ("ReduceLROnPlateau", ("min", 0.5, 1), "_is_better", lambda self, a, best: a % 3 == 0),
]


@pytest.mark.parametrize("kind, args, name, method", SCHEDULES, ids=[f"{row[0]}.{row[2]}" for row in SCHEDULES])
def test_a_schedulers_override_acts_as_in_pytorch(torch, kind, args, name, method):
    def run(lib):
        optimizer, rates = stepped(lib, lib.optim.SGD, lr=1.0)[0], []
        scheduler = type("Own", (getattr(lib.optim.lr_scheduler, kind),), {name: method})(optimizer, *args)
        for epoch in range(10):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step(*[epoch] * ("Plateau" in kind))
        return rates

    assert run(ad) == pytest.approx(run(torch), rel=1e-12)


def test_a_schedulers_attributes_may_be_changed_between_steps(torch):
    def run(lib):
        schedules, optimizer = lib.optim.lr_scheduler, stepped(lib, lib.optim.SGD, lr=1.0)[0]
        restarts, plateau = schedules.CosineAnnealingWarmRestarts(optimizer, 9), schedules.ReduceLROnPlateau(optimizer)
        restarts.T_cur, restarts.T_i, plateau.min_lrs, plateau.patience = 1, 4, [0.25], 0
        optimizer.step(), restarts.step(), plateau.step(1), plateau.step(2)
        return restarts.get_last_lr() + plateau.get_last_lr()

    assert run(ad) == pytest.approx(run(torch))
