"""Inner names around modules that peft, sentence-transformers and hand-written layers import."""

import pytest

pytestmark = pytest.mark.aliased


def test_printing_options_for_a_block():
    import torch

    with torch._tensor_str.printoptions(precision=1):
        assert "0.3]" in repr(torch.tensor([1 / 3]))
    assert "0.3333]" in repr(torch.tensor([1 / 3]))


def test_replaying_random_draws():
    import torch
    from torch.utils.checkpoint import get_device_states, set_device_states

    own, others = torch.get_rng_state(), get_device_states(torch.ones(1))
    first = torch.rand(3)
    torch.set_rng_state(own)
    set_device_states(*others)
    assert torch.rand(3).equal(first)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_finding_the_hook_of_weight_norm():
    import torch
    from torch.nn.utils.weight_norm import WeightNorm

    (hook,) = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))._forward_pre_hooks.values()
    assert isinstance(hook, WeightNorm) and hook.name == "weight"


def test_small_helpers():
    import torch
    from torch.nn.modules.module import _addindent
    from torch.nn.modules.utils import _reverse_repeat_tuple

    assert _addindent("a\nb", 2) == "a\n  b" and _reverse_repeat_tuple((1, 2), 2) == (2, 2, 1, 1)
    assert torch.linalg.svd(2 * torch.eye(2), driver=None).S.tolist() == [2, 2]
