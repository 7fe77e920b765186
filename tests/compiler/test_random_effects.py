"""Random programs with side effects, reads of values and changing shapes agree with eager after every call."""

import linecache
import textwrap

import numpy as np
import pytest

import autodiff as ad
from autodiff.compiler import compiled as compiler
from tests.compiler.statements import READS, STORES, WORLD, plain

ARITHMETIC = [
    "y = (x * 2 + y).sin() - x.cos()",
    "x = (x + plain.last).tanh() * 2 + y",
    "x, y = y.cos() + 1, (x - y).sin()",
    "z = x * y + 1\nx = z.sin() * z.cos()",
    "x = ad.checkpoint(lambda v: v.sin().exp(), x)",
    "y = y + ad.rand(len(x), dtype=x.dtype)",
]
IN_PYTHON = ["y = y + x.sum().item()", "log.append(round(float(y[0]), 3))", "y = y + y[y > 0].sum()"]
HEADS = ["if x.sum() > 0:", "if plain.n % 2:", "if len(x) > 2:", "for _ in range(2):", "with ad.no_grad():"]
LEARNER = """
weight = ad.tensor(0.5, dtype=ad.float64, requires_grad=True)
optimizer = ad.optim.SGD([weight], 0.01, momentum=0.5)
"""
ENDINGS = [
    "loss.backward()",
    "loss.backward()\nlog.append(loss.detach())",
    "log.append(round(loss.item(), 3))\nloss.backward()",
    "loss.backward()\nlog.append(round(loss.item(), 3))",
    "if loss > 0:\n    loss.backward()",
    "loss.backward(retain_graph=True)\nfloat(loss.detach())\nh.sum().backward()",
    "h.register_hook(lambda g: g * 2)\nfloat(y[0])\nloss.backward()",
    "h.retain_grad()\nloss.backward()\nlog.append(h.grad)",
]
# What the caller does between calls.
MEDDLING = [
    *["pass"] * 6,
    "plain.n = 1",
    "layer.n += 5; space.n = -3",
    "total = 7; table['n'] = 2",
    "plain.log = []; table['log'] = log",
    "log.clear(); window.clear()",
    "log = []",
    "alias = plain.log",
    "plain.last = ad.ones(())",
    "layer.mean.add_(1)",
    "space = types.SimpleNamespace(n=4, last=None)",
    "objects[0] = plain",
    "plain = Plain()",
]


def random_block(rng, statements, depth=0):
    lines = []
    for _ in range(rng.integers(1, 3) if depth else rng.integers(3, 7)):
        if depth < 2 and rng.random() < 0.2:
            lines += [rng.choice(HEADS), textwrap.indent(random_block(rng, statements, depth + 1), "    ")]
        else:
            lines.append(rng.choice(statements[rng.integers(len(statements))]))
    return "\n".join(lines)


def history(seed, wrap, monkeypatch):
    rng = np.random.default_rng(seed)
    statements = [ARITHMETIC, STORES, STORES, *[[READS], [ARITHMETIC, IN_PYTHON], []][seed % 3]]
    lines = ["global total, latest", "y = x + 1", random_block(rng, statements), "return x, y"]
    if seed % 2:
        lines[2:2] = ["optimizer.zero_grad()", "h = (y * weight).sin() * weight + 1"]
        lines[-1:] = ["loss = (h * x.tanh()).cos().sum()", rng.choice(ENDINGS), "optimizer.step()", "return loss, y"]
    body = "\n".join(lines)
    source, file = f"{WORLD}{LEARNER}def function(x):\n{textwrap.indent(body, '    ')}\n", f"program_{seed}.py"
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    exec(compile(source, file, "exec"), world := {"__name__": "world"})
    function, found = wrap(world["function"]), []
    ad.manual_seed(seed)
    for _ in range(16):
        x = ad.tensor(rng.standard_normal(rng.choice([2, 2, 2, 3, 3, 4, 5])))
        found.append(plain([function(x), world["state"](), world["weight"], world["weight"].grad]))
        exec(rng.choice(MEDDLING), world)
    return found, body


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(6, 100))])
def test_compiled_equals_eager(seed, monkeypatch):
    monkeypatch.setattr(compiler, "CALLS_TO_EARN_A_RECORDING", 2)
    monkeypatch.setattr(compiler, "_LEAST_OPS", 0)
    want, body = history(seed, lambda function: function, monkeypatch)
    for call, got in enumerate(history(seed, ad.compile, monkeypatch)[0]):
        assert got == want[call], f"call {call} of:\n{body}"
