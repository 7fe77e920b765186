"""A state is a whole snapshot, and a load is whole or undone, whatever overrides and threads do."""

import threading

import pytest

import autodiff as ad
import nn


class Meddling(nn.Linear):
    """Changes itself in every way while it loads."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("table", ad.ones(2))
        self.cache, self.words, self.level, self.extra = ad.ones(1), ["a"], 1, "old"

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, *rest):
        self.level, self.added, self.table = 2, nn.ReLU(), ad.zeros(5)
        self.words.append("b")
        self.cache += 1
        self.bias.data = ad.zeros(7)
        state[prefix + "weight"] *= 2
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["key", "hook", "message"])
def test_a_failed_load_undoes_what_overrides_did(fault, assign):
    model = nn.Sequential(nn.Linear(2, 2), layer := Meddling(), nn.ReLU())
    model(ad.ones(2)).sum().backward()
    before, gradient, view = model.state_dict(), layer.bias.grad, layer.bias.detach()
    state = {key: ad.ones(2, 2) if "weight" in key else ad.ones(2) for key in before}
    state |= {"1.bias": ad.ones(7), "1.table": ad.ones(5), "1._extra_state": "new"}
    if fault == "key":
        state["2.other"] = ad.ones(1)
    elif fault == "hook":
        model.register_load_state_dict_post_hook(lambda module, keys: 1 / 0)
    else:
        model[2].register_load_state_dict_pre_hook(lambda *args: args[-1].append("not this one"))
    with pytest.raises((RuntimeError, ZeroDivisionError), match=r"2\.other|by zero|not this one"):
        model.load_state_dict(state, assign=assign)
    after = model.state_dict()
    assert after.pop("1._extra_state") == before.pop("1._extra_state")
    ad.testing.assert_close(after, before, rtol=0, atol=0)
    assert (layer.level, layer.words, layer.cache.item(), list(layer.children())) == (1, ["a"], 1, [])
    assert layer.bias.grad is gradient and state["1.weight"].tolist() == [[1, 1], [1, 1]]
    assert nn.init.ones_(layer.bias).tolist() == view.tolist()


def test_a_member_that_cannot_be_written_stops_a_load_before_it_begins():
    model = nn.Linear(1, 1)
    model.register_buffer("ones", ad.ones(1).expand(3))
    before = model.weight.item()
    with pytest.raises(RuntimeError, match="ones is read-only"):
        model.load_state_dict({"weight": ad.ones(1, 1), "bias": ad.ones(1), "ones": ad.zeros(3)})
    assert model.weight.item() == before


def test_what_an_override_saves_is_a_snapshot_too():
    class Counting(nn.Module):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "count"] = self.count

    model = nn.Sequential(Counting())
    model[0].count = ad.zeros(1)
    state = model.state_dict()
    model[0].count += 1
    assert state["0.count"].item() == 0


def test_a_list_in_a_child_repeats_nothing_that_the_model_holds():
    model = nn.ModuleDict({"embedding": nn.Linear(1, 1), "head": nn.Module()})
    model["head"].tied, model["head"].own = [model["embedding"], model["embedding"].bias], [nn.Linear(1, 1, False)]
    keys = ["embedding.weight", "embedding.bias", "head.own.0.weight"]
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters(remove_duplicate=False)] == keys
    assert model.load_state_dict(model.state_dict()) == ([], [])


def test_a_state_is_whole_while_another_thread_is_inside_the_model():
    model, found = nn.Sequential(nn.Sequential(nn.Linear(1, 1))), []

    def meanwhile(module):
        thread = threading.Thread(target=lambda: found.append((len(model.state_dict()), model.eval()[0].training)))
        thread.start()
        thread.join()

    model.apply(meanwhile)
    assert found == [(2, False)] * 3
