"""What the benchmarks' models are made of, in the API that tapegrad shares with PyTorch."""

import itertools


def add_job(jobs, make):
    """Add `make(side, nn) -> (model, input, target, optimizer's name or None)`; float targets mean a squared error."""

    def prepare(side):
        nn = side.lib.nn
        model, x, y, kind = make(side, nn)
        model, loss = side.laid_out(model, x.ndim), nn.MSELoss() if y.is_floating_point() else nn.CrossEntropyLoss()
        options = {"lr": 0.01, "momentum": 0.9} if kind == "SGD" else {}
        optimizer = kind and side.optimizer(kind, model.parameters(), **options)
        model.train(kind is not None)

        def train(x, y):
            optimizer.zero_grad()
            value = loss(model(x), y)
            value.backward()
            optimizer.step()
            return value

        step = train if kind else side.lib.no_grad()(lambda x, y: loss(model(x), y))
        step = side.lib.compile(step, fullgraph=True) if side.compiled else step
        return lambda: step(x, y).item()

    jobs[make.__name__] = prepare
    return make


def pictures(side, *shape):
    """Images as a data set gives them: in C order, unless PyTorch is trying channels-last."""
    side.made_images = len(shape) > 3
    return side.images(*shape) if side.channels_last else side.floats(*shape)


def custom(nn, forward, **members):
    """A module with these members, and `forward(self, x)`."""
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def dense(nn, activation, *widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return layers[:-1]


def unit(nn, inputs, outputs, kernel=3, stride=1, groups=1, activation="ReLU"):
    """Convolution, batch norm and an activation."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), getattr(nn, activation)())


def head(nn, channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def with_shortcut(nn, *layers):
    return custom(nn, lambda block, x: x + block.branch(x), branch=nn.Sequential(*layers))
