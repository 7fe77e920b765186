"""In-place writes, and what the tape guarantees about values that it saved and gradients that it hands out."""

import copy
import gc
import itertools
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff.core.handlers import Handler
from autodiff.core.tape import nodes_behind
from autodiff.kernels import tuning


def leaf(*values):
    return ad.tensor(values, dtype=ad.float64, requires_grad=True)


def gradient(function, *values):
    x = leaf(*values)
    function(x).sum().backward()
    return x.grad.tolist()


def zeroed(y, mask):
    y[mask] = 0
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ad.where(x > 0, x.sqrt(), 0),
        lambda x: x.sqrt().masked_fill(x < 0, 0),
        lambda x: (-(1 - x.sqrt() * 2) / 2).masked_fill(x < 0, 0),
        lambda x: ad.where(x > -5, x.sqrt(), 0).masked_fill(x < 0, 0),
        lambda x: x.sqrt().masked_fill(x > 99, 0).masked_fill(x > 99, 0).masked_fill(x < 0, 0),
        lambda x: sum([x.sqrt(), *range(9)]).masked_fill(x < 0, 0),
        lambda x: x.sqrt()[x > 0],
        lambda x: x.sqrt().masked_select(x > 0),
        lambda x: zeroed(x.sqrt(), x < 0),
        lambda x: x.sqrt().expand(1, 2).triu(1),
    ],
)
def test_positions_that_a_mask_leaves_out_bring_no_nan(function):
    assert gradient(function, -2, 9) == pytest.approx([0, 1 / 6])


@pytest.mark.parametrize("scaled", [lambda x: x * np.inf, lambda x: x / 0, lambda x: x * np.nan, lambda x: 1 / x])
def test_a_mask_hides_a_factor_that_is_not_finite(scaled):
    assert gradient(lambda x: ad.where(x > 5, scaled(x), x), 0, 1) == [1, 1]


def test_each_branch_of_where_has_its_own_gradient():
    assert gradient(lambda x: ad.where(x > 0, x.sqrt(), 3 * x), -2, 9) == pytest.approx([3, 1 / 6])
    assert gradient(lambda p: ad.where(p > 0, p * p.log(), 0), 0, 1) == [0, 1]


@pytest.mark.parametrize(
    "repeat", [lambda y: y.repeat(2), lambda y: y.repeat_interleave(2), lambda y: ad.einsum("i,j->ji", y, ad.ones(2))]
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_mask_passes_back_through_repeats(repeat, create_graph):
    x = ad.tensor([0.0, 1.0], requires_grad=True)
    y = repeat(x.log())
    (gradient,) = ad.autograd.grad(ad.where(y.isfinite(), y, 0).sum(), x, create_graph=create_graph)
    assert gradient.tolist() == [0, 2]


def test_an_undefined_slope_is_not_hidden_without_a_mask():
    assert np.isnan(gradient(lambda x: (x.sqrt() ** 2)[0], 0, 1)[0])


def test_repeated_indices_add_up_and_the_last_write_holds():
    index = ad.tensor([2, 0, 2, 2])
    for read in (lambda x: x[[2, 0, 2, -1]], lambda x: x.gather(0, index), lambda x: x.index_select(0, index)):
        assert gradient(read, 1, 1, 1) == [1, 0, 3]
    twice = ad.tensor([1, 1])
    for write in (ad.Tensor.__setitem__, lambda y, i, v: y.scatter_(0, i, v), lambda y, i, v: y.index_copy_(0, i, v)):
        y, v = ad.zeros(3, dtype=ad.float64), leaf(3, 8)
        write(y, twice, v)
        y.sum().backward()
        assert y.tolist() == [0, 8, 0] and v.grad.tolist() == [0, 1]


CHANGES = {
    "in place": lambda x, source: x.add_(1),
    "item": lambda x, source: x.__setitem__(0, 1),
    "mask": lambda x, source: x.__setitem__(x >= 0, 1),
    "list": lambda x, source: x.__setitem__([0], 1),
    "view": lambda x, source: x.view(1, 2).T.fill_(1),
    "window": lambda x, source: x.unfold(0, 1, 1)[0].fill_(1),
    "diagonal": lambda x, source: x.view(1, 2).diagonal().fill_(1),
    "data": lambda x, source: x.data.copy_(1),
    "new data": lambda x, source: setattr(x, "data", ad.ones_like(x)),
    "detach": lambda x, source: x.detach().fill_(1),
    "out": lambda x, source: ad.add(x, 1, out=x),
    "source array": lambda x, source: source.fill(1),
}


def old_gradient_or_error(y, x, expected, op):
    try:
        y.sum().backward()
    except RuntimeError as error:
        assert op in str(error) and "overwritten" in str(error) and x.grad is None
    else:
        assert x.grad.tolist() == expected


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("make", [ad.tensor, ad.from_numpy, lambda a: ad.tensor(a)[:]])
def test_a_changed_input_never_changes_the_gradient(change, make):
    source = np.array([2.0, 3.0])
    x = make(source).requires_grad_()
    y = x * x
    with ad.no_grad():
        CHANGES[change](x, source)
    old_gradient_or_error(y, x, [4, 6], "mul")


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("make", [ad.tensor, ad.from_numpy])
@pytest.mark.parametrize("use", ["read", "gather", "write"])
def test_a_changed_index_never_changes_the_gradient(change, make, use):
    source, x = np.array([0, 0]), leaf(2, 3)
    index, y = make(source), x * 2
    if use == "write":
        y[index] = 0
    else:
        y = x[index] if use == "read" else x.gather(0, index)
    CHANGES[change](index, source)
    old_gradient_or_error(y, x, [0, 2] if use == "write" else [2, 0], "gather")


def test_raw_arrays_and_masks_may_change_after_use():
    x, factor, index, mask = leaf(2, 3), np.array([5.0, 7.0]), np.array([0]), np.array([False, True])
    y = (x * factor).sum() + x[index].sum() + x[mask].sum() + zeroed(x * 1, mask).sum()
    factor[:], index[:], mask[:] = 0, 1, [True, False]
    y.backward()
    assert x.grad.tolist() == [7, 8]


def test_a_saved_window_sees_writes_to_its_source():
    x = leaf(1, 2, 3)
    y = x.unfold(0, 2, 1)[1:] ** 2
    x.data[2] = 0
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def test_a_long_chain_runs_and_is_freed():
    x = y = ad.tensor(1.0, requires_grad=True)
    for _ in range(200_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_arrays_are_freed_without_the_collector():
    gc.disable()
    try:
        x = leaf(1, 2)
        y = x.exp()
        y.retain_grad()
        y[:1].unsqueeze_(0)[0] = x[0]
        array = weakref.ref(y._array)
        del y
        assert array() is None
        hidden = x.exp()
        loss, array = hidden.sum(), weakref.ref(hidden._array)
        del hidden
        assert array() is not None
        loss.backward()
        assert array() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize("key", [lambda t: t, lambda t: [t], lambda t: (t, slice(4)), lambda t: ad.tensor(t)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(4096, 64).T, lambda x: x[None][0]])
def test_each_step_of_a_loop_touches_only_its_own_rows(key, view, monkeypatch):
    """Counted in the bytes that backward allocates between steps, since tests take no times."""
    monkeypatch.setattr(tuning, "POOLED_BYTES", 2**21)  # reused blocks would not be counted
    x = ad.ones(64, 4096, requires_grad=True)
    y, peaks = view(ad.zeros(64, 4096)), []

    def note_peak(_):
        now, peak = tracemalloc.get_traced_memory()
        peaks.append(peak - now)
        tracemalloc.reset_peak()

    for t in range(1, len(x)):
        row = y[key(t - 1)] + view(x)[key(t)]
        row.register_hook(note_peak)
        y[key(t)] = row
    tracemalloc.start()
    try:
        y.sum().backward()
    finally:
        tracemalloc.stop()
    assert view(x.grad)[1:, 0].tolist() == list(range(63, 0, -1))
    assert np.median(peaks) < x.numel()


def test_gradients_never_share_memory():
    for shape, create_graph in itertools.product([(), (3,), (5000,)], [False, True]):
        a, b, c = (ad.ones(shape, requires_grad=True) for _ in range(3))
        middle, seed = a + b.view(shape), ad.ones(shape)
        middle.retain_grad()
        total = middle + c.clone()
        total.retain_grad()
        total.backward(seed, retain_graph=True, create_graph=create_graph)
        everything = [seed, *(x.grad for x in (a, b, c, middle, total)), *ad.autograd.grad(total, [a, b], seed)]
        for first, second in itertools.combinations(everything, 2):
            assert not np.shares_memory(first.numpy(), second.numpy())


def test_backward_through_writes_leaves_the_seed_alone():
    x, seed = leaf(1, 2), ad.ones(2, dtype=ad.float64)
    y = x * 2
    y[0] = x[1]
    for _ in range(2):
        y.backward(seed, retain_graph=True)
    assert seed.tolist() == [1, 1] and x.grad.tolist() == [0, 6]


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), lambda y: y[:].mul_(2), lambda y: y.mul_(2).unsqueeze_(0)])
def test_retain_grad_follows_a_write_and_hooks_do_not(change):
    y, seen = leaf(1, 2) * 1, []
    y.retain_grad()
    y.register_hook(lambda g: seen.append(g.tolist()))
    change(y)
    (y * 3).sum().backward()
    assert y.grad.shape == y.shape and y.grad.flatten().tolist() == [3, 3] and seen == [[6, 6]]


def test_hooks_run_in_order_and_can_be_removed():
    x = leaf(1, 2)
    y = x * 1
    y.retain_grad()
    y.register_hook(lambda g: g + 1)
    y.register_hook(lambda g: g * 10).remove()
    y.register_hook(lambda g: g.mul_(2))
    (y + x).sum().backward()
    assert y.grad.tolist() == [4, 4] and x.grad.tolist() == [5, 5]


def test_data_and_grad_can_be_assigned():
    x, values = leaf(1, 2), ad.tensor([3.0, 4.0, 5.0])
    x.data = values
    x.grad = ad.ones(3)
    (x * x).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [7, 9, 11]
    x.data -= x.grad
    x.grad.data.zero_()
    assert values.tolist() == x.tolist() == [-4, -5, -6] and x.grad.tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match=r"\(3,\).*\(2,\)"):
        x.grad = ad.ones(2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    x = ad.arange(6.0).view(2, 3).T.requires_grad_()
    x.sum().backward()
    first, second = duplicate([x, x])
    assert first is second and first.requires_grad and first.tolist() == x.tolist()
    first.data.view(-1)[1] = 9
    first.sum().backward()
    assert (first[0, 1], x[0, 1], first.grad.sum(), x.grad.sum()) == (9, 3, 12, 6)
    with pytest.raises(RuntimeError, match="history"):
        duplicate(x * 2)


@pytest.mark.parametrize("change", ["in place", "item", "mask", "list", "view"])
@pytest.mark.parametrize("make", [lambda: ad.zeros(2), lambda: ad.zeros(1, 2).view(2)])
def test_a_leaf_refuses_recorded_writes(change, make):
    x = make().requires_grad_()
    with pytest.raises(RuntimeError, match=r"leaf.*no_grad"):
        CHANGES[change](x, None)
    assert x.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("write", "error", "words"),
    [
        (lambda x: x.__setitem__([0, 5], 1), IndexError, "5 is out of range"),
        (lambda x: x.__setitem__(0, ad.ones(2)), ValueError, r"\(3,\) and \(2,\)"),
        (lambda x: x.__setitem__(ad.ones(3).bool(), 1), IndexError, r"mask of shape \(3,\)"),
        (lambda x: x.__setitem__(x == 0, 1j), TypeError, "complex"),
        (lambda x: x.__setitem__(ad.ones(1), 1), IndexError, "float32"),
        (lambda x: x.expand(2, 2, 3).add_(1), RuntimeError, "add_.*expanded"),
        (lambda x: x.unfold(1, 2, 1).fill_(1), RuntimeError, "fill_.*read-only"),
        (lambda x: x.add_(ad.ones(4, 2, 3)), ValueError, r"add_.*\(4, 2, 3\)"),
        (lambda x: x.scatter_(1, ad.tensor([[0, -1]]), 1), IndexError, "scatter: -1"),
        (lambda x: x.index_add_(0, ad.tensor([0]), ad.ones(2, 3)), ValueError, r"index_add.*\(2, 3\)"),
        (lambda x: x.masked_scatter_(x == 0, ad.ones(5)), ValueError, "6 places"),
    ],
)
def test_a_bad_write_says_why_and_changes_nothing(write, error, words):
    x = ad.zeros(2, 3)
    with pytest.raises(error, match=words):
        write(x)
    assert not x.numpy().any()


ROWS, COLUMNS, WHOLE = [2, 0, 2, -1], [1, 1, 1, 0], slice(None)


@pytest.mark.parametrize(
    "key",
    [
        (1,),
        (WHOLE, slice(1, 3)),
        (ROWS,),
        (WHOLE, WHOLE, ROWS),
        (ROWS, WHOLE, COLUMNS),
        (1, WHOLE, ROWS),
        (..., COLUMNS, 2),
        (None, ROWS, COLUMNS),
    ],
    ids=str,
)
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("spread", [False, True])
def test_the_short_route_of_a_write_matches_the_general_one(key, tracked, spread):
    key = tuple(ad.tensor(item) if isinstance(item, list) else item for item in key)

    def run():
        ad.manual_seed(0)
        x = ad.randn(2, 3, 5, 4, requires_grad=tracked)
        y = x.clone()
        value = ad.randn(y[1][key].shape[-1 if spread else 0 :], requires_grad=tracked)
        y[1][key] = value
        y[0][key] = 7
        return [y, *(ad.autograd.grad(y, [x, value], ad.randn_like(y)) if tracked else ())]

    with Handler():
        general = run()
    assert [x.tolist() for x in run()] == [x.tolist() for x in general]


def test_an_indexed_write_reads_its_own_memory_first():
    x, order = ad.arange(4.0), ad.tensor([1, 2, 3, 0])
    x[order] = x
    order[order] = ad.arange(4)
    assert x.tolist() == [3, 0, 1, 2] == order.tolist()


@pytest.mark.parametrize(("key", "size"), [(ad.tensor([0, 2]), 2), (ad.tensor([0, 1]), 3), (slice(2), 3)])
def test_a_refused_write_leaves_saved_values_fresh(key, size):
    w, x = leaf(1, 1), ad.tensor([2, 3], dtype=ad.float64)
    y = (w * x).sum()
    with pytest.raises((IndexError, ValueError)):
        x[key] = x.new_zeros(size)
    y.backward()
    assert w.grad.tolist() == [2, 3]


@pytest.mark.parametrize("transposed", [False, True])
def test_large_lookups_add_their_gradients_as_numpy_does(rng, transposed):
    """Each waits to be added where it lies, here to a sum that another op has laid out."""
    x = ad.tensor(rng.standard_normal((8, 40, 30)), requires_grad=True)
    rows, mask = rng.integers(40, size=9), rng.random((8, 40)) < 0.2
    keys, want = [(slice(None), rows), mask, (slice(None), mask[0]), (slice(None), rows[::-1].copy())], np.ones(x.shape)
    total = (x.mT * 1).contiguous().sum() if transposed else x.sum()
    for key in keys:
        total = total + (x[key] * ad.tensor(gains := rng.standard_normal(want[key].shape))).sum()
        np.add.at(want, key, gains)
    total.backward()
    np.testing.assert_allclose(x.grad.numpy(), want)


def test_a_large_selection_brings_no_nan():
    x = ad.linspace(-9, 1, 5000, dtype=ad.float64, requires_grad=True)
    (x.sqrt() * 2)[x > 0].sum().backward()
    assert x.grad.isfinite().all()


def test_adding_to_a_slice_is_one_write():
    x, y = leaf(1, 2), ad.zeros(3, dtype=ad.float64)
    y[1:] += x
    y[:2] *= x
    assert [node.name() for node in nodes_behind([y.grad_fn])].count("write") == 2
    y.sum().backward()
    assert y.tolist() == [0, 2, 2] and x.grad.tolist() == [2, 2]


def test_writes_inside_vmap():
    x = ad.tensor([[1.0, -2.0], [-3.0, 4.0]])
    assert ad.vmap(lambda row: zeroed(row * 2, row < 0))(x).tolist() == [[2, 0], [0, 8]]
    assert ad.vmap(lambda row: zeroed(ad.ones(2), row < 0))(x).tolist() == [[1, 0], [0, 1]]
    assert ad.vmap(lambda row: zeroed(row[:1] * 2, 0))(x).tolist() == [[0], [0]]


def test_a_parameter_changes_shape_in_place_under_no_grad():
    x = leaf(1, 2)
    with ad.no_grad():
        x.unsqueeze_(1)
    (x * x).sum().backward()
    assert x.is_leaf and x.grad.tolist() == [[2], [4]]


@pytest.mark.parametrize(
    "update",
    [
        lambda x, w, suffix: getattr(x, f"cumprod{suffix}")(0),
        lambda x, w, suffix: getattr(x, f"scatter_reduce{suffix}")(1, ad.tensor([[0, 0], [1, 0]]), w, "prod"),
        lambda x, w, suffix: getattr(x, f"mul{suffix}")(w.double()),
    ],
    ids=["a view as the result", "a view inside the op", "a wider result"],
)
def test_an_op_in_place_keeps_the_input_that_its_gradient_needs(update):
    leaves = [ad.tensor([[1.0, 2], [3, 4]], requires_grad=True), ad.tensor([[5.0, 6], [7, 8]], requires_grad=True)]
    x = leaves[0] * 1
    assert update(x, leaves[1], "_") is x and x.dtype == ad.float32
    results = [
        (y.tolist(), [g.tolist() for g in ad.autograd.grad(y.sum() + leaves[1].sum(), leaves)])
        for y in (x, update(*leaves, ""))
    ]
    assert results[0] == results[1]
