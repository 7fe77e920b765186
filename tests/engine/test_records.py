"""Call records: a replayed call cannot be told from one that Python makes. The table of ops checks their values."""

import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.conventions import pytorch
from autodiff.core import backward
from autodiff.kernels import tuning
from autodiff.ops.routes import records

pytestmark = pytest.mark.usefixtures("eager_records")


def counted(function):
    """`function` with records, and a list that grows whenever its Python runs."""
    runs = []

    def body(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return records.remembered(body), runs


def test_python_runs_once_for_each_layout_and_option(rng):
    f, runs = counted(lambda x, scale=1: (x.mT * scale).sum(0).tanh())
    for _ in range(3):
        for shape, dtype, scale in [((2, 3), "f", 2), ((3, 2), "f", 2), ((2, 3), "d", 2), ((2, 3), "f", 0.5)]:
            x = rng.standard_normal(shape).astype(dtype)
            y = f(ad.tensor(x), scale=scale)
            assert y.dtype == x.dtype
            np.testing.assert_allclose(y.numpy(), np.tanh((x.T * scale).sum(0)), rtol=1e-5)
    assert len(runs) == 4


def test_a_record_waits_for_its_call_to_come_up_often(monkeypatch):
    monkeypatch.setattr(tuning, "CALLS_BEFORE_RECORD", 5)
    sys.modules["autodiff.ops.routes.lookup"].forget()
    f, runs = counted(ad.exp)
    assert [f(ad.zeros(2)).tolist() for _ in range(9)] == [[1, 1]] * 9
    assert len(runs) == 5


def test_equal_numbers_of_other_types_have_other_records():
    x = ad.tensor([3])
    for _ in range(2):
        assert [(x * number).dtype for number in (1, 1.0, True)] == [ad.int64, ad.float32, ad.int64]
        assert [(1 / (ad.ones(1) * zero)).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
        assert [(x.double() * number).item() for number in (2**70, 2**71)] == [3 * 2.0**70, 3 * 2.0**71]


def test_what_numpy_computes_afresh_for_each_call_shares_a_record():
    f, runs = counted(ad.div)
    assert [f(ad.ones(1), np.sqrt(size)).item() for size in (4, 16, 4, 16, 4)] == [0.5, 0.25, 0.5, 0.25, 0.5]
    assert [f(ad.ones(1), size).item() for size in np.array([2, -4, 2, -4])] == [0.5, -0.25, 0.5, -0.25]
    assert len(runs) == 4


def test_scalars_that_no_later_call_can_share_are_not_kept():
    scale = np.float32(2)
    before = sys.getrefcount(scale)
    assert [ad.clamp(ad.ones(1), min=scale).item() for _ in range(3)] == [2] * 3
    assert sys.getrefcount(scale) == before


def test_a_tensor_that_was_given_twice_is_not_taken_for_two():
    x, y = ad.tensor([2.0]), ad.tensor([5.0])
    assert [(a * b).item() for a, b in [(x, x), (x, y), (y, y), (y, x)]] == [4, 10, 25, 10]


def test_settings_are_part_of_the_key():
    x, counts = ad.ones(2, 2, requires_grad=True), ad.tensor([1, 2])
    for _ in range(2):
        assert (x @ x).requires_grad and (counts / 2).dtype == ad.float32
        with ad.no_grad():
            assert not (x @ x).requires_grad
        with ad.autocast("cpu"):
            assert (x @ x).dtype == ad.bfloat16
        ad.set_default_dtype(ad.float64)
        try:
            assert (counts / 2).dtype == ad.float64
        finally:
            ad.set_default_dtype(ad.float32)


def test_a_switch_of_meaning_drops_the_records(monkeypatch):
    f, _ = counted(lambda x: x * (3 if getattr(pytorch, "triples", False) else 2))
    assert [f(ad.ones(1)).item() for _ in range(2)] == [2, 2]
    monkeypatch.setattr(pytorch, "triples", True, raising=False)
    assert f(ad.ones(1)).item() == 3


def test_a_view_is_not_taken_for_a_whole_storage():
    whole, larger = ad.arange(4.0), ad.arange(10.0, 18.0)
    whole.view(2, 2)
    for _ in range(3):
        assert [x.as_strided((2,), (1,), 1).tolist() for x in (whole, larger[4:])] == [[1, 2], [11, 12]]


def test_a_call_that_returns_nothing_is_made_once():
    f, x = counted(lambda x: x.__setitem__(0, x[0] + 1))[0], ad.zeros(1)
    assert [f(x) for _ in range(3)] == [None] * 3 and x.item() == 3


def test_mixed_floats():
    for number in (1.0, 2.0, 3.0):
        y = ad.full((3,), 257.0) + ad.full((3,), number, dtype=ad.bfloat16)
        assert y.dtype == ad.float32 and y.tolist() == [257 + number] * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * ad.tensor(x.tolist()),
        lambda x: x.sum().detach() * x,
        lambda x: x + ad.rand_like(x),
        lambda x: nn.functional.dropout(x),
        lambda x: x.add_(1) * 2,
    ],
)
def test_a_call_that_does_more_than_run_ops_has_no_record(function):
    f, runs = counted(function)
    for _ in range(3):
        f(ad.ones(4))
    assert len(runs) == 3


def test_shapes_that_depend_on_values():
    f, _ = counted(lambda x: x[x > 0].reshape(1, -1)[:, -1])
    assert [f(ad.tensor(x)).item() for x in ([1, 2, 3], [4, 5, 6], [7, 0, 0], [0, 8, 9])] == [3, 6, 7, 9]


def test_errors_are_those_of_python():
    x = ad.arange(3.0)
    assert [x[ad.tensor([i])].item() for i in range(3)] == [0, 1, 2]
    with pytest.raises(IndexError, match="3"):
        x[ad.tensor([3])]
    assert x[ad.tensor([1])].item() == 1


def test_replayed_views_follow_writes():
    for _ in range(3):
        w = ad.arange(6.0, requires_grad=True)
        x = w * 1
        row = x.view(2, 3)[1]
        x.mul_(2)
        row[0] = 0
        (row * row).sum().backward()
        assert x.tolist() == [0, 2, 4, 0, 8, 10] and w.grad.tolist() == [0, 0, 0, 0, 32, 40]
        with pytest.raises(RuntimeError, match="read-only"):
            ad.ones(1).expand(3).add_(1)


def test_a_replayed_node_notices_a_write():
    for _ in range(3):
        x, w = ad.ones(3), ad.ones(3, requires_grad=True)
        y = x * w
        x[0] = 2
        with pytest.raises(RuntimeError, match="overwritten"):
            y.sum().backward()


def test_a_subclass_keeps_its_overrides():
    class Doubling(ad.Tensor):
        def exp(self):
            seen.append(self)
            return super().exp()

    seen, (f, _) = [], counted(lambda x: x.exp())
    for _ in range(3):
        f(Doubling([0.0]))
    assert len(seen) == 3


def test_nothing_outlives_its_call():
    w, references = ad.ones(4, requires_grad=True), []
    before = sys.getrefcount(w._array), sys.getrefcount(w._node)
    for _ in range(3):
        x = ad.ones(2, 4)
        y = nn.functional.layer_norm(ad.cat([x, x])[1:] * w, (4,)).sum()
        references += map(weakref.ref, (x, x._array, y))
    del x, y
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert (sys.getrefcount(w._array), sys.getrefcount(w._node)) == before


def test_records_are_limited(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_RECORDS", 8)
    x = ad.arange(50)
    for _ in range(4):
        assert [x[i].item() for i in range(50)] == list(range(50))
    assert len(sys.modules["autodiff.ops.routes.lookup"]._records) <= 8


def test_long_arguments_and_many_axes():
    for _ in range(2):
        assert ad.stack([ad.tensor(i) for i in range(100)]).tolist() == list(range(100))
        assert ad.cat([ad.ones([1] * 30) for _ in range(20)]).sum().item() == 20
        assert [y.item() for y in ad.arange(60).unbind()] == list(range(60))


def test_threads_share_records_but_not_modes():
    w, found = ad.ones(3, requires_grad=True), {}

    def work(wanted):
        with ad.set_grad_enabled(wanted):
            found[wanted] = {(w[1:] * 2).sum().requires_grad for _ in range(2000)}

    threads = [threading.Thread(target=work, args=(wanted,)) for wanted in (False, True)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert found == {False: {False}, True: {True}}


def trained_weights():
    ad.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = optim.Adam(model.parameters())
    for step in range(12):
        x = ad.randn(2, 3 + step % 2, 8)
        with ad.autocast("cpu", enabled=step % 3 == 0):
            loss = (model.train()(x)[:, 1:] - x[:, :-1]).square().mean()
        with ad.inference_mode():
            score = model.eval()(x).amax().item()
        optimizer.zero_grad()
        (loss * score).backward()
        optimizer.step()
    return [weight.tolist() for weight in model.parameters()]


def test_training_is_the_same_if_records_start_half_way(monkeypatch):
    monkeypatch.setattr(records, "replay", None)
    monkeypatch.setattr(backward, "native_visit", None)
    without_records = trained_weights()
    monkeypatch.setattr(tuning, "CALLS_BEFORE_RECORDS", 300)
    records._begin_counting()
    assert trained_weights() == without_records
    assert backward.native_visit and any(sys.modules["autodiff.ops.routes.lookup"]._records.values())


def test_records_never_load_llvm_by_themselves():
    code = "import sys, autodiff as ad; x = ad.tensor(1.0); [x * x for _ in range(30_000)]"
    code += "; assert 'llvmlite' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
