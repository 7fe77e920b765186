"""Whole steps of models that are written by hand, in the styles of research code, beside the best rival."""

import functools

import harness
from hand_written import language, others, vision
from parts import add_job, pictures

JOBS = {}
job = functools.partial(add_job, JOBS)


@job
def shifted_windows(side, nn, batch=8, optimizer="AdamW"):
    return (
        vision.ShiftedWindows(112, 64, 7, 100),
        pictures(side, batch, 3, 112, 112),
        side.labels(100, batch),
        optimizer,
    )


@job
def shifted_windows_predict(side, nn):
    return shifted_windows(side, nn, 2, None)


@job
def excitation(side, nn):
    return vision.Excited(100), pictures(side, 16, 3, 96, 96), side.labels(100, 16), "SGD"


@job
def excitation_predict(side, nn):
    return vision.Excited(100), pictures(side, 1, 3, 224, 224), side.labels(100, 1), None


@job
def point_cloud(side, nn):
    return vision.EdgeConvolutions(16, (32, 64, 64), 40), side.floats(8, 512, 3), side.labels(40, 8), "Adam"


@job
def radiance_field(side, nn):
    return vision.RadianceField(64, 32), side.floats(512, 6), side.floats(512, 3), "Adam"


@job
def capsules(side, nn):
    return vision.Capsules(10), pictures(side, 32, 1, 28, 28), side.labels(10, 32), "Adam"


@job
def experts(side, nn):
    return language.MixtureOfExperts(1000, 128, 2, 8), lambda: [side.labels(1000, 8, 65)], None, "AdamW"


@job
def cached_decoding(side, nn):
    return (
        language.CachedDecoder(4000, 256, 4, 16),
        lambda: [side.labels(4000, 2, side.rng.integers(8, 48))],
        None,
        None,
    )


@job
def beam_search(side, nn):
    return language.BeamSearch(3000, 128, 5), lambda: [side.labels(3000, side.rng.integers(16, 25))], None, None


@job
def selective_scan(side, nn):
    layers = nn.Embedding(500, 64), language.SelectiveScan(64, 16), language.SelectiveScan(64, 16), nn.Linear(64, 500)
    return nn.Sequential(*layers, nn.Flatten(0, 1)), side.labels(500, 8, 64), side.labels(500, 8 * 64), "AdamW"


@job
def random_field(side, nn):
    def batch():
        count, longest = side.rng.integers(12, 21), int(side.rng.integers(24, 41))
        return side.labels(5000, count, longest), side.labels(12, count, longest), 1 + side.labels(longest, count)

    return language.RandomField(5000, 64, 12), batch, None, "Adam"


@job
def recommender(side, nn):
    batch = side.floats(512, 13), side.labels(5000, 512, 12), side.labels(5000, 512, 20), side.labels(2, 512).float()
    return others.Recommender(5000, 12, 32), lambda: batch, None, "Adagrad"


@job
def rollout(side, nn):
    batch = 0.05 * side.floats(16, 4), side.lib.tensor(side.rng.gumbel(size=(32, 16, 2))).float()
    return others.Rollout(64), lambda: batch, None, "RMSprop"


@job
def molecules(side, nn):
    def batch():
        sizes = side.rng.integers(9, 30, 16)
        return side.labels(10, sizes.sum()), side.floats(sizes.sum(), 3), side.lib.tensor(sizes), side.floats(16)

    return others.Molecules(64, 3), batch, None, "Adam"


if __name__ == "__main__":
    harness.main("by_hand", seconds=0.7)
