"""Threshold units and undirected models, against their formulas and against sums over every state."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logsumexp

import autodiff as ad
import nn
import optim

MODELS = {
    "chain": lambda: nn.MarkovNetwork(4, edges=[(0, 1), (2, 1), (2, 3)]),
    "spins": lambda: nn.MarkovNetwork(4, spins=True),
    "boltzmann": lambda: nn.BoltzmannMachine(3, 2),
    "wide rbm": lambda: nn.RBM(2, 3),
    "narrow rbm": lambda: nn.RBM(3, 2),
    "dbm": lambda: nn.DBM([2, 2, 1, 1]),
}
PATTERNS = np.array([[1.0, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]).repeat(16, 0)


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


def randomised(model, std=0.8):
    for parameter in model.double().parameters():
        nn.init.normal_(parameter, std=std)
    return model


def settings(count, spins=False):
    return np.array(list(itertools.product([-1.0 if spins else 0.0, 1.0], repeat=count)))


def frequencies(states):
    count = states.shape[-1]
    return np.bincount((states.numpy() > 0) @ 2 ** np.arange(count)[::-1], minlength=2**count) / len(states)


def arrays(module):
    return [parameter.numpy() for parameter in module.parameters()]


def energy_by_formula(model, state):
    if isinstance(model, nn.MarkovNetwork):
        w, b = arrays(model)
        pairs = [(i, j) for i, j in itertools.combinations(range(len(b)), 2) if model.linked[i, j]]
        return -b @ state - sum((w[i, j] + w[j, i]) / 2 * state[i] * state[j] for i, j in pairs)
    total = 0
    for w, a, b in map(arrays, model.rbms if isinstance(model, nn.DBM) else [model]):
        v, state = state[: len(a)], state[len(a) :]
        total -= a @ v + b @ state[: len(b)] + v @ w @ state[: len(b)]
    return total


def joint_by_formula(model):
    energies = np.array([energy_by_formula(model, state) for state in settings(model.size, model.spins)])
    return energies, np.exp(-energies - logsumexp(-energies))


def test_mcculloch_pitts_units_compute_logic():
    inputs = settings(2).astype(int)
    assert nn.McCullochPitts([1, 1], 2)(inputs).tolist() == [0, 0, 0, 1]
    xor = nn.Sequential(nn.McCullochPitts([[1, 1], [-1, -1]], [1, -1]), nn.McCullochPitts([1, 1], 2))
    assert xor(inputs).tolist() == [0, 1, 1, 0]


def test_perceptron_follows_its_rule_until_it_separates(rng):
    x = rng.standard_normal((40, 3))
    y = x @ [1, -2, 0.5] > 0.3
    model, w, b = nn.Perceptron(3).double(), np.zeros(3), 0.0
    for sample, target in zip(x, y, strict=True):
        step = 0.5 * (int(target) - int(sample @ w + b >= 0))
        w, b = w + step * sample, b + step
    assert model.learn(x, y, lr=0.5) > 0
    assert_allclose([*model.weight.tolist(), model.bias.item()], [*w, b])
    assert any(model.learn(x, y) == 0 for _ in range(200))
    assert_array_equal(model(x).numpy(), y)


@pytest.mark.parametrize("name", MODELS)
def test_energies_and_probabilities_are_exact(name):
    model = randomised(MODELS[name]())
    energies, joint = joint_by_formula(model)
    visible = settings(model.visible_size, model.spins)
    assert_allclose(model.energy(settings(model.size, model.spins)).numpy(), energies, atol=1e-12)
    assert_allclose(model.log_partition().item(), logsumexp(-energies))
    assert_allclose(model.log_prob(visible).exp().numpy(), joint.reshape(len(visible), -1).sum(1))
    assert model.log_prob(visible[1]).shape == model.contrastive_loss(visible[1]).shape == ()


@pytest.mark.parametrize("name", MODELS)
def test_gibbs_sampling_reaches_the_distribution(name):
    model = randomised(MODELS[name](), 0.5)
    start = ad.ones(20_000, model.size, dtype=ad.float64)
    assert_allclose(frequencies(model.gibbs(start, 20)), joint_by_formula(model)[1], atol=0.012)
    assert start.all()


@pytest.mark.parametrize("name", [name for name in MODELS if name != "dbm"])
def test_the_learning_rule_estimates_the_gradient_of_the_likelihood(name):
    model = randomised(MODELS[name](), 0.5)
    data, parameters = settings(model.visible_size, model.spins)[[1, 2, 3, 3]], list(model.parameters())
    exact = ad.autograd.grad(-model.log_prob(data).mean(), parameters)
    data = data.repeat(5000, 0)
    for options in ({"steps": 20}, {"chains": model.gibbs(ad.ones(20_000, model.size), 20)}):
        for got, want in zip(ad.autograd.grad(model.contrastive_loss(data, **options), parameters), exact, strict=True):
            assert_allclose(got.numpy(), want.numpy(), atol=0.025)


@pytest.mark.parametrize(
    "build", [lambda: nn.RBM(6, 3), lambda: nn.BoltzmannMachine(6, 2, inference_steps=2), lambda: nn.DBM([6, 3, 2], 2)]
)
def test_contrastive_divergence_learns_two_patterns(build):
    model = build()
    optimizer = optim.Adam(model.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        model.contrastive_loss(PATTERNS, steps=3).backward()
        optimizer.step()
    # Independent units give ln 1/64 = -4.2, and the best possible is ln 1/2.
    assert model.log_prob(PATTERNS).mean() > -1.5


def test_an_rbm_with_one_small_layer_has_an_exact_likelihood():
    model = nn.RBM(100, 3).double()
    nn.init.zeros_(model.weight)
    assert_allclose(model.log_prob(np.ones(100)).item(), -100 * np.log(2))


def test_hopfield_recalls_what_it_stores(rng):
    patterns, model = rng.choice([-1, 1], (4, 100)), nn.Hopfield(100)
    model.store(patterns)
    assert_allclose(model.couplings().numpy(), patterns.T @ patterns / 4 - np.eye(100))
    cues = patterns * rng.choice([-1, 0, 1], patterns.shape, p=[0.1, 0.1, 0.8])
    for synchronous in (False, True):
        assert_array_equal(model(cues, synchronous).numpy(), patterns)


def test_hopfield_updates_match_whole_number_arithmetic_from_every_state(rng):
    patterns, model, states = rng.choice([-1, 1], (6, 9)), nn.Hopfield(9), settings(9, spins=True)
    model.store(patterns)
    w = patterns.T @ patterns - 6 * np.eye(9)
    assert (states @ w == 0).any()
    assert_array_equal(model(states, synchronous=True, max_steps=1).numpy(), np.where(states @ w >= 0, 1, -1))
    in_turn = states.copy()
    for unit in range(9):
        in_turn[:, unit] = np.where(in_turn @ w[unit] >= 0, 1, -1)
    assert_array_equal(model(states, max_steps=1).numpy(), in_turn)
    settled = model(states)
    assert ad.equal(model(settled, max_steps=1), settled)
    assert (model.energy(settled) <= model.energy(states) + 1e-5).all()


@pytest.mark.parametrize("sizes", [[3, 2], [3, 2, 2, 2]])
def test_a_dbn_is_an_rbm_above_directed_layers(sizes):
    model = randomised(nn.DBN(sizes))
    *lower, top = model.rbms
    want = joint_by_formula(top)[1].reshape(2**top.visible_size, -1).sum(1)
    for w, a, b in map(arrays, reversed(lower)):
        on = expit(settings(len(b)) @ w.T + a)
        want = np.where(settings(len(a))[:, None], on, 1 - on).prod(-1) @ want
    assert_allclose(model.log_prob(settings(3)).exp().numpy(), want)
    assert_allclose(frequencies(model.sample(20_000, 20)), want, atol=0.012)


def test_mean_field_is_a_stationary_point_of_the_bound_on_the_likelihood():
    model, visible = randomised(nn.DBM([3, 2, 2], inference_steps=40)), ad.tensor(settings(3))
    q = model.infer(visible)[:, 3:].detach().requires_grad_()
    bound = -model.energy(ad.cat([visible, q], -1)) - (q * q.log() + (1 - q) * (1 - q).log()).sum(-1)
    assert (bound <= -model.free_energy(visible)).all()
    assert_allclose(ad.autograd.grad(bound.sum(), q)[0].numpy(), 0, atol=1e-9)
    assert ad.equal(model(visible), q[:, 2:])


@pytest.mark.parametrize("kind", [nn.DBN, nn.DBM])
def test_greedy_pretraining_raises_the_likelihood(kind):
    model = kind([6, 4, 3])
    loader = nn.data.DataLoader(nn.data.TensorDataset(ad.tensor(PATTERNS)), batch_size=32)
    model.pretrain(loader, optim.Adam(model.parameters(), 0.05), epochs=150, steps=3)
    assert model.log_prob(PATTERNS).mean() > -1.5


def test_pretraining_an_upper_layer_leaves_the_lower_alone():
    results = []
    for depth in (1, 2):
        model = nn.DBN([6, 4, 3][: depth + 1])
        nn.init.constant_(model.rbms[0].weight, 0.1)
        ad.manual_seed(1)
        model.pretrain([PATTERNS], optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1), epochs=3)
        results.append(model.rbms[0].weight)
    assert ad.equal(*results)


def test_the_autoencoder_unrolls_a_stack_into_weights_of_its_own(rng):
    dbn, x = randomised(nn.DBN([5, 4, 2])), rng.random((3, 5))
    model = nn.DeepAutoencoder.from_dbn(dbn)
    (w1, a1, b1), (w2, a2, b2) = map(arrays, dbn.rbms)
    code = expit(expit(x @ w1 + b1) @ w2 + b2)
    assert_allclose(model(x).numpy(), expit(expit(code @ w2.T + a2) @ w1.T + a1))
    assert ad.gradcheck(model, [ad.tensor(x, requires_grad=True)])
    for parameter in model.decoder.parameters():
        nn.init.zeros_(parameter)
    assert_allclose(model.encoder(x).numpy(), code)
    assert_allclose(dbn(x).numpy(), code)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.McCullochPitts([1, 1], [1, 2]), "threshold of shape"),
        (lambda: nn.Perceptron(1).learn(np.ones((2, 1)), np.array([1, -1])), "0 or 1"),
        (lambda: nn.Perceptron(1).learn(np.ones((2, 1)), np.ones((2, 1))), r"\(2, 1\)"),
        (lambda: nn.MarkovNetwork(3, edges=[(1, 1)]), r"edge \(1, 1\)"),
        (lambda: nn.MarkovNetwork(40).log_partition(), "40 units"),
        (lambda: nn.Hopfield(2).store(np.array([0, 1])), "only -1 and 1"),
        (lambda: nn.RBM(2, 2)(np.array([0, 255])), "255"),
        (lambda: nn.RBM(2, 2).gibbs(np.ones(2)), "4 units"),
        (lambda: nn.RBM(2, 2).contrastive_loss(np.ones(2), steps=0), "at least 1"),
        (lambda: nn.DBN([4]), "two or more"),
        (lambda: nn.DBN([6, 2]).pretrain(iter([PATTERNS]), None), "no iterator"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
