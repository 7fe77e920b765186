"""Random programs give the same results compiled and eager, over several calls between which state changes."""

import types

import numpy as np
import pytest

import autodiff as ad
import optim
from autodiff.trees import leaves
from nn import functional as F

SIZE = 5


def write_row(a, b, state):
    result = a * 1
    result[1] = b[2]
    result[:, 0] *= 2
    return result


def into_zeros(a, b, state):
    result = ad.zeros(SIZE, SIZE, dtype=a.dtype)
    result[1:] += a[:-1]
    return result + b


def update_average(a, b, state):
    before = state.average * b.detach()
    state.average.mul_(0.9).add_(a.detach(), alpha=0.1)
    return a + before


def accumulate(a, b, state):
    a = a.clone()
    a += b
    return a.tanh_()


OPS = [
    lambda a, b, state: a * b,
    lambda a, b, state: (a - b).tanh(),
    lambda a, b, state: a.sigmoid() * state.scale,
    lambda a, b, state: a + b.T,
    lambda a, b, state: a @ b / SIZE,
    lambda a, b, state: a - b.mean(0),
    lambda a, b, state: a * b.sum(1, keepdim=True).cos(),
    lambda a, b, state: ad.where(a > b, a, b.relu()),
    lambda a, b, state: ad.cat([a[2:], b[:2]]),
    lambda a, b, state: a.T.reshape(-1).view(SIZE, SIZE),
    lambda a, b, state: a[state.order] + b,
    lambda a, b, state: F.dropout(a, 0.5, state.training) + b,
    lambda a, b, state: F.linear(a, state.weight, b[0]),
    lambda a, b, state: a.softmax(-1) if state.training else b,
    write_row,
    into_zeros,
    update_average,
    accumulate,
]


def history(seed, wrap):
    rng = np.random.default_rng(seed)
    ad.manual_seed(seed)
    program = [(OPS[rng.integers(len(OPS))], int(rng.integers(n + 2)), n + 1) for n in range(rng.integers(2, 7))]

    def draw(**options):
        return ad.randn(SIZE, SIZE, dtype=ad.float64, **options)

    state = types.SimpleNamespace(scale=0.5, training=True, order=ad.randperm(SIZE), average=draw())
    state.weight = draw(requires_grad=True)
    optimizer, inside = optim.SGD([state.weight], 0.1, momentum=0.5), bool(seed % 2)

    def learn(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    @wrap
    def function(x):
        values = [x, x + state.weight]
        for op, first, second in program:
            values.append(op(values[second], values[first], state))
        loss = (values[-1] + values[1]).mean()
        if inside:
            learn(loss)
        return loss, values[-2].detach() * 1

    changes = [
        lambda: setattr(state, "order", ad.randperm(SIZE)),
        lambda: optimizer.param_groups[0].update(lr=0.03),
        lambda: vars(state).update(scale=2.0, training=False),
        lambda: state.average.add_(1),
    ]
    found = []
    for change in changes:
        loss, value = function(draw())
        if not inside:
            learn(loss)
        found.append([x.clone() for x in (loss, value, state.weight, state.weight.grad, state.average)])
        change()
    return np.concatenate([x.numpy().ravel() for x in leaves(found)])


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(3, 24))])
def test_compiled_equals_eager(seed):
    got = history(seed, lambda function: ad.compile(function, fullgraph=True))
    np.testing.assert_allclose(got, history(seed, lambda function: function), rtol=1e-9, atol=1e-11)
