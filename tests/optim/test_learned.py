"""The LSTM optimizer, and its training. tests/optim/test_contract.py holds what it shares with other optimizers."""

import math

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from optim.learned import log_and_sign


def random_rule(**options):
    ad.manual_seed(0)
    rule = optim.LSTMRule(hidden_size=3, **options)
    rule.weights = {name: ad.randn(w.shape, dtype=ad.float64, requires_grad=True) for name, w in rule.weights.items()}
    return rule


def quadratics():
    matrices, targets, x = ad.randn(16, 4, 4), ad.randn(16, 4, 1), ad.randn(16, 4, 1, requires_grad=True)
    return [x], lambda: (matrices @ x - targets).square().sum()


def test_preprocessing_is_the_papers():
    gradients = [0, 1e-9, -1e-6, 1e-3, -1, 1e30]
    expected = [
        (math.log(abs(g)) / 10, np.sign(g)) if abs(g) >= math.exp(-10) else (-1, math.exp(10) * g) for g in gradients
    ]
    np.testing.assert_allclose(log_and_sign(ad.tensor(gradients), 10), expected, rtol=1e-5)


def test_each_coordinate_steps_by_an_lstm_of_its_own_gradients():
    rule, lstm = random_rule(), nn.LSTM(2, 3, 2).double()
    weights = {}
    for layer in 0, 1:
        weight, bias = rule.weights[f"weight{layer}"].T, rule.weights[f"bias{layer}"]
        parts = {"weight_ih": weight[:, :-3], "weight_hh": weight[:, -3:], "bias_ih": bias, "bias_hh": 0 * bias}
        weights |= {f"{name}_l{layer}": part for name, part in parts.items()}
    lstm.load_state_dict(weights)
    x, gradients = ad.zeros(2, 3, dtype=ad.float64, requires_grad=True), ad.randn(5, 2, 3, dtype=ad.float64)
    optimizer = optim.LSTMOptimizer([x], rule, lr=2, maximize=True)
    for gradient in gradients:
        x.grad = -gradient
        optimizer.step()
    outputs = lstm(log_and_sign(gradients.flatten(), 10).reshape(5, 6, 2))[0] @ rule.weights["output"]
    assert ad.allclose(x.flatten(), 2 * 0.1 * outputs.sum(0))


def test_the_meta_gradient_is_that_of_the_unrolled_run():
    rule, start = random_rule(), ad.randn(4, dtype=ad.float64)
    x, memory, losses = start, rule.initial_memory(4), []
    for _ in range(5):
        step, memory = rule(x.detach().sinh(), memory)
        x = x + step
        losses.append(x.cosh().sum())
    expected = ad.autograd.grad(sum(losses), rule.parameters())
    a, b, unused = (part.clone().requires_grad_() for part in (start[:3], start[3], start))

    def task():
        return [a, b, a, unused, ad.ones(2)], lambda: a.cosh().sum() + b.cosh()

    history = optim.meta_train(rule, task, 1, steps=5, optimizer=optim.SGD(rule.parameters(), lr=0))
    assert history == pytest.approx([sum(losses).item() / 5])
    assert all(ad.allclose(w.grad, gradient) for w, gradient in zip(rule.parameters(), expected, strict=True))


def test_a_trained_rule_beats_tuned_adam_on_its_family():
    def mean_loss(make):
        ad.manual_seed(1)
        parameters, loss = quadratics()
        optimizer, total = make(parameters), 0
        for _ in range(20):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            total += loss().item()
        return total / 20

    ad.manual_seed(0)
    rule = optim.LSTMRule(hidden_size=8)
    optim.meta_train(rule, quadratics, 150, steps=20, unroll=10, optimizer=optim.Adam(rule.parameters(), lr=0.03))
    adam = min(mean_loss(lambda parameters, lr=lr: optim.Adam(parameters, lr)) for lr in (0.1, 0.2, 0.4, 0.8, 1.6))
    assert mean_loss(lambda parameters: optim.LSTMOptimizer(parameters, rule)) < adam


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.large)])
def test_fit_with_a_schedule_resumes_with_the_saved_rule(tmp_path, compile):
    def run(epochs, rule, compile, checkpoint=None):
        ad.manual_seed(0)
        model, batches = nn.Linear(3, 1), [(ad.randn(4, 3), ad.randn(4, 1)) for _ in range(3)]
        optimizer = optim.LSTMOptimizer(model.parameters(), rule, lr=0.1)
        options = {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "checkpoint": checkpoint}
        nn.fit(model, batches, nn.functional.mse_loss, optimizer, epochs, progress=False, compile=compile, **options)
        return model.weight

    run(1, random_rule(), compile, tmp_path / "run.safetensors")
    resumed = run(3, random_rule(num_layers=1, preprocessing=None), compile, tmp_path / "run.safetensors")
    assert ad.allclose(resumed, run(3, random_rule(), compile=False))


def test_a_rule_is_saved_and_an_optimizer_keeps_its_own_copy(tmp_path):
    rule, x = random_rule(preprocessing=None), ad.zeros(2, requires_grad=True)
    ad.save(rule.state_dict(), tmp_path / "rule.safetensors")
    stream, gradient = ad.get_rng_state(), ad.tensor([1.0, -2.0])
    optimizer = optim.LSTMOptimizer([x], rule)
    nn.init.zeros_(rule.weights["output"])
    loaded = optim.LSTMRule.from_state_dict(ad.load(tmp_path / "rule.safetensors"))
    x.grad = gradient
    optimizer.step()
    assert x.all() and ad.allclose(x, loaded(gradient, loaded.initial_memory(2))[0].float())
    assert ad.equal(stream, ad.get_rng_state())


def test_misuse_is_named():
    x = ad.zeros(1, requires_grad=True)
    with pytest.raises(ValueError, match="untrained"):
        optim.LSTMOptimizer([x], optim.LSTMRule())
    with pytest.raises(ValueError, match="another optimizer's"):
        optim.LSTMOptimizer([x], random_rule()).load_state_dict(optim.SGD([x]).state_dict())
    with pytest.raises(ValueError, match="weights of shapes"):
        optim.LSTMRule.from_state_dict(random_rule().state_dict() | {"hidden_size": 4})
    with pytest.raises(ValueError, match="must hold"):
        optim.meta_train(optim.LSTMRule(), quadratics, 1, optimizer=optim.SGD([x]))
    rule = optim.LSTMRule()
    with pytest.raises(FloatingPointError, match="diverged"):
        optim.meta_train(rule, lambda: ([x], lambda: x.log().sum()), 1)
    assert all(weight.isfinite().all() for weight in rule.parameters())
