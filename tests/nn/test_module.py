import copy
import pickle

import numpy as np
import pytest

import autodiff as ad
import nn


def build(lib):
    layers = lib.nn

    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.body = layers.Sequential(layers.Linear(2, 3), layers.Flatten(), layers.Linear(3, 3, bias=False))
            self.scale = layers.Parameter(lib.ones(3))
            self.register_buffer("count", lib.zeros(1))
            self.register_buffer("cache", lib.zeros(1), persistent=False)
            self.heads = layers.ModuleDict({"a": layers.Linear(3, 3), "b": self.body[0]})
            self.extra = layers.ParameterList([layers.Parameter(lib.ones(2))])
            self.heads["a"].weight = self.body[2].weight
            self.shortcuts = [self.body, self.scale]

    return Model()


def names(pairs):
    return [name for name, _ in pairs]


def test_names_and_order_are_pytorchs(torch):
    ours, theirs = build(ad), build(torch)
    for listing in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert names(getattr(ours, listing)()) == names(getattr(theirs, listing)())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    np.testing.assert_array_equal(ours.body[0].weight.numpy(), theirs.body[0].weight.detach().numpy())


def test_plain_lists_and_dicts_count_and_stay_the_users_own():
    model, blocks = nn.Module(), [nn.Linear(2, 2), "note", ad.ones(2)]
    model.blocks, model.table = blocks, {"w": [nn.Parameter(ad.ones(1))]}
    blocks.append(nn.Linear(2, 2, bias=False))
    assert model.blocks is blocks
    assert list(model.state_dict()) == ["table.w.0", "blocks.0.weight", "blocks.0.bias", "blocks.3.weight"]
    assert not model.eval().blocks[3].training


@pytest.mark.parametrize("hold", [lambda parent: parent, lambda parent: [parent]])
def test_a_child_may_refer_to_its_parent(hold):
    parent = nn.Sequential(nn.Linear(1, 1))
    parent[0].parent = hold(parent)
    assert list(parent.eval().state_dict()) == ["0.weight", "0.bias"]
    assert repr(parent).count("Linear") == 1


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: ad.neg(ad.ones(x.shape), out=x)])
def test_a_large_entry_of_a_state_dict_is_read_only_before_its_first_use(write):
    with pytest.raises(RuntimeError, match="keep_vars=True"):
        write(nn.Linear(512, 512).state_dict()["weight"])


def test_state_dict_is_a_read_only_snapshot():
    model = nn.Linear(2, 2)
    best = model.state_dict()
    old = best["weight"].tolist()
    nn.init.zeros_(model.weight)
    for write in (lambda x: x.add_(1), lambda x: x.copy_(x), lambda x: x.__setitem__(0, 1)):
        with pytest.raises(RuntimeError, match="keep_vars=True"):
            write(best["weight"])
    model.load_state_dict(best)
    assert type(best) is dict and model.weight.tolist() == old
    assert model.state_dict(keep_vars=True)["weight"] is model.weight


@pytest.mark.parametrize(
    "change, message",
    [
        ({"bias": ad.zeros(3)}, r"bias.*\(3,\).*\(2,\)"),
        ({"other": ad.zeros(1)}, "unexpected.*other"),
        ({"bias": 1}, "bias"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({"weight": ad.zeros(2, 2), "bias": ad.zeros(2)} | change)
    assert model.weight.tolist() == before
    assert model.load_state_dict({"x": ad.zeros(1)}, strict=False) == (["weight", "bias"], ["x"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_stay_tied(duplicate):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    model[1].weight = model[0].weight
    twin = duplicate(model)
    twin(ad.ones(1, 2)).sum().backward()
    nn.init.zeros_(twin[0].weight)
    assert twin[1].weight is twin[0].weight and isinstance(twin[0].weight, nn.Parameter)
    assert twin[0].weight.grad is not None and twin[1].bias.grad is None
    assert model[0].weight.grad is None and model[0].weight.numpy().all()


def test_casting_keeps_the_parameters_and_casts_inputs():
    model = build(ad)
    model.register_buffer("steps", ad.tensor(0))
    weight = model.body[0].weight
    model.body(np.ones((1, 2))).sum().backward()
    assert model.double().body[0].weight is weight
    assert (weight.dtype, weight.grad.dtype, model.count.dtype, model.steps.dtype) == (*[ad.float64] * 3, ad.int64)
    assert model.body(ad.ones(1, 2)).dtype == ad.float64
    with pytest.raises(TypeError, match="complex"):
        model.body(ad.ones(1, 2, dtype=ad.complex64))


def test_a_tensor_cannot_replace_a_parameter():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="would not be trained"):
        model.weight = model.weight * 2


def test_hooks_see_and_change_what_pytorchs_do(torch):
    def run(lib):
        seen, layer = [], lib.nn.Linear(2, 1)
        layer.load_state_dict({"weight": lib.tensor([[2.0, 3.0]]), "bias": lib.tensor([1.0])})
        layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
        layer.register_forward_hook(lambda module, args, output: output + 1)
        layer.register_forward_hook(lambda module, args, output: output * 5, prepend=True)
        layer.register_forward_hook(lambda module, args, output: output * 0).remove()
        layer.register_full_backward_hook(lambda module, ins, outs: seen.append(outs[0].tolist()) or (ins[0] * 10,))
        x = lib.ones(1, 2, requires_grad=True)
        y = layer(x)
        (3 * y).sum().backward()
        return seen, y.tolist(), x.grad.tolist()

    assert run(ad) == run(torch)


def test_containers_act_as_lists_and_dicts():
    a, b, c = (nn.Linear(1, n) for n in (1, 2, 3))
    chain = nn.Sequential(a, c).insert(1, b)
    assert list(chain) == [a, b, c] and chain[-1] is c and names(chain[1:].named_children()) == ["1", "2"]
    del chain[0]
    assert list(chain.append(a).state_dict())[-1] == "2.bias" and len(chain + chain) == 6
    table = nn.ModuleDict({"a": a})
    table["b"] = b
    assert table.pop("a") is a and list(table.items()) == [("b", b)]
    with pytest.raises(TypeError, match="holds Module"):
        nn.Sequential(nn.Linear)


def test_repr_shows_settings_and_children():
    text = repr(nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Flatten())))
    assert text.splitlines() == [
        "Sequential(",
        "  (0): Linear(in_features=2, out_features=3, bias=True)",
        "  (1): Sequential(",
        "    (0): Flatten(start_dim=1, end_dim=-1)",
        "  )",
        ")",
    ]


def test_writes_to_the_private_tables_reach_the_module():
    model = nn.Sequential(nn.ReLU(), nn.BatchNorm1d(2))
    model._modules["0"] = first = nn.Tanh()
    model[1]._buffers["running_mean"] = ad.ones(2)
    del model[1]._parameters["bias"]
    assert model[0] is first and model[1].running_mean.tolist() == [1, 1] and list(model[1]._parameters) == ["weight"]
    model.set_submodule("2", first)
    assert len(model) == 3 and model[-1] is first and repr(model).count("Tanh") == 2
    del model._modules["0"]
    assert len(model.append(nn.ReLU())) == 3 and [model[i] for i in range(3)] == list(model)
    with pytest.raises(AttributeError, match="path"):
        setattr(model, "blocks.0", first)


def test_a_placeholder_does_not_fix_the_order_of_children():
    model = nn.Sequential()
    model.last = None
    model.first, model.last = nn.ReLU(), nn.Tanh()
    assert list(model) == [model.first, model.last]


def test_extra_state_is_saved(tmp_path):
    class Vocabulary(nn.Module):
        words = ()

        def get_extra_state(self):
            return self.words

        def set_extra_state(self, words):
            self.words = words

    saved, loaded = nn.Sequential(Vocabulary()), nn.Sequential(Vocabulary())
    saved[0].words = ["a", "b"]
    nn.save(tmp_path / "run", saved)
    nn.load(tmp_path / "run", loaded)
    assert loaded[0].words == ["a", "b"] and list(saved.state_dict()) == ["0._extra_state"]


def test_loading_by_assignment_and_without_a_batch_count():
    state, model = nn.BatchNorm1d(2).type(ad.float64).state_dict(), nn.BatchNorm1d(2)
    del state["num_batches_tracked"]
    assert model.load_state_dict(state, assign=True) == ([], []) and model.weight.dtype == ad.float64
    model.bias = nn.Parameter(state["bias"])
    assert nn.init.ones_(model.bias).tolist() == [1, 1] and state["bias"].tolist() == [0, 0]


@pytest.mark.parametrize("rescale", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_rescaled_layer_can_be_copied_after_a_call(rescale):
    layer, x = rescale(nn.Linear(2, 3)), ad.ones(1, 2)
    layer(x)
    assert copy.deepcopy(layer)(x).tolist() == layer(x).tolist()


def test_a_childs_own_state_dict_is_not_skipped_silently():
    class Counter(nn.Linear):
        def state_dict(self):
            return super().state_dict() | {"count": 3}

    assert Counter(1, 1).state_dict()["count"] == 3
    with pytest.raises(TypeError, match=r"0 saves its state.*get_extra_state"):
        nn.Sequential(Counter(1, 1)).state_dict()


def test_a_shared_buffer_stays_shared_in_a_cast():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    model[1].running_mean = model[0].running_mean
    assert model.double()[0].running_mean is model[1].running_mean and model[1].running_mean.dtype == ad.float64


def test_a_compiled_step_switches_modes_and_zeroes_a_bucket():
    model, bucket = nn.Sequential(nn.Linear(1, 1, bias=False)), ad.zeros(1)
    model[0].weight.grad, model.noise = bucket.view(1, 1), [nn.Dropout(1.0)]

    @ad.compile(fullgraph=True)
    def step(x):
        model.eval().zero_grad(set_to_none=False)
        model.noise[0](model(x)).sum().backward()
        model.train()

    for value in (1.0, 2.0, 3.0):
        step(ad.tensor([value]))
        assert bucket.item() == value and model.noise[0].training


def test_a_slice_holds_only_its_layers():
    class Tower(nn.Sequential):
        def __init__(self, width=2):
            super().__init__(nn.Linear(2, width), nn.Linear(width, 5))

    plain = nn.Sequential(*Tower())
    assert Tower()[:1](ad.ones(2)).shape == ad.compile(plain)[:1](ad.ones(2)).shape == (2,)


def test_what_would_be_passed_over_raises():
    class Unsorted(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx

    with pytest.raises(NotImplementedError, match="Unsorted defines permute_hidden"):
        Unsorted(1, 1)(ad.ones(1, 1))
    with pytest.raises(TypeError, match="holds Module"):
        nn.Sequential({"activation": nn.ReLU()}).activation = ad.tanh


@ad.no_grad()
def test_a_shortcut_passes_over_no_replaced_method(monkeypatch):
    model, calls = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1), nn.ReLU()).eval(), []
    model[1]._check_input_dim = lambda input: calls.append("check")
    model(ad.ones(1, 1, 2))
    call = nn.Module.__call__
    monkeypatch.setattr(nn.Module, "__call__", lambda self, x: calls.append(self) or call(self, x))
    model(ad.ones(1, 1, 2))
    assert calls == ["check", model, model[0], model[1], "check", model[2]]


def test_casts_and_paths_reach_what_a_listing_leaves_out():
    class Agent(nn.Linear):
        def named_parameters(self, *args, **kwargs):
            return (pair for pair in super().named_parameters(*args, **kwargs) if pair[0] != "bias")

    agent = Agent(1, 1)
    agent.buffers = ["of experience"]
    assert agent.double().get_parameter("bias").dtype == ad.float64
