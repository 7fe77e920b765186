"""Where Python must read a value, the stretches and the modules around that line are replayed."""

import copy
import gc
import importlib.util
import weakref

import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler import compiled as compiler
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import assert_close
from tests.compiler.statements import plain

pytestmark = pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
CALLS = 0


def work(x):
    return (x * 2 + 1).tanh() * x - 1


def replayed_parts(compiled):
    return compiled.explain().count("\nreplayed")


def branches(x):
    y = work(x)
    if y.sum() > -2:
        y = work(y + 1)
        z = y * 3
    else:
        z = work(-y)
    return work(y) + z


def loops(x):
    found = []
    for n in range(4):
        y = work(x)
        if y.sum() > 0:
            break
        x = work(y) + 2
        if n == 1:
            continue
        found.append(x.sum().item() > 0)
        y = work(x)
    else:
        y = work(y)
    return y, x, found


def waits(x):
    steps = 0
    while x.abs().max() < 30:
        x = work(x).abs() * 2 + 1
        steps += 1
    return x, steps


def sometimes_unbound(x):
    if x.sum() > 0:
        y = work(x)
    x = work(x)
    if x.sum().item() > 1e9:
        return y
    return work(x)


def returns_early(x, scale=2, *rest, shift=1, **options):
    y = work(x) * scale
    if len(x) > 5:
        return y
    positive = y[y > -2]
    return work(y) + positive.sum() + shift


def uses_the_number(x):
    y = work(x)
    size = y.abs().max().item()
    z = work(y) + 1
    z = z / size
    return work(z)


def counts(x):
    global CALLS
    CALLS += 1
    y = work(x)
    float(y.sum())
    CALLS -= 1
    return work(y) + CALLS


def closes_over(x):
    scaled = lambda: x * 2  # noqa: E731
    x = work(x)
    float(x.sum())
    x = work(x)
    return scaled()


def handles(x):
    try:
        y = work(x)
        y = work(y)[(x.abs() * 2).long()]
    except IndexError:
        y = -y
    return work(y)


@ad.no_grad()
def decorated(x):
    with ad.enable_grad():
        y = work(x)
        top = int(y.argmax())
    return [work(y)[top] for y in (y, x)], y


def nested(x):
    return work(branches(work(x)))


# With the fewest parts of each that are replayed in the end.
FUNCTIONS = {branches: 3, loops: 2, waits: 1, sometimes_unbound: 1, returns_early: 1, uses_the_number: 3, counts: 2}
FUNCTIONS |= {closes_over: 1, handles: 1, decorated: 1, nested: 3, (lambda x: work(x) * float(x[0])): 1}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_the_parts_give_what_the_function_gives(function):
    ad.manual_seed(0)
    compiled = ad.compile(function)
    for x in ad.randn(14, 3, dtype=ad.float64):
        assert plain(compiled(x)) == plain(function(x))
    assert replayed_parts(compiled) >= FUNCTIONS[function]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return work(self.layer(x))


class Gate(Block):
    def forward(self, x):
        x = super().forward(x)
        if x.mean() > -0.8:
            x = -x
        return super().forward(x)


def trained(wrap, penalty=False):
    ad.manual_seed(0)
    model = nn.Sequential(Block(), nn.Dropout(0.2), Gate(), Block()).double()
    optimizer, losses = optim.SGD(model.parameters(), 0.05, momentum=0.5), []

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if penalty:
            loss = loss + ad.autograd.grad(loss, model[0].layer.bias, create_graph=True)[0].square().sum()
        losses.append(loss.item())
        loss.backward()
        optimizer.step()

    for _ in range(7):
        step(ad.randn(4, 3, dtype=ad.float64))
    return step, [ad.tensor(losses, dtype=ad.float64), *model.parameters()]


def test_the_modules_around_a_read_are_replayed_and_train():
    with pytest.warns(EagerWarning, match=r"in parts.*test_parts.py:\d+: a truth test") as caught:
        step, got = trained(ad.compile)
    assert_close(got, trained(lambda f: f)[1])
    assert len(caught) == 1 and step.explain().count("Gate.forward") == 2 and replayed_parts(step) >= 4


@pytest.mark.parametrize(
    ("rows", "repeats", "is_late", "is_cut"),
    [(4, 1, False, False), (4, 6, False, True), (16384, 1, False, True), (4, 1, True, True)],
    ids=["small", "many ops", "many elements", "read after backward"],
)
def test_a_small_step_is_not_cut_before_its_backward(rows, repeats, is_late, is_cut):
    def step(w):
        y = w
        for _ in range(repeats):
            y = work(y)
        loss = y.mean()
        is_late or loss.item()
        loss.backward()
        return loss.item()

    compiled, (ours, theirs) = ad.compile(step), (ad.ones(rows, 3).double().requires_grad_() for _ in range(2))
    for _ in range(3):
        assert compiled(ours) == pytest.approx(step(theirs))
    assert_close(ours.grad, theirs.grad)
    assert compiled.explain().startswith("runs in parts" if is_cut else "runs uncompiled")


def test_a_function_that_needs_second_derivatives_keeps_its_graph():
    assert_close(trained(ad.compile, penalty=True)[1], trained(lambda f: f, penalty=True)[1])


def test_parts_follow_changes_and_keep_no_model_alive():
    compiled, x = ad.compile(lambda model, x: model(x)), ad.ones(3)
    model = nn.Sequential(Block(), Gate())
    for change in [*[lambda: None] * 4, lambda: model.insert(0, copy.deepcopy(model[1])), lambda: model.pop(1)]:
        change()
        assert_close(compiled(model, x), model(x), 1e-6)
    reference = weakref.ref(model[1].layer.weight)
    model = None
    gc.collect()
    assert reference() is None


def test_a_file_that_has_been_edited_is_not_cut(tmp_path):
    source = "def f(x):\n    y = (x * 2 + 1).sin().cos()\n    return y * float(y)\n"
    (file := tmp_path / "edited_since.py").write_text(source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(source.replace("2", "3"))
    compiled, x = ad.compile(module.f), ad.ones(())
    assert [compiled(x).item() for _ in range(3)] == [module.f(x).item()] * 3 and not replayed_parts(compiled)


@pytest.mark.filterwarnings("error")
def test_changing_lengths_leave_room_for_the_common_ones(monkeypatch):
    monkeypatch.setattr(compiler, "MOST_RECORDINGS", 3)
    compiled = ad.compile(lambda x: x.sum() * len(x))
    common = [40, 41, 42, 43] * compiler.CALLS_TO_EARN_A_RECORDING
    for n in [*range(1, 30), *common, 2]:
        assert compiled(ad.ones(n)).item() == n * n
    assert sorted(entry.shapes[0][0] for entry in compiled._entries) == [1, 2, 3, 40, 41, 42, 43]
