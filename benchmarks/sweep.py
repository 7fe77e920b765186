"""Each family of ops and layers at three sizes and on ever new shapes, forward and backward, beside PyTorch."""

import functools
import importlib
import random

import harness

JOBS = {}
MATRICES = {"small": (8, 24), "medium": (120, 520), "large": (1500, 2100)}
IMAGES = {"small": (2, 6, 9, 9), "medium": (16, 40, 22, 22), "large": (16, 72, 57, 57)}


def varied(shape, axes, number, unit=1):
    """The `number`th of some shapes whose `axes` are from half to 1.5 times those of `shape`, in steps of `unit`."""
    rng, sizes = random.Random(number), list(shape)
    for axis in axes:
        sizes[axis] = rng.randint(shape[axis] // (2 * unit) + 1, 3 * shape[axis] // (2 * unit)) * unit
    return sizes


def finished(side, result):
    """`result`, once it has been computed: tapegrad defers large ones, and drops those that nothing reads."""
    if side.name == "autodiff":
        side.lib.cuda.synchronize()
    return result


def both_ways(side, function, inputs, parameters=(), is_new=False):
    """Forward, and backward from a fixed gradient laid out as the output is: on new shapes, from the output itself."""
    tracked = [x for x in (*inputs, *parameters) if x.requires_grad]

    def forward():
        result = finished(side, function(*inputs))
        return result[0] if isinstance(result, tuple) else result

    gradient = None if is_new else forward().detach().clone()

    def run():
        for x in tracked:
            x.grad = None
        if (output := forward()).requires_grad:
            output.backward(output.detach() if is_new else gradient)

    return run


def on_matrices(name, function, dtype="float32"):
    """Add `function(lib, x, y, index)` for x and y of (m, n), and m indices below min(m, n)."""

    def job(side, shape, is_new=False):
        x, y = (side.floats(*shape, dtype=dtype, grad=True) for _ in range(2))
        index, lib = side.labels(min(shape), shape[0]), side.lib
        return both_ways(side, lambda x, y: function(lib, x, y, index), (x, y), is_new=is_new)

    for size, shape in MATRICES.items():
        JOBS[f"{name}, {size}"] = lambda side, shape=shape: job(side, shape)
    JOBS[f"{name}, new shapes"] = lambda side: harness.Changing(
        lambda number: job(side, varied(MATRICES["medium"], (0, 1), number, unit=4), is_new=True)
    )


def on_layer(name, build, shape, training=True, dtype="float32", images=True, call=None):
    """Add the module `build(nn)` on an input of `shape`; and after a medium one, on inputs of changing sizes."""
    # All but the features change, unless the batch is a single sample.
    features = 1 if images or len(shape) > 3 else len(shape) - 1
    changing = [axis for axis, size in enumerate(shape) if axis != features and size > 1]

    def job(side, is_new=False):
        layer = side.laid_out(build(side.lib.nn).to(getattr(side.lib, dtype)).train(training), len(shape) * images)
        function = layer if call is None else lambda x: call(layer, x)

        def prepare(shape):
            x = (side.images if images else side.floats)(*shape, dtype=dtype, grad=training)
            if training:
                return both_ways(side, function, [x], list(layer.parameters()), is_new)
            return side.lib.no_grad()(lambda: finished(side, function(x)))

        return harness.Changing(lambda number: prepare(varied(shape, changing, number))) if is_new else prepare(shape)

    JOBS[name] = job
    if name.endswith("medium") and changing:
        JOBS[name.replace("medium", "new shapes")] = functools.partial(job, is_new=True)


for name in ("exp", "sin", "tanh", "erf", "sigmoid", "abs"):
    on_matrices(name, lambda lib, x, y, i, name=name: getattr(lib, name)(x))
for name in ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "hardswish", "logsigmoid"):
    on_matrices(name, lambda lib, x, y, i, name=name: getattr(lib.nn.functional, name)(x))
for name in ("sum", "mean", "amax", "max", "var", "logsumexp", "softmax", "log_softmax", "cumsum", "argmax"):
    for dim in (0, 1):
        on_matrices(f"{name} along {dim}", lambda lib, x, y, i, name=name, dim=dim: getattr(x, name)(dim))
for name, function in {
    "add": lambda lib, x, y, i: x + y,
    "divide": lambda lib, x, y, i: x / y,
    "power": lambda lib, x, y, i: x.abs() ** 1.7,
    "log of sqrt": lambda lib, x, y, i: x.abs().sqrt().log(),
    "broadcast a row": lambda lib, x, y, i: x * y[0],
    "broadcast a column": lambda lib, x, y, i: x * y[:, :1],
    "add a transpose": lambda lib, x, y, i: x + y.reshape(x.shape[::-1]).T,
    "where": lambda lib, x, y, i: lib.where(x > 0, x, y),
    "clamp": lambda lib, x, y, i: x.clamp(-1, 1),
    "remainder": lambda lib, x, y, i: x % 0.7,
    "sum of all": lambda lib, x, y, i: x.sum(),
    "norm": lambda lib, x, y, i: x.norm(dim=1),
    "product": lambda lib, x, y, i: x.prod(0),
    "sort": lambda lib, x, y, i: x.sort(1),
    "top 5": lambda lib, x, y, i: x.topk(5),
    "cat": lambda lib, x, y, i: lib.cat([x, y], 1),
    "stack": lambda lib, x, y, i: lib.stack([x, y]),
    "transpose and copy": lambda lib, x, y, i: x.T.contiguous(),
    "slice": lambda lib, x, y, i: x[1:, ::2] * 2,
    "flip": lambda lib, x, y, i: x.flip(1),
    "pad": lambda lib, x, y, i: lib.nn.functional.pad(x, (2, 3)),
    "index rows": lambda lib, x, y, i: x[i],
    "index columns": lambda lib, x, y, i: x[:, i],
    "boolean index": lambda lib, x, y, i: x[y > 0],
    "gather": lambda lib, x, y, i: x.gather(1, i[:, None].expand(-1, 4)),
    "index_add": lambda lib, x, y, i: x.index_add(0, i, y),
    "embedding": lambda lib, x, y, i: lib.nn.functional.embedding(i, x),
    "matmul": lambda lib, x, y, i: x @ y.T,
    "matrix by vector": lambda lib, x, y, i: x @ y[0],
    "einsum": lambda lib, x, y, i: lib.einsum("bij,bkj->bik", x.view(4, -1, x.shape[1]), y.view(4, -1, x.shape[1])),
    "dropout": lambda lib, x, y, i: lib.nn.functional.dropout(x, 0.2),
    "randn": lambda lib, x, y, i: lib.randn(x.shape),
    "cross-entropy": lambda lib, x, y, i: lib.nn.functional.cross_entropy(x, i),
    "MSE": lambda lib, x, y, i: lib.nn.functional.mse_loss(x, y),
    "BCE with logits": lambda lib, x, y, i: lib.nn.functional.binary_cross_entropy_with_logits(x, y.detach()),
}.items():
    on_matrices(name, function)
on_matrices("float64 matmul", lambda lib, x, y, i: x @ y.T, "float64")
on_matrices("float64 tanh", lambda lib, x, y, i: x.tanh(), "float64")

for size, shape in IMAGES.items():
    c = shape[1]
    for name, build in {
        "conv 3×3": lambda nn, c=c: nn.Conv2d(c, c, 3, padding=1),
        "conv 1×1": lambda nn, c=c: nn.Conv2d(c, 2 * c + 1, 1),
        "conv 5×5": lambda nn, c=c: nn.Conv2d(c, c // 2, 5),
        "conv stride 2": lambda nn, c=c: nn.Conv2d(c, c, 3, 2, 1),
        "conv dilation 2": lambda nn, c=c: nn.Conv2d(c, c, 3, dilation=2),
        "conv 2 groups": lambda nn, c=c: nn.Conv2d(c, c, 3, groups=2),
        "conv depthwise": lambda nn, c=c: nn.Conv2d(c, c, 3, padding=1, groups=c),
        "conv transposed": lambda nn, c=c: nn.ConvTranspose2d(c, c // 2, 4, 2, 1),
        "max pool": lambda nn: nn.MaxPool2d(3, 2, 1),
        "average pool": lambda nn: nn.AvgPool2d(2),
        "global pool": lambda nn: nn.AdaptiveAvgPool2d(1),
        "upsample": lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"),
        "batch norm": lambda nn, c=c: nn.BatchNorm2d(c),
        "group norm": lambda nn, c=c: nn.GroupNorm(2, c),
        "instance norm": lambda nn, c=c: nn.InstanceNorm2d(c, affine=True),
        "local response norm": lambda nn: nn.LocalResponseNorm(5),
        "PReLU": lambda nn, c=c: nn.PReLU(c),
    }.items():
        on_layer(f"{name}, {size}", build, shape)
    on_layer(f"batch norm in C order, {size}", lambda nn, c=c: nn.BatchNorm2d(c), shape, images=False)
    on_layer(f"batch norm inference, {size}", lambda nn, c=c: nn.BatchNorm2d(c), shape, training=False)
    on_layer(f"conv at batch 1, inference, {size}", lambda nn, c=c: nn.Conv2d(c, c, 3), (1, *shape[1:]), False)
    on_layer(f"float64 conv, {size}", lambda nn, c=c: nn.Conv2d(c, c, 3), (2, *shape[1:]), dtype="float64")
    on_layer(f"conv 1-D, {size}", lambda nn, c=c: nn.Conv1d(c, c, 5), (shape[0], c, shape[2] ** 2))
    on_layer(f"conv 3-D, {size}", lambda nn, c=c: nn.Conv3d(c // 2, c // 2, 3), (2, c // 2, 8, *shape[2:]))

for size, shape in {"small": (10, 2, 24), "medium": (50, 24, 120), "large": (130, 24, 392)}.items():
    d = shape[2]
    for name, build in {
        "linear": lambda nn, d=d: nn.Linear(d, 3 * d),
        "layer norm": lambda nn, d=d: nn.LayerNorm(d),
        "RMS norm": lambda nn, d=d: nn.RMSNorm(d),
        "RNN": lambda nn, d=d: nn.RNN(d, d),
        "GRU": lambda nn, d=d: nn.GRU(d, d),
        "LSTM": lambda nn, d=d: nn.LSTM(d, d),
        "encoder layer": lambda nn, d=d: nn.TransformerEncoderLayer(d, 4, 2 * d),
    }.items():
        on_layer(f"{name}, {size}", build, shape, images=False)
    attention = {"images": False, "call": lambda layer, x: layer(x, x, x, need_weights=False)}
    on_layer(f"attention, {size}", lambda nn, d=d: nn.MultiheadAttention(d, 4), shape, **attention)
    on_layer(
        f"linear at batch 1, inference, {size}",
        lambda nn, d=d: nn.Linear(4 * d, 4 * d),
        (1, 4 * d),
        False,
        images=False,
    )


def optimizer_step(side, kind, shape, **options):
    parameters = [side.floats(*shape, grad=True) for _ in range(6)]
    for parameter in parameters:
        parameter.grad = side.floats(*shape)
    return side.optimizer(kind, parameters, lr=1e-4, **options).step


def loader(side, count, batch):
    data = importlib.import_module("torch.utils.data" if side.name == "torch" else "nn.data")
    return data.DataLoader(data.TensorDataset(side.floats(count, 100), side.labels(5, count)), batch, shuffle=True)


def epoch(side, count, batch):
    """`nn.fit`, against the loop that a user of PyTorch writes."""
    nn, batches = side.lib.nn, loader(side, count, batch)
    model, loss = nn.Sequential(nn.Linear(100, 64), nn.ReLU(), nn.Linear(64, 5)), nn.CrossEntropyLoss()
    optimizer = side.optimizer("Adam", model.parameters())

    def by_hand():
        for x, y in batches:
            optimizer.zero_grad()
            (value := loss(model(x), y)).backward()
            optimizer.step()
            value.item()

    return by_hand if side.name == "torch" else lambda: nn.fit(model, batches, loss, optimizer, progress=False)


for size, shape in MATRICES.items():
    JOBS[f"SGD, {size}"] = lambda side, shape=shape: optimizer_step(side, "SGD", shape, momentum=0.9)
    for kind in ("Adam", "RMSprop"):
        JOBS[f"{kind}, {size}"] = lambda side, kind=kind, shape=shape: optimizer_step(side, kind, shape)
for size, batch in {"small": 8, "medium": 64, "large": 512}.items():
    JOBS[f"DataLoader, {size}"] = lambda side, batch=batch: functools.partial(list, loader(side, 20 * batch, batch))
    JOBS[f"fit, {size}"] = lambda side, batch=batch: epoch(side, 20 * batch, batch)

if __name__ == "__main__":
    harness.main("sweep", seconds=0.04, has_changing=True)
