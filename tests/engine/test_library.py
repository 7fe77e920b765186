"""Named operators, and trees under PyTorch's names."""

import collections
import dataclasses

import numpy as np
import pytest

import autodiff as ad
from autodiff import library
from autodiff.utils import _pytree as pytree

Point = collections.namedtuple("Point", "x y")
TREE = {"b": [1, (2, None)], "a": Point(3, collections.deque([4], 2)), "c": collections.defaultdict(list, k=5)}


def test_trees_agree_with_pytorch():
    theirs = pytest.importorskip("torch.utils._pytree")
    tree = [TREE, collections.OrderedDict(z=6), collections.Counter("aa")]
    leaves, form = pytree.tree_flatten(tree)
    assert leaves == theirs.tree_leaves(tree)
    assert repr(pytree.tree_unflatten(leaves, form)) == repr(tree)
    for use in (
        lambda m: m.tree_map(lambda x, y: (x, y), {"p": 1, "q": [2]}, {"q": [[3]], "p": 4}),
        lambda m: m.tree_map_only(int, str, tree),
        lambda m: m.tree_leaves(tree, is_leaf=lambda x: isinstance(x, tuple)),
        lambda m: m.tree_map_with_path(lambda path, _: m.keystr(path), tree),
    ):
        assert repr(use(pytree)) == repr(use(theirs))


def test_trees_of_another_form_raise():
    with pytest.raises(ValueError, match="differ in form"):
        pytree.tree_map(max, {"a": 1}, {"b": 1})
    with pytest.raises(ValueError, match="2 leaves"):
        pytree.tree_unflatten([1], pytree.tree_structure([1, 2]))


def test_transforms_go_through_registered_classes():
    @dataclasses.dataclass
    class Line:
        slope: ad.Tensor
        offset: ad.Tensor = None

    pytree.register_dataclass(Line)
    try:
        found = ad.grad(lambda line: (line.slope**2).sum())(Line(ad.tensor([1.0, 2.0])))
        assert found.slope.tolist() == [2, 4] and found.offset is None
        assert ad.vmap(lambda line: Line(-line.slope))(found).slope.tolist() == [-2, -4]
    finally:
        del pytree.REGISTERED[Line]


@library.custom_op("tests::sine", mutates_args=())
def sine(x: ad.Tensor, scale: float = 2.0, *, shift: float = 0.0) -> ad.Tensor:
    return ad.from_numpy(np.asarray(scale * np.sin(x.numpy() + shift)))


def _keep(ctx, inputs, output, keyword_only_inputs):
    ctx.save_for_backward(inputs[0])
    ctx.scale, ctx.shift = inputs[1], keyword_only_inputs["shift"]


sine.register_autograd(
    lambda ctx, g: (g * ctx.scale * (ctx.saved_tensors[0] + ctx.shift).cos(), None), setup_context=_keep
)


def test_a_custom_op_has_its_registered_gradient():
    x = ad.tensor([0.3, 1.0], requires_grad=True)
    library.ops.tests.sine.default(x, shift=0.5).sum().backward()
    np.testing.assert_allclose(x.grad, 2 * np.cos([0.8, 1.5]), rtol=1e-5)
    np.testing.assert_allclose(ad.vmap(sine)(x.detach()), 2 * np.sin([0.3, 1.0]), rtol=1e-6)
    assert ad.gradcheck(sine, (x,))


def test_lists_of_tensors_and_writes():
    @library.custom_op("tests::swap", mutates_args=["count"])
    def swap(xs: list[ad.Tensor], count: ad.Tensor) -> list[ad.Tensor]:
        count += 1
        return [2 * xs[1], 3 * xs[0]]

    a, b, count = ad.ones(2, requires_grad=True), ad.ones(3, requires_grad=True), ad.zeros(1)
    with pytest.raises(RuntimeError, match="register_autograd"):
        swap([a, b], count)[0].sum().backward()
    library.register_autograd("tests::swap", lambda ctx, gs: ([3 * gs[1], 2 * gs[0]], None))
    ad.cat(swap([a, b], count)).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), count.item()) == ([3, 3], [2, 2, 2], 2)


def test_a_library_defines_by_schema():
    lib = library.Library("tests", "FRAGMENT")
    lib.define("scaled(Tensor(a!) x, int[] by=[2, 3], *, float plus=1.) -> Tensor")
    x = ad.ones(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no kernel for cpu"):
        library.ops.tests.scaled(x)
    lib.impl("scaled", lambda x, by, plus: x * by[1] + plus, "CompositeImplicitAutograd")
    (y := library.ops.tests.scaled(x)).backward()
    assert (y.item(), x.grad.item()) == (4, 3)
    library.register_autocast("tests::scaled", "cpu", ad.float16)
    with ad.autocast("cpu"):
        assert library.ops.tests.scaled(x).dtype == ad.float16
    assert not hasattr(library.ops.tests, "absent")
    assert library.ops.aten.add.Tensor(x, x).item() == 2
    with pytest.raises(OSError, match="compiled for PyTorch"):
        library.ops.load_library("somewhere/_C.so")
