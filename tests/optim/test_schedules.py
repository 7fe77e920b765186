"""Schedules against PyTorch's, and across a save."""

import copy

import numpy as np
import pytest

import autodiff as ad
import optim
from autodiff.trees import leaves
from optim import lr_scheduler

SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [7, 0, 2, 7], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "polynomial": lambda s, o: s.PolynomialLR(o, 9, 2.0),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.8, 8),
    "constant": lambda s, o: s.ConstantLR(o, total_iters=7),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 0.9**t]),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01),
    "longer restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2),
    "one cycle": lambda s, o: s.OneCycleLR(o, [1.0, 2.0], 20),
    "three phases": lambda s, o: s.OneCycleLR(o, 1.0, None, 3, 7, anneal_strategy="linear", three_phase=True),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda t: t / (1 + t)),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.1, [1.0, 2.0], 2, 5, "triangular2"),
    "fading cyclic": lambda s, o: s.CyclicLR(o, 0.1, 1.0, 3, mode="exp_range", gamma=0.9, cycle_momentum=False),
    "scaled cyclic": lambda s, o: s.CyclicLR(o, 0.1, 1.0, 3, scale_fn=lambda cycle: 1 / cycle),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=2, min_lr=[0.2, 0]),
    "rising plateau": lambda s, o: s.ReduceLROnPlateau(o, "max", patience=2, threshold=0.1, threshold_mode="abs"),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.1, 7), s.ExponentialLR(o, 0.9)]),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, 1, 4), s.CosineAnnealingLR(o, 8), s.ConstantLR(o, 0.5, 3)], [4, 12]
    ),
}
METRICS = np.random.default_rng(0).uniform(1, 2, 20)


def new_optimizer(library=ad, name="Adam"):
    groups = [{"params": [library.ones(1, requires_grad=True)], "lr": lr} for lr in (1.0, 0.3)]
    optimizer = getattr(library.optim, name)(groups)
    optimizer.step()
    return optimizer


def settings(optimizer):
    return [(g["lr"], g["betas"][0] if "betas" in g else g["momentum"]) for g in optimizer.param_groups]


def follow(scheduler, epochs):
    history = [settings(scheduler.optimizer)]
    for epoch in epochs:
        scheduler.optimizer.step()
        scheduler.step(*[METRICS[epoch]] * ("Plateau" in type(scheduler).__name__))
        history.append(settings(scheduler.optimizer))
        assert scheduler.get_last_lr() == [lr for lr, _ in history[-1]]
    return history


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_pytorch(torch, name, optimizer):
    ours, theirs = (SCHEDULES[name](x.optim.lr_scheduler, new_optimizer(x, optimizer)) for x in (ad, torch))
    np.testing.assert_allclose(follow(ours, range(20)), follow(theirs, range(20)), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("order", ["make optimizer scheduler", "make scheduler optimizer", "optimizer make scheduler"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_restoring_in_any_order_continues_the_run(name, order):
    unbroken = SCHEDULES[name](lr_scheduler, new_optimizer())
    follow(unbroken, range(5))
    saved = {"optimizer": unbroken.optimizer.state_dict(), "scheduler": unbroken.state_dict()}
    assert {type(leaf) for leaf in leaves(saved)} <= {int, float, bool, str, type(None), ad.Tensor}
    expected = follow(unbroken, range(5, 20))
    restored = {"optimizer": new_optimizer()}
    for action in order.split():
        if action == "make":
            restored["scheduler"] = SCHEDULES[name](lr_scheduler, restored["optimizer"])
        else:
            restored[action].load_state_dict(saved[action])
    assert follow(restored["scheduler"], range(5, 20)) == expected


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_state_that_does_not_fit_changes_nothing(name):
    ahead, scheduler = (SCHEDULES[name](lr_scheduler, new_optimizer()) for _ in range(2))
    follow(ahead, range(5))
    before = scheduler.state_dict()
    other = SCHEDULES["step" if name == "cosine" else "cosine"](lr_scheduler, new_optimizer()).state_dict()
    one_group = ahead.state_dict() | {"_group_options": [{"lr": 5.0}]}
    for bad in (other, one_group, {}):
        with pytest.raises(ValueError, match=type(scheduler).__name__):
            scheduler.load_state_dict(bad)
        assert scheduler.state_dict() == before


def test_a_rate_halved_every_two_steps_is_a_quarter_after_five():
    scheduler = lr_scheduler.StepLR(new_optimizer(), 2, 0.5)
    assert follow(scheduler, range(5))[-1][0][0] == 0.25


def test_schedulers_that_share_an_optimizer_load_in_any_order():
    def pair(optimizer):
        return [lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.StepLR(optimizer, 1, 0.25)]

    stepped, fresh = pair(new_optimizer()), pair(new_optimizer())
    for scheduler in stepped:
        scheduler.step()
    for i in (1, 0):
        fresh[i].load_state_dict(stepped[i].state_dict())
    assert fresh[0].optimizer.param_groups[0]["lr"] == 0.125


def test_restarts_take_fractions_of_an_epoch(torch):
    ours, theirs = (SCHEDULES["longer restarts"](x.optim.lr_scheduler, new_optimizer(x)) for x in (ad, torch))
    for epoch in np.arange(0, 9, 0.25):
        ours.step(epoch)
        theirs.step(epoch)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())


@pytest.mark.parametrize(
    "make",
    [
        lambda o, last: lr_scheduler.StepLR(o, 5, 0.5, last),
        lambda o, last: lr_scheduler.CosineAnnealingLR(o, 9, 0.1, last),
        lambda o, last: lr_scheduler.OneCycleLR(o, 1.0, 20, last_epoch=last),
        lambda o, last: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3], last),
    ],
)
def test_last_epoch_continues_from_a_loaded_optimizer(make):
    unbroken = make(new_optimizer(), -1)
    follow(unbroken, range(5))
    resumed = make(copy.deepcopy(unbroken.optimizer), 4)
    assert follow(resumed, range(9)) == follow(unbroken, range(9))


def test_a_subclass_needs_only_get_lr():
    class Inverse(lr_scheduler._LRScheduler):
        def get_lr(self):
            return [base / (1 + self.last_epoch) for base in self.base_lrs]

    assert [rates[0][0] for rates in follow(Inverse(new_optimizer()), range(3))] == [1, 1 / 2, 1 / 3, 1 / 4]


def test_a_plateau_is_found_in_a_negative_metric():
    scheduler = lr_scheduler.ReduceLROnPlateau(new_optimizer(), patience=2)
    for _ in range(4):
        scheduler.step(ad.tensor(-1.0, requires_grad=True))
    assert scheduler.get_last_lr()[0] == 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda o: lr_scheduler.StepLR(o, 0), "step_size"),
        (lambda o: lr_scheduler.OneCycleLR(o, 1.0, epochs=3), "steps_per_epoch"),
        (lambda o: lr_scheduler.OneCycleLR(o, [1.0], 10), "1 values for 2"),
        (lambda o: follow(lr_scheduler.OneCycleLR(o, 1.0, 10), range(11)), "total_steps=10"),
        (lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.StepLR(o, 1)], [3]), "milestones"),
        (lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ReduceLROnPlateau(o)]), "metric"),
        (lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(new_optimizer(), 1)], o), "another optimizer"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(optim.SGD(new_optimizer().param_groups))
