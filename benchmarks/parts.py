"""What the benchmarks' models are made of, in the API that tapegrad shares with PyTorch."""

import contextlib
import itertools
import math

import numpy as np
from harness import Step


def add_job(jobs, make):
    """Add `make(side, nn) -> (model, input, target, optimizer's name or None)`.

    Float targets mean a squared error, and None that the sum of the output is the loss. The input may be a function
    that gives each step's arguments.
    """

    def prepare(side):
        nn = side.lib.nn
        model, x, y, kind = make(side, nn)
        load_fixed_weights(side, model)
        model = (model if callable(x) else side.laid_out(model, x.ndim)).train(kind is not None)
        arguments = x if callable(x) else lambda: [x]
        options = {"lr": 0.01, "momentum": 0.9} if kind == "SGD" else {}
        optimizer = kind and side.optimizer(kind, model.parameters(), **options)
        if side.runtime and (kind or callable(x)):
            return None  # an exported graph neither trains nor follows Python's control flow
        forward = side.exported(model, x) if side.runtime else model
        precision = contextlib.nullcontext()
        if side.bfloat16 and (kind or callable(x)):
            precision = side.lib.autocast("cpu", side.lib.bfloat16)
        elif side.bfloat16 and not side.runtime:
            forward = in_bfloat16(model)
        criterion = None if y is None else nn.MSELoss() if y.is_floating_point() else nn.CrossEntropyLoss()

        def evaluate(y, *inputs):
            with precision:
                output = forward(*inputs)
                return output, criterion(output, y) if criterion else output.sum()

        def train(y, *inputs):
            optimizer.zero_grad()
            value = evaluate(y, *inputs)[1]
            value.backward()
            optimizer.step()
            return value

        def numbers():
            # Dropout draws other numbers in each library, so only the batch norms stay in training mode.
            for module in model.modules():
                module.training = bool(kind) and hasattr(module, "running_mean")
            with side.lib.set_grad_enabled(bool(kind)):
                output, value = evaluate(y, *arguments())
            gradients = side.lib.autograd.grad(value, [*model.parameters()]) if kind else ()
            model.train(bool(kind))
            return output.detach().float().numpy(), np.array([gradient.norm().item() for gradient in gradients])

        step = train if kind else side.lib.no_grad()(lambda y, *inputs: evaluate(y, *inputs)[1])
        step = side.lib.compile(step, fullgraph=True) if side.compiled else step
        return Step(lambda: step(y, *arguments()).item(), numbers)

    jobs[make.__name__] = prepare
    return make


def in_bfloat16(model):
    """A model that keeps its weights in bfloat16, as a function that takes and gives float32."""
    model.bfloat16()
    return lambda x: model(x.bfloat16() if x.is_floating_point() else x).float()


def load_fixed_weights(side, model):
    """Replace the parameters that layers draw at random by numbers that are the same in each library."""
    rng, state = np.random.default_rng(1), model.state_dict()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "bias" in name:
            bound = math.prod(parameter.shape[1:] or [100]) ** -0.5
            state[name] = side.lib.tensor(rng.uniform(-bound, bound, tuple(parameter.shape)).astype("float32"))
    model.load_state_dict(state)


def pictures(side, *shape):
    """Images as a data set gives them: in C order, unless PyTorch is trying channels-last."""
    side.made_images, x = len(shape) > 3, side.floats(*shape)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if side.channels_last else x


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
