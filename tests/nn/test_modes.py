"""Training and evaluation mode for the length of a block."""

import pytest

import autodiff as ad
import nn
from nn.module.training_mode import in_mode


def flags(model):
    return [module.training for module in model.modules()]


@pytest.mark.parametrize(
    ("freeze", "expected"),
    [
        (lambda model: model[0].requires_grad_(False).eval(), [True, False, False, False, True, True]),
        (lambda model: model.eval()[0].requires_grad_(False), [True, False, False, False, True, True]),
        (lambda model: model.eval()[2].requires_grad_(False), [True] * 5 + [False]),
        (lambda model: model[0].requires_grad_(False).eval()[1].train(), [True, False, False, True, True, True]),
        (lambda model: model.requires_grad_(False).eval(), [False] * 6),
        (lambda model: model[0].requires_grad_(False), [True] * 6),
        (lambda model: model.eval()[0][0].bias.requires_grad_(False), [True] * 6),
    ],
)
def test_what_is_frozen_stays_in_evaluation_mode(freeze, expected):
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), nn.Dropout(), nn.Linear(2, 1))
    freeze(model)
    before = flags(model)
    with in_mode(model, training=True):
        assert flags(model) == expected
    assert flags(model) == before


def test_an_override_of_train_hears_of_the_way_back():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(2, 2))
    nn.evaluate(model, [(ad.ones(1, 2), ad.ones(1, 2))], nn.MSELoss())
    assert not model[0].merged


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), training=self.training)


class OwnLosses(nn.Module):
    def __init__(self, *layers):
        self.layers = nn.Sequential(*layers)

    def forward(self, x, y):
        return {"error": (self.layers(x) - y).square().mean()} if self.training else None


@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_gives_its_own_losses_without_noise_or_updates(frozen):
    scaled = nn.utils.spectral_norm(nn.Linear(4, 4)), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    attending = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.5)
    model = OwnLosses(*scaled, nn.BatchNorm1d(4), nn.RReLU(), attending, nn.StochasticDepth(0.5, "row"), Noisy(4, 4))
    model.requires_grad_(not frozen).train(not frozen)
    x, y, state = ad.randn(8, 4), ad.randn(8, 4), model.state_dict()
    found = nn.evaluate(model, [(x, y)])["loss"]
    assert found == pytest.approx((model.eval().layers(x) - y).square().mean().item())
    assert all(ad.equal(value, state[key]) for key, value in model.state_dict().items())


def test_a_frozen_part_is_not_asked_for_losses():
    class Backbone(nn.Module):
        def __init__(self):
            self.gain = nn.Parameter(ad.ones(()), requires_grad=False)

        def forward(self, x):
            return nn.functional.dropout(x * self.gain, training=self.training)

    model = OwnLosses(Backbone().eval(), nn.PReLU())
    assert nn.evaluate(model, [(ad.ones(8, 4), ad.ones(8, 4))])["loss"] == 0
