"""Fused loops and planned memory give the eager values."""

import pytest

import autodiff as ad
import nn
from autodiff.kernels.draft import Draft
from tests.compiler.replays import whole


def test_explain_shows_fusion_and_no_dead_work():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()
    compiled = whole(ad.no_grad()(lambda x: (x.exp(), (model(x) + 1).relu())[1]))
    compiled(ad.ones(2, 2, 3, 3))
    steps = compiled.explain()
    assert "exp" not in steps and "python" not in steps and "fused_conv" in steps and "add + relu" in steps


def _rearranged(x, y):
    """Copies that a replay may leave out, beside writes that must then stay apart."""
    a, b = x.detach().exp(), y.sin()
    both, again = ad.cat([a, b, a]), ad.stack([b, a[:8].repeat(2, 1)]).clone()
    a.mul_(2)
    first = both[16:32].clone()
    both.add_(1)
    left, right = (x * y).chunk(2, 1)
    (slope,) = ad.autograd.grad((left.tanh() * right.sigmoid()).sum() + (x[:10] * x[6:]).sum(), x)
    return both.detach(), again.detach(), first.detach(), a.detach(), slope


def test_pieces_made_in_place_keep_their_values():
    compiled = ad.compile(_rearranged, fullgraph=True)
    for _ in range(2):
        x, y = ad.randn(16, 32, requires_grad=True), ad.randn(16, 32)
        ad.testing.assert_close(compiled(x, y), _rearranged(x, y))


def test_a_loop_over_short_rows_has_scratch_space_of_its_own():
    def function(x, first, bias, second):
        return (x @ first + bias) @ second

    inputs = ad.randn(2048, 8), ad.randn(8, 3), ad.randn(3), ad.randn(3, 4)
    ad.testing.assert_close(whole(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("length", [1, 40])
def test_a_fused_cast_computes_in_its_new_dtype(length):
    def function(x, mask):
        ones, wide = mask.double(), x.double()
        return ones + ones, (x > 0).float() - (x < 0).float(), wide * wide

    x, mask = -ad.rand(length), ad.ones(length, dtype=ad.bool)
    assert [y.tolist() for y in whole(function)(x, mask)] == [y.tolist() for y in function(x, mask)]


@pytest.mark.parametrize("error", [ZeroDivisionError, TypeError])
def test_a_broken_planner_is_not_taken_for_an_op_that_needs_python(error, monkeypatch):
    def broken(*args):
        raise error("in the planner")

    monkeypatch.setattr(Draft, "defer", broken)
    with pytest.raises(error, match="in the planner"):
        ad.compile(lambda x: x * 2)(ad.ones(3))


def test_bad_input_gets_its_usual_error_although_a_planner_sees_it_first():
    with pytest.raises(ValueError, match=r"add: shapes .* do not broadcast"):
        ad.compile(lambda x: x + x[1:])(ad.ones(3))
