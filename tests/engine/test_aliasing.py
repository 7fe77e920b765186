"""Random programs of views and writes, and random index keys, against NumPy's values and PyTorch's gradients."""

import contextlib
import random

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels import tuning


def random_slice(draw, length):
    start = draw.randrange(length)
    return slice(draw.choice([start, start - length]), draw.choice([None, start + 1, length]), draw.choice([1, 1, 2]))


def basic_key(draw, shape):
    key = [draw.randrange(-n, n) if draw.random() < 0.25 else random_slice(draw, n) for n in shape]
    key = key[: draw.randint(0, len(key))]
    if len(shape) < 4 and draw.random() < 0.2:
        key.insert(draw.randint(0, len(key)), None)
    return (*key, ...)


def factors(draw, size):
    first = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    return draw.choice([(size,), (first, size // first)])


class Machine:
    """Takes each step on three aliases at once: ours, PyTorch's and NumPy's."""

    def __init__(self, torch, seed):
        self.torch, self.draw, self.rng = torch, random.Random(seed), np.random.default_rng(seed)
        self.leaves, self.pool = [], []
        for _ in range(2):
            self.add(*(x * 1 for x in self.fresh((2, 3, 4), tracked=self.draw.random() < 0.8)))

    def fresh(self, shape, tracked=True):
        values = np.asarray(self.rng.uniform(0.5, 1.5, shape))
        self.leaves.append([lib.tensor(values, requires_grad=tracked) for lib in (ad, self.torch)])
        return *self.leaves[-1], values

    def add(self, ours, theirs, array):
        self.pool.append((ours, theirs, np.asarray(array)))

    def index(self, *three):
        key = basic_key(self.draw, three[0].shape)
        self.add(*(x[key] for x in three))

    def permute(self, ours, theirs, array):
        order = self.draw.sample(range(array.ndim), array.ndim)
        self.add(ours.permute(order), theirs.permute(order), array.transpose(order))

    def reshape(self, ours, theirs, array):
        assert ours.is_contiguous() == theirs.is_contiguous()
        shape = factors(self.draw, array.size)
        self.add(ours.reshape(shape), theirs.reshape(shape), array.reshape(shape))

    def diagonal(self, ours, theirs, array):
        if array.ndim > 1:
            self.add(ours.diagonal(), theirs.diagonal(), np.einsum("ii...->...i", array[: len(array[0]), : len(array)]))

    def windows(self, ours, theirs, array):
        if array.ndim in (1, 2) and array.shape[-1] > 1:
            windows = np.lib.stride_tricks.sliding_window_view(array, 2, -1, writeable=True)
            self.add(ours.unfold(-1, 2, 2), theirs.unfold(-1, 2, 2), windows[..., ::2, :])

    def clone(self, ours, theirs, array):
        # Ours keeps the physical order of its source, yet counts as contiguous.
        self.add(ours.clone(), theirs.clone(memory_format=self.torch.contiguous_format), array.copy())

    def detach(self, ours, theirs, array):
        self.add(*(x.detach() for x in (ours, theirs)), array)

    def read(self, ours, theirs, array):
        np.testing.assert_allclose(ours.numpy(), array)

    def write_slice(self, *three):
        key = basic_key(self.draw, three[0].shape)
        shape = three[2][key].shape
        for x, value in zip(three, self.fresh(shape[self.draw.randint(0, len(shape)) :]), strict=True):
            x[key] = value

    def write_rows(self, *three):
        if shape := three[0].shape:
            rows = self.draw.sample(range(shape[-1]), self.draw.randint(1, shape[-1]))
            for x, value in zip(three, self.fresh((len(rows),)), strict=True):
                x[..., rows] = value

    def write_mask(self, ours, theirs, array):
        mask = np.asarray(self.rng.random(array.shape) < 0.5)
        ours[mask] = theirs[self.torch.tensor(mask)] = array[mask] = 2.0

    def write_alias(self, ours, theirs, array):
        others = self.draw.choice([three for three in self.pool if three[0].shape == ours.shape])
        ours[...], theirs[...], array[...] = others[0], others[1].clone(), others[2]

    def add_in_place(self, *three):
        for x, value in zip(three, self.fresh(three[0].shape), strict=True):
            x += value

    def scale_in_place(self, *three):
        for x in three:
            x *= 1.5

    def write_unrecorded(self, ours, theirs, array):
        key, through_data = basic_key(self.draw, array.shape), self.draw.random() < 0.5
        for lib, x in ((ad, ours), (self.torch, theirs)):
            with contextlib.nullcontext() if through_data else lib.no_grad():
                (x.data if through_data else x)[key] += 1
        array[key] += 1

    def step(self):
        views = [self.index, self.permute, self.reshape, self.reshape, self.diagonal, self.windows, self.clone]
        writes = [self.write_slice, self.write_rows, self.write_mask, self.write_alias, self.add_in_place]
        others = [self.scale_in_place, self.write_unrecorded, self.detach, self.read]
        self.draw.choice(views + writes + others)(*self.draw.choice(self.pool))
        for ours, theirs, array in self.pool:
            # PyTorch takes a view for a leaf until its history is looked at. Ours must also work unread.
            _ = theirs.grad_fn
            if self.draw.random() < 0.2:
                np.testing.assert_allclose(ours.tolist(), array)
                assert ours.requires_grad == theirs.requires_grad

    def check_gradients(self, create_graph):
        weights = [np.asarray(self.rng.standard_normal(array.shape)) for _, _, array in self.pool]
        for ours, _, array in self.pool:
            np.testing.assert_allclose((ours * 1).tolist(), array)
        found = []
        for side, lib in enumerate((ad, self.torch)):
            leaves = [pair[side] for pair in self.leaves if pair[side].requires_grad]
            terms = [(three[side] * lib.tensor(w)).sum() for three, w in zip(self.pool[::2], weights[::2], strict=True)]
            terms += [three[side][(-1,) * three[2].ndim] for three in self.pool[1::2]]
            loss = sum(terms) + sum(leaf.sum() for leaf in leaves)
            found.append(lib.autograd.grad(loss, leaves, create_graph=create_graph) if leaves else ())
        for ours, theirs in zip(*found, strict=True):
            np.testing.assert_allclose(ours.tolist(), theirs.tolist(), atol=1e-10)


@pytest.mark.parametrize("batch", range(10))
def test_random_programs_of_views_and_writes(batch, torch, monkeypatch):
    if batch % 2:
        monkeypatch.setattr(tuning, "DEFERRED_SHARE", 10)
    for seed in range(20 * batch, 20 * batch + 20):
        machine = Machine(torch, seed)
        for _ in range(25):
            machine.step()
        machine.check_gradients(create_graph=seed % 4 == 0)


@pytest.mark.usefixtures("eager_records")
def test_random_programs_replayed_from_records(torch):
    """A program's second run replays the calls of its first, and any run may meet the records of other programs."""
    for seed in sorted([*range(200, 230)] * 2):
        machine = Machine(torch, seed)
        for _ in range(25):
            machine.step()
        machine.check_gradients(create_graph=seed % 4 == 0)


def random_key(draw, rng, shape):
    """Index arrays broadcast to (2, count), and each mask has `count` true elements."""
    key, count, dim, dots = [], draw.randint(1, 2), 0, False
    while dim < len(shape) and draw.random() < 0.9:
        kind, length, width = draw.choice(["int", "slice", "array", "list", "mask", "none", "dots"]), shape[dim], 1
        if kind == "mask":
            width = draw.randint(1, min(2, len(shape) - dim))
            key.append(rng.permutation(np.prod(shape[dim : dim + width])).reshape(shape[dim : dim + width]) < count)
        elif kind == "dots" and not dots:
            width, dots = draw.randint(0, len(shape) - dim), True
            key.append(...)
        elif kind == "none":
            width = 0
            key.append(draw.choice([None, None, True]))
        elif kind in ("array", "list"):
            index = rng.integers(-length, length, draw.choice([(count,), (2, 1), (2, count), ()]))
            key.append(np.asarray(index) if kind == "array" else index.tolist())
        else:
            key.append(draw.randrange(-length, length) if kind == "int" else random_slice(draw, length))
        dim += width
    return key + [slice(None)] * (len(shape) - dim) * dots


@pytest.mark.parametrize("batch", range(5))
def test_random_keys_read_and_write(batch, torch, monkeypatch):
    if batch % 2:
        monkeypatch.setattr(tuning, "DEFERRED_SHARE", 10)
        monkeypatch.setattr(tuning, "MERGED_INDICES", 0)
    draw, rng = random.Random(batch), np.random.default_rng(batch)
    for _ in range(120):
        shape = tuple(draw.randint(2, 4) for _ in range(draw.randint(0, 4)))
        key, values, seed = random_key(draw, rng, shape), np.asarray(rng.random(shape)), draw.randrange(1000)
        results = []
        for lib in (ad, torch):
            own = tuple(lib.tensor(item) if isinstance(item, np.ndarray) else item for item in key)
            x, again = lib.tensor(values, requires_grad=True), np.random.default_rng(seed)
            picked, written, filled = x[own], x * 1, x * 1
            # A place that is named twice gets one value, since PyTorch leaves open which of two would hold.
            written[own] = picked.detach() * 2
            filled[own] = 7
            outputs = picked, written, filled
            sum((y * lib.tensor(np.asarray(again.random(y.shape)))).sum() for y in outputs).backward()
            results.append([y.detach().numpy() for y in (*outputs, x.grad)])
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_allclose(ours, theirs, err_msg=f"{shape} {key}", strict=True)


def random_function(seed):
    def function(x):
        draw, pool = random.Random(seed), [x * 1, ad.ones_like(x)]
        steps = [
            lambda y: pool.append(y[basic_key(draw, y.shape)]),
            lambda y: pool.append(y.permute(draw.sample(range(y.ndim), y.ndim))),
            lambda y: pool.append(y.reshape(factors(draw, y.numel()))),
            lambda y: pool.append(y.clone()),
            lambda y: y.__setitem__(basic_key(draw, y.shape), x[0, 1, 2]),
            lambda y: y.__setitem__(y > 1, 0.5),
            lambda y: y.mul_(x[1, 0, 0]),
            lambda y: y.unsqueeze_(0),
        ]
        for _ in range(12):
            draw.choice(steps)(draw.choice(pool))
        return sum(weight * (y * y).sum() for weight, y in enumerate(pool, 1))

    return function


def test_random_programs_mean_the_same_inside_transforms(rng):
    samples = ad.tensor(rng.uniform(0.5, 1.5, (2, 2, 3, 4)))
    for function in map(random_function, range(40)):
        leaves = [x.clone().requires_grad_() for x in samples]
        plain = np.stack([ad.autograd.grad(function(x), x)[0].numpy() for x in leaves])
        np.testing.assert_allclose(ad.vmap(ad.grad(function))(samples).numpy(), plain, atol=1e-9)
        slope = ad.jvp(function, [samples[0]], [samples[1]])[1]
        assert slope.item() == pytest.approx((plain[0] * samples[1].numpy()).sum())
