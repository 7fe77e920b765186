"""A model that is dropped takes its memory with it, without waiting for the garbage collector."""

import copy
import gc
import weakref

import pytest

import autodiff as ad
import nn
import nn.functional as F
import optim
from nn.utils import parametrizations
from optim import lr_scheduler


def hooked():
    layer = nn.Linear(4, 4)
    layer.handles = [
        getattr(layer, f"register_{kind}_hook")(lambda *_: None)
        for kind in ("forward", "forward_pre", "full_backward", "state_dict_post", "load_state_dict_pre")
    ]
    layer.weight.register_hook(lambda gradient: None)
    return layer


class Recurrent(nn.LSTM):
    def forward(self, x):
        self.output = super().forward(x)[0]
        return self.output


def in_a_list():
    model = nn.Sequential(nn.Linear(4, 4))
    model.others = [model[0], nn.ReLU()]
    return model


MODELS = {
    "plain": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()),
    "hooked": hooked,
    "in a list": in_a_list,
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "recurrent": lambda: Recurrent(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 4),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def by_hand(model, optimizer, scheduler):
    copy.deepcopy(model)
    model.double().float().train().zero_grad()
    model(ad.randn(3, 4)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    scheduler.step()
    for part in model, optimizer, scheduler:
        part.load_state_dict(part.state_dict())
    with pytest.raises(RuntimeError, match="missing"):
        model.load_state_dict({})
    repr(model)


def by_fit(model, optimizer, scheduler):
    batches = [(ad.randn(3, 4), ad.randn(3, 4))]
    nn.fit(model, batches, F.mse_loss, optimizer, 2, scheduler=scheduler, progress=False)
    nn.evaluate(model, batches, F.mse_loss)


@pytest.mark.parametrize("use", [by_hand, by_fit])
@pytest.mark.parametrize("name", MODELS)
def test_a_dropped_run_is_freed_at_once(no_collector, name, use):
    def trial():
        model = MODELS[name]()
        optimizer = optim.Adam(model.parameters())
        optimizer.register_step_post_hook(lambda *_: None)
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CyclicLR(optimizer, 0.1, 0.2)]
        use(model, optimizer, scheduler := lr_scheduler.SequentialLR(optimizer, parts, [1]))
        return [weakref.ref(x) for x in (*model.modules(), *model.parameters(), optimizer, scheduler, *parts)]

    # The first use of an op loads kernels, and the imports for that leave cycles that hold the frames of their callers.
    trial()
    assert [reference() for reference in trial() if reference() is not None] == []


@pytest.mark.parametrize("name", ["LBFGS", "Newton"])
def test_a_dropped_second_order_optimizer_is_freed_at_once(no_collector, name):
    def trial():
        weight = nn.Parameter(ad.ones(2))
        optimizer = getattr(optim, name)([weight], max_iter=2, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            (loss := (weight**4).sum()).backward(retain_graph=True)
            return loss

        optimizer.step(closure)
        return weakref.ref(weight)

    trial()
    assert trial()() is None
