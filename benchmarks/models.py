"""Whole training steps of everyday models, beside PyTorch's best eager mode."""

import functools
import itertools

import harness
from parts import add_job, custom, dense, head, pictures, unit, with_shortcut

JOBS = {}
job = functools.partial(add_job, JOBS)


def residual_blocks(nn, widths):
    for inputs, outputs in itertools.pairwise(widths):
        stride = outputs // inputs
        yield custom(
            nn,
            lambda block, x: (block.second(block.first(x)) + block.shortcut(x)).relu(),
            first=unit(nn, inputs, outputs, 3, stride),
            second=unit(nn, outputs, outputs, activation="Identity"),
            shortcut=unit(nn, inputs, outputs, 1, stride, activation="Identity") if stride > 1 else nn.Identity(),
        )


def characters(side, nn, core, embedding, hidden, steps, batch):
    def forward(model, tokens):
        return model.decode(model.core(model.encode(tokens))[0]).flatten(0, 1)

    model = custom(nn, forward, encode=nn.Embedding(80, embedding), core=core, decode=nn.Linear(hidden, 80))
    return model, side.labels(80, steps, batch), side.labels(80, steps * batch), "Adam"


@job
def scalar_graph(side, nn):
    def forward(model, x):
        for _ in range(250):
            x = x + 0.01 * (model.gain * x).tanh()
        return x

    return custom(nn, forward, gain=nn.Parameter(side.lib.tensor(0.3))), side.floats(), side.floats(), "SGD"


@job
def tiny_mlp(side, nn):
    return nn.Sequential(*dense(nn, nn.Tanh, 2, 32, 32, 1)), side.floats(32, 2), side.floats(32, 1), "Adam"


@job
def mlp(side, nn):
    return nn.Sequential(*dense(nn, nn.ReLU, 784, 512, 256, 10)), side.floats(128, 784), side.labels(10, 128), "Adam"


@job
def lenet(side, nn):
    convolutions = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
    features = [layer for convolution in convolutions for layer in (convolution, nn.ReLU(), nn.MaxPool2d(2))]
    model = nn.Sequential(*features, nn.Flatten(), *dense(nn, nn.ReLU, 400, 120, 84, 10))
    return model, pictures(side, 64, 1, 28, 28), side.labels(10, 64), "SGD"


@job
def small_vgg(side, nn):
    features = [layer for a, b in ((1, 32), (32, 64)) for layer in (unit(nn, a, b), unit(nn, b, b), nn.MaxPool2d(2))]
    model = nn.Sequential(*features, nn.Flatten(), *dense(nn, nn.ReLU, 3136, 128, 10))
    return model, pictures(side, 64, 1, 28, 28), side.labels(10, 64), "SGD"


@job
def resnet20(side, nn):
    model = nn.Sequential(unit(nn, 3, 16), *residual_blocks(nn, [16] * 4 + [32] * 3 + [64] * 3), *head(nn, 64, 10))
    return model, pictures(side, 64, 3, 32, 32), side.labels(10, 64), "SGD"


@job
def resnet18(side, nn, batch=16, optimizer="SGD"):
    blocks = residual_blocks(nn, [64, 64, 64, 128, 128, 256, 256, 512, 512])
    model = nn.Sequential(unit(nn, 3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *blocks, *head(nn, 512, 1000))
    return model, pictures(side, batch, 3, 224, 224), side.labels(1000, batch), optimizer


@job
def resnet18_predict(side, nn):
    return resnet18(side, nn, 1, None)


@job
def mobilenet(side, nn):
    layers, inputs = [unit(nn, 3, 16, 3, 2)], 16
    for outputs, stride in zip((24, 24, 32, 32, 64, 64, 96), (2, 1, 2, 1, 2, 1, 1), strict=True):
        wide = 6 * inputs
        expansion = unit(nn, inputs, wide, 1, activation="ReLU6"), unit(nn, wide, wide, 3, stride, wide, "ReLU6")
        block = *expansion, unit(nn, wide, outputs, 1, activation="Identity")
        layers += [with_shortcut(nn, *block)] if inputs == outputs else block
        inputs = outputs
    return nn.Sequential(*layers, *head(nn, 96, 100)), pictures(side, 32, 3, 96, 96), side.labels(100, 32), "SGD"


@job
def unet(side, nn):
    def pair(inputs, outputs):
        return unit(nn, inputs, outputs), unit(nn, outputs, outputs)

    layers = pair(64, 128)
    for inputs, width in ((32, 64), (16, 32), (3, 16)):
        below = nn.Sequential(nn.MaxPool2d(2), *layers, nn.ConvTranspose2d(2 * width, width, 2, 2))
        joined = custom(nn, lambda level, x, cat=side.lib.cat: cat([x, level.below(x)], 1), below=below)
        layers = *pair(inputs, width), joined, unit(nn, 2 * width, width)
    model = nn.Sequential(*layers, nn.Conv2d(16, 4, 1))
    return model, pictures(side, 8, 3, 96, 96), side.labels(4, 8, 96, 96), "SGD"


@job
def wavenet(side, nn):
    def gate(_, x):
        signal, opening = x.chunk(2, 1)
        return signal.tanh() * opening.sigmoid()

    def block(gap):
        causal = nn.ConstantPad1d((gap, 0), 0.0), nn.Conv1d(32, 64, 2, dilation=gap)
        return with_shortcut(nn, *causal, custom(nn, gate), nn.Conv1d(32, 32, 1))

    model = nn.Sequential(nn.Conv1d(1, 32, 1), *(block(1 << level) for level in range(8)), nn.Conv1d(32, 1, 1))
    return model, side.floats(8, 1, 1024), side.floats(8, 1, 1024), "Adam"


@job
def small_lstm(side, nn):
    return characters(side, nn, nn.LSTM(32, 64), 32, 64, 64, 16)


@job
def char_lstm(side, nn):
    return characters(side, nn, nn.LSTM(64, 256, 2), 64, 256, 64, 32)


@job
def lstm_cell_loop(side, nn):
    stack = side.lib.stack

    def forward(loop, sequence):
        states = [None]
        for t in range(len(sequence)):
            states.append(loop.cell(sequence[t], states[-1]))
        return stack([hidden for hidden, _ in states[1:]]), None

    return characters(side, nn, custom(nn, forward, cell=nn.LSTMCell(32, 64)), 32, 64, 50, 16)


@job
def gru(side, nn):
    return characters(side, nn, nn.GRU(64, 128), 64, 128, 64, 32)


if __name__ == "__main__":
    harness.main("models", seconds=0.7)
