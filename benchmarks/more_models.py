"""Whole steps of ten more models, which no kernel was tuned on, beside PyTorch's best eager mode."""

import functools

import harness
from parts import add_job, custom, dense, head, pictures, unit, with_shortcut

JOBS = {}
job = functools.partial(add_job, JOBS)


@job
def text_transformer(side, nn):
    layers = [nn.TransformerEncoderLayer(96, 4, 384, batch_first=True, activation="gelu") for _ in range(3)]
    model = nn.Sequential(nn.Embedding(500, 96), *layers, nn.LayerNorm(96), nn.Linear(96, 500), nn.Flatten(0, 1))
    return model, side.labels(500, 12, 80), side.labels(500, 12 * 80), "AdamW"


@job
def dense_net(side, nn):
    def grow(channels):
        branch = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, 20, 3, padding=1, bias=False))
        return custom(nn, lambda layer, x, cat=side.lib.cat: cat([x, layer.branch(x)], 1), branch=branch)

    first, second = ([grow(start + 20 * i) for i in range(4)] for start in (24, 52))
    model = nn.Sequential(unit(nn, 3, 24), *first, unit(nn, 104, 52, 1), nn.AvgPool2d(2), *second, *head(nn, 132, 10))
    return model, pictures(side, 24, 3, 36, 36), side.labels(10, 24), "SGD"


@job
def generator(side, nn):
    def double(inputs, outputs):
        return nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)

    start = nn.Linear(50, 160 * 25), nn.Unflatten(1, (160, 5, 5))
    model = nn.Sequential(*start, *double(160, 80), *double(80, 40), nn.ConvTranspose2d(40, 3, 4, 2, 1), nn.Tanh())
    side.made_images = True
    return side.laid_out(model, 4), side.floats(48, 50), side.floats(48, 3, 40, 40), "Adam"


@job
def text_cnn(side, nn):
    def forward(model, tokens, cat=side.lib.cat):
        x = model.embed(tokens).transpose(1, 2)
        return model.out(model.drop(cat([branch(x).relu().amax(2) for branch in model.branches], 1)))

    branches = nn.ModuleList([nn.Conv1d(100, 90, width) for width in (3, 4, 5)])
    members = {"embed": nn.Embedding(4000, 100), "drop": nn.Dropout(0.5), "out": nn.Linear(270, 4)}
    return custom(nn, forward, branches=branches, **members), side.labels(4000, 50, 60), side.labels(4, 50), "Adam"


@job
def tagger(side, nn):
    def forward(model, tokens):
        return model.out(model.core(model.embed(tokens))[0]).flatten(0, 1)

    core = nn.GRU(50, 100, 2, batch_first=True, bidirectional=True, dropout=0.2)
    model = custom(nn, forward, embed=nn.Embedding(2000, 50), core=core, out=nn.Linear(200, 17))
    return model, side.labels(2000, 20, 35), side.labels(17, 700), "Adam"


@job
def autoencoder(side, nn):
    x = side.floats(200, 300)
    return nn.Sequential(*dense(nn, nn.ELU, 300, 150, 60, 12, 60, 150, 300)), x, x, "RMSprop"


@job
def tabular(side, nn):
    def block():
        return with_shortcut(nn, nn.BatchNorm1d(96), nn.Linear(96, 192), nn.SiLU(), nn.Dropout(0.1), nn.Linear(192, 96))

    model = nn.Sequential(nn.Linear(37, 96), *(block() for _ in range(4)), nn.Linear(96, 1))
    return model, side.floats(256, 37), side.floats(256, 1), "AdamW"


@job
def large_kernel_net(side, nn):
    def block(c):
        mixing = nn.Conv2d(c, 4 * c, 1), nn.GELU(), nn.Conv2d(4 * c, c, 1)
        return with_shortcut(nn, nn.Conv2d(c, c, 7, padding=3, groups=c), nn.GroupNorm(1, c), *mixing)

    stages = nn.Conv2d(3, 48, 4, 4), block(48), block(48), nn.Conv2d(48, 96, 2, 2), block(96), block(96)
    return nn.Sequential(*stages, *head(nn, 96, 20)), pictures(side, 16, 3, 112, 112), side.labels(20, 16), "AdamW"


@job
def volumes(side, nn):
    def block(inputs, outputs):
        return nn.Conv3d(inputs, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU(), nn.MaxPool3d(2)

    model = nn.Sequential(*block(1, 12), *block(12, 24), *block(24, 48), nn.Flatten(), nn.Linear(48 * 27, 3))
    return model, pictures(side, 6, 1, 24, 24, 24), side.labels(3, 6), "Adam"


@job
def super_resolution_predict(side, nn):
    def block():
        return with_shortcut(nn, nn.Conv2d(48, 48, 3, padding=1), nn.PReLU(48), nn.Conv2d(48, 48, 3, padding=1))

    end = nn.Conv2d(48, 12, 3, padding=1), nn.PixelShuffle(2)
    model = nn.Sequential(nn.Conv2d(3, 48, 5, padding=2), *(block() for _ in range(4)), *end)
    return model, pictures(side, 1, 3, 90, 120), side.floats(1, 3, 180, 240), None


if __name__ == "__main__":
    harness.main("more_models", seconds=0.7)
