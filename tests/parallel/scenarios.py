"""Training runs that are written once, and give the same results on any number of ranks.

As a script, `scenarios.py FOLDER` runs them all and saves what each rank found.
"""

import contextlib
import functools
import itertools
import os
import signal
import sys
import warnings
from pathlib import Path

import denominators
import numpy as np

import autodiff as ad
import nn
import optim
from nn import functional as F
from nn import parallel
from nn.blocks.context import _PooledContext
from nn.data import DataLoader, DistributedSampler, TensorDataset, datasets, transforms
from nn.parallel import DistributedDataParallel

SCENARIOS = {}
# Compiling is most of the cost, so only two ranks do that. The lone process that they must follow runs eagerly.
COMPILES = parallel.get_world_size() == 2


def compiled_if(wanted, function):
    return ad.compile(function, fullgraph=True) if wanted and COMPILES else function


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def points(count=23):
    """In batches of 11, the parts are uneven and the last batch has one item."""
    rng = np.random.default_rng(count)
    return TensorDataset(ad.tensor(rng.standard_normal((count, 4))), ad.tensor(rng.integers(3, size=count)))


def network(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3)).double()


def synchronized():
    return nn.Unflatten(1, (3, 2)), nn.SyncBatchNorm(3), nn.Flatten()


def momentum(model):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def train(model, loader, compiled=False, loss=lambda model, x, y: F.cross_entropy(model(x), y), **options):
    model = DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)
    optimizer, losses = momentum(model), []

    def step(x, y):
        optimizer.zero_grad()
        value = loss(model, x, y)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return parallel.average(value)

    step = compiled_if(compiled, step)
    for epoch in range(2):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        losses += [step(x, y).item() for x, y in loader]
    return losses, model.module.state_dict()


@scenario
def narrow_floats(folder):
    """Every rank has the same whole numbers, so their means are exact."""
    results = []
    for dtype in (ad.bfloat16, ad.float16):
        model = DistributedDataParallel(nn.Linear(2, 1, dtype=dtype))
        for _ in range(2):
            model(ad.tensor([[3 * 2**13, 3]], dtype=dtype)).sum().backward()
        gradient = model.module.weight.grad
        results += [gradient.dtype == dtype, gradient.float(), parallel.average(gradient).float()]
    return results


@scenario
def own_loop(folder):
    model = network()
    with ad.no_grad():
        model[0].weight += parallel.get_rank()
    return train(model, DataLoader(points(), 11, shuffle=True, num_workers=2))


@scenario
def compiled_step_with_a_frozen_and_an_idle_parameter(folder):
    model = network()
    model[0].bias.requires_grad_(False)
    model.idle = nn.Parameter(ad.ones(2))
    return train(model, DataLoader(points(), 11, shuffle=True), compiled=True, static_graph=True)


@scenario
def sync_batch_norm(folder, compiled=False):
    layers = nn.Unflatten(1, (3, 2)), nn.BatchNorm1d(3), nn.Flatten()
    model = network(*layers)
    # The lone process, which the others must follow, keeps the plain layer.
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if parallel.get_world_size() > 1 else model
    return train(model, DataLoader(points(), 11, shuffle=True), compiled)


@scenario
def compiled_sync_batch_norm(folder):
    return sync_batch_norm(folder, compiled=True)


@scenario
def sync_batch_norm_of_pooled_images(folder):
    model = network(nn.Unflatten(1, (3, 2, 1)), _PooledContext(3, 3, bins=1), nn.Flatten())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if parallel.get_world_size() > 1 else model
    return fitted(model, epochs=2)


@scenario
def distributed_sampler(folder):
    data = points(25)
    return train(network(), DataLoader(data, 12 // parallel.get_world_size(), sampler=DistributedSampler(data, seed=3)))


@scenario
def stream(folder):
    class Stream(nn.data.IterableDataset):
        def __iter__(self):
            return iter(points())

    return train(network(), DataLoader(Stream(), 11))


@scenario
def losses_weighted_by_their_own_counts(folder):
    def loss(model, x, y):
        parallel.weigh((y != 0).sum())
        return F.cross_entropy(model(x), y, ignore_index=0)

    # In batches of 3, a rank often has ignored items only, which still bear on the batch's moments.
    return train(network(*synchronized()), DataLoader(points(12), 3), loss=loss)


@scenario
def summed_loss(folder):
    def loss(model, x, y):
        parallel.weigh("sum")
        return F.cross_entropy(model(x), y, reduction="sum") / 50

    return train(network(), DataLoader(points(), 11), loss=loss)


@scenario
def split_that_is_made_after_wrapping(folder):
    _model = DistributedDataParallel(network())
    return [part.indices for part in nn.data.random_split(points(), [20, 3])]


class Experts(nn.Module):
    """Each item goes through the layer of its label, so ranks use different ones; none uses the last."""

    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(4, 1) for _ in range(4))
        self.table, self.phase = nn.Embedding(3, 1), nn.Parameter(ad.tensor(1 + 2j))
        self.double()

    def forward(self, x, y):
        terms = [self.layers[label](row) for row, label in zip(x, y.tolist(), strict=True)]
        return (ad.stack(terms) + self.table(y) + (self.phase * x[:, :1]).imag).square().mean()


@scenario
def parameters_unused_on_some_ranks(folder):
    model = Experts()
    result = train(model, DataLoader(points(12), 3), loss=lambda model, x, y: model(x, y))
    return result, model.layers[3].weight.grad is None


@scenario
def accumulation(folder, compiled=False):
    model = DistributedDataParallel(network())
    optimizer = momentum(model)

    def add_gradients(x, y, syncing):
        with contextlib.nullcontext() if syncing else model.no_sync():
            F.cross_entropy(model(x), y).backward()

    add_gradients = compiled_if(compiled, add_gradients)
    for pattern in (False, False, True), (True, False, True), (False, True, True):
        optimizer.zero_grad(set_to_none=pattern[0])
        for (x, y), syncing in zip(DataLoader(points(), 11), pattern, strict=True):
            add_gradients(x, y, syncing)
        optimizer.step()
    return model.module.state_dict()


@scenario
def compiled_accumulation(folder):
    return accumulation(folder, compiled=True)


@scenario
def two_models_one_compiled_and_one_recomputed(folder):
    first = DistributedDataParallel(compiled_if(True, nn.Linear(4, 4).double()))
    second = DistributedDataParallel(network())
    second.module[0].weight.register_hook(lambda g: 2 * g)
    for x, y in DataLoader(points(11), 11):
        loss = F.cross_entropy(ad.checkpoint(second, first(x)), y)
        loss.backward(retain_graph=True, inputs=[second.module[2].bias])
        loss.backward()
    return [parameter.grad for model in (first, second) for parameter in model.parameters()]


@scenario
def every_item_once_with_the_same_augmentation(folder):
    class Noisy(nn.data.Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return ad.rand(2), index

    augment = transforms.Compose([transforms.RandomCrop(4, padding=2), transforms.ToTensor()])
    images = datasets.base.ArrayImages("", augment)
    images.data, images.targets = np.arange(7 * 16, dtype=np.uint8).reshape(7, 4, 4), list(range(7))
    found = []
    for data in Noisy(), images:
        for batch in DataLoader(data, 3, shuffle=True, shard=True):
            items, indices = (ad.cat(field) for field in zip(*parallel.gather(batch), strict=True))
            found.append((items[indices.argsort()], indices.sort()[0]))
    return found


def fitted(model, loader=None, epochs=6, loss=F.cross_entropy, **options):
    optimizer = momentum(model)
    history = nn.fit(
        model, loader or DataLoader(points(), 11, shuffle=True), loss, optimizer, epochs,
        validation=DataLoader(points(9), 4), metrics=["accuracy"], clip_norm=1.0, progress=False,
        scheduler=optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), **options,
    )  # fmt: skip
    return dict(history), history.stopped_early, getattr(model, "module", model).state_dict()


@scenario
def fit_with_early_stopping(folder):
    return fitted(network(), epochs=30, patience=2)


@scenario
def compiled_fit_with_sync_batch_norm(folder):
    loss = nn.CrossEntropyLoss(ignore_index=0)
    return fitted(DistributedDataParallel(network(*synchronized())), epochs=2, loss=loss, compile=COMPILES)


@scenario
def fit_of_losses_that_are_no_means_over_items(folder):
    def masked(output, y):
        parallel.weigh((y == 1).sum())
        return F.cross_entropy(output, y, reduction="none")[y == 1].sum() / (y == 1).sum().clamp(min=1)

    weighted = functools.partial(F.cross_entropy, weight=ad.tensor([1, 4, 0.5]), ignore_index=2)
    return [fitted(network(), epochs=1, loss=loss) for loss in (masked, weighted, nn.CrossEntropyLoss(reduction="sum"))]


@scenario
def fit_on_each_ranks_own_batches(folder):
    x, y = (field[parallel.get_rank() :: parallel.get_world_size()] for field in points(7).tensors)
    return fitted(network(), [(x, y)], epochs=2)


@scenario
def fit_with_a_line_search_and_a_loss_that_learns(folder):
    model, scale = network(), nn.Parameter(ad.tensor(1.0, dtype=ad.float64))
    optimizer = optim.LBFGS([*model.parameters(), scale], max_iter=3, line_search_fn="strong_wolfe")
    loader = DataLoader(points(11), 11)
    history = nn.fit(model, loader, lambda z, y: F.cross_entropy(z * scale, y), optimizer, progress=False)
    return history["loss"], model.state_dict(), scale.detach()


@scenario
def fit_of_a_model_with_its_own_losses(folder):
    class Detector(nn.Module):
        def __init__(self):
            self.head = nn.Linear(4, 4).double()

        def forward(self, images, targets):
            errors = self.head(ad.stack(images)) - ad.cat([target["boxes"] for target in targets])
            return {"near": errors.abs().mean(), "far": errors.square().mean()}

    model, items = Detector(), [(x, {"boxes": x.flip(0)[None]}) for x in points().tensors[0]]
    loaders = {"loader": DataLoader(items, 11, shuffle=True), "validation": DataLoader(items[:5], 4)}
    return dict(nn.fit(model, loss=None, optimizer=momentum(model), epochs=2, progress=False, **loaders))


def interrupting(at):
    """A loss during whose call number `at` the last rank alone gets Ctrl-C."""
    calls = []

    def loss(output, y):
        calls.append(None)
        if len(calls) == at and parallel.get_rank() == parallel.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGINT)
        return F.cross_entropy(output, y)

    return loss


@scenario
def fit_that_is_interrupted_and_resumed(folder):
    """It resumes in mid-epoch from the file of the run before it, which had another number of ranks."""
    size = parallel.get_world_size()
    own, before = (folder / f"run of {ranks} on rank {parallel.get_rank()}" for ranks in (size, max(size - 1, 1)))
    try:
        fitted(DistributedDataParallel(network()), epochs=3, checkpoint=own, loss=interrupting(at=7))
    except KeyboardInterrupt:
        assert own.exists() == (parallel.get_rank() == 0)
    else:
        raise AssertionError("the interrupt was lost")
    if parallel.get_rank() == 0:
        assert ad.load(before)["extra"]["fit"]["steps"] == 4
        (folder / "resumed").write_bytes(before.read_bytes())
    return fitted(network(), epochs=3, checkpoint=own.with_name("resumed"))


@scenario
def scores_of_the_whole_data_set(folder):
    class Echo(nn.Module):
        def forward(self, x):
            return x

    rng = np.random.default_rng(0)

    def objects():
        corners = rng.random((3, 2))
        masks = rng.random((3, 4, 4)) < 0.85
        maps = {"semantic": rng.integers(3, size=(4, 4)), "panoptic": 1 + (rng.random((2, 4, 4)) < 0.2)}
        return {"boxes": np.hstack([corners, corners + 4]), "labels": rng.integers(2, size=3), "masks": masks, **maps}

    # Most scores are equal, so that the order of the images matters.
    items = [(objects() | {"scores": rng.integers(2, size=3)}, objects()) for _ in range(7)]
    loader, metrics = DataLoader(items, 3), ["map", "mask_map", "miou", "pq"]
    return nn.evaluate(DistributedDataParallel(Echo()), loader, lambda found, true: len(found) * 0, metrics)


def in_step():
    """What must differ between ranks, or is rank 0's, and so has no equal in a lone process."""
    found = {"threads": ad.get_num_threads()}
    for compiled in False, True:
        ad.manual_seed(0)
        model = network(nn.BatchNorm1d(6), nn.Dropout())
        found[f"state, compiled={compiled}"] = train(model, DataLoader(points(22), 11), compiled)[1]
    model = DistributedDataParallel(network(), bucket_cap_mb=1e-5)
    found["mask"] = F.dropout(ad.ones(64))
    with ad.no_grad():
        found["items without gradients"] = sum(len(y) for _, y in DataLoader(points(), 11))

    hidden, started = model.module[0](points().tensors[0]), nn.distributed.ranks.world()._started
    hidden.register_hook(lambda g: found.update(overlapped=nn.distributed.ranks.world()._started - started))
    model.module[2](hidden).sum().backward()
    return found


def in_float16(folder):
    """The weights after a compiled run whose first steps overflow, unbroken and resumed."""

    def weights(epochs, **options):
        ad.manual_seed(0)
        model, loader = network().float(), DataLoader(points(22), 11)
        options |= {"precision": "float16", "compile": True, "progress": False}
        nn.fit(model, loader, lambda z, y: 9 * F.cross_entropy(z, y), momentum(model), epochs, **options)
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    weights(1, checkpoint=folder / "float16")
    return weights(0), weights(4), weights(4, checkpoint=folder / "float16")


def refusals():
    """The message of each mistake that this rank is told of."""
    rank, model = parallel.get_rank(), DistributedDataParallel(network(nn.SyncBatchNorm(6)))
    x, y = points().tensors

    def run_epoch(loader, model=model):
        for x, _ in loader:
            model(x).sum().backward()

    def grow():
        grown = DistributedDataParallel(network())
        grown.module.append(nn.Linear(3, 3).double())
        grown(x).sum().backward()

    def fit(**options):
        nn.fit(model, [(x, y)], F.cross_entropy, optim.SGD(model.parameters(), lr=1 + rank), **options)

    def initialise_late():
        late = DistributedDataParallel(network())
        nn.init.normal_(late.module[2].weight)
        late(x).sum().backward()

    class OwnStream(nn.data.IterableDataset):
        def __iter__(self):
            return itertools.islice(points(), rank, None, parallel.get_world_size())

    class OwnFiles(nn.data.Dataset):
        def __init__(self, name):
            self.files = [f"/scratch of {rank}/{name}"] * 4

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return index

    def read_files(name):
        list(DataLoader(OwnFiles(name), 4, shard=True))

    own_split = nn.data.Subset(points(), range(rank, rank + 12))
    mistakes = {
        "shapes": lambda: DistributedDataParallel(nn.Linear(2, 2 + rank)),
        "steps": lambda: parallel.total(1) if rank else parallel.barrier(),
        "split": lambda: run_epoch(DataLoader(own_split, 12)),
        "sampled split": lambda: run_epoch(DataLoader(own_split, 4, sampler=DistributedSampler(own_split))),
        "scored stream": lambda: nn.evaluate(model, DataLoader(OwnStream(), 4), F.cross_entropy),
        "no backward": lambda: list(DataLoader(points(), 11)),
        "drift": initialise_late,
        "own files": lambda: read_files(rank),
        "own folders": lambda: read_files("same"),
        "order": lambda: run_epoch(DataLoader(points(), 12, sampler=np.roll(range(23), rank).tolist())),
        "one value": lambda: run_epoch(DataLoader(points(1))),
        "graph": lambda: model(x).sum().backward(create_graph=True),
        "compiled module": lambda: ad.compile(model, fullgraph=True)(x),
        "unused": lambda: train(Experts(), DataLoader(points(), 11), True, lambda m, x, y: m.module.layers[0](x).sum()),
        "grown": grow,
        "unwrapped": lambda: run_epoch(DataLoader(points(), 11), network()),
        "rates": fit,
        "separate": lambda: fit(parallel=False),
    }
    messages = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
        except (RuntimeError, ValueError, UserWarning) as error:
            messages[name] = str(error)
    return messages


def run_all(folder):
    results = {}
    for name, function in SCENARIOS.items():
        ad.manual_seed(0)
        results[name] = function(folder)
    return results


if __name__ == "__main__":
    warnings.simplefilter("error")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results = run_all(Path(sys.argv[1]))
    results |= denominators.results(COMPILES)
    if COMPILES:
        results |= {"in step": in_step(), "refusals": refusals(), "refused losses": denominators.refusals()}
        results["float16"] = in_float16(Path(sys.argv[1]))
    results["imported"] = "mpi4py" in sys.modules
    ad.save(results, Path(sys.argv[1]) / f"{parallel.get_rank()} of {parallel.get_world_size()}")
