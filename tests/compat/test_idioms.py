"""Short expressions in the styles of public programs, old and new. Each must give what it gives on PyTorch."""

import pytest

from tests.libraries.harness import compare

IDIOMS = [
    # Factors before the tensors, as optimizers had them for years.
    "x.add(2, x), torch.add(x, 2, x), x.clone().sub_(w[0].detach(), x), x.clone().add_(-0.1, x)",
    "x.clone().addcmul_(0.5, x, x), x.clone().addcdiv_(-2, x, x + 1), torch.addcmul(x, 3, x, x)",
    "torch.addmm(3, x, 2, x, torch.eye(3)), x.clone().addmm_(3, -2, x, torch.eye(3)), x.addmm(2, x, torch.eye(3))",
    # The older constructors.
    "torch.FloatTensor(x.size()).shape, x.new(x.shape).shape, torch.Tensor(x.shape[1:]).shape, torch.Tensor((2, 3))",
    "torch.autograd.grad(torch.Tensor(w * 2).sum() + torch.FloatTensor(w * 3).sum(), w)",
    "(a := np.ones(2, np.float32)), torch.Tensor(a).mul_(2), torch.FloatTensor(a).add_(1), torch.Tensor(x).neg_(), x",
    "(a := np.ones(2)), torch.Tensor(a).mul_(2), torch.LongTensor(a), torch.autograd.Variable(x, volatile=True)",
    # Lists of tensors and of NumPy's numbers.
    "torch.tensor([x[0, :1], x[1, :1]]), torch.Tensor([w[:1], w[1:2]]), torch.LongTensor([[i[:1]], [i[1:2]]])",
    "[torch.tensor(row) for row in ([x[0, 1], 1], [i[1], 1.5], [np.float32(1), 2.0], [1, np.float64(2)], [i[1], 2])]",
    "torch.tensor([np.ones(2, np.float32), [1.0, 2.0]]), torch.tensor([x.numpy(), x.numpy()]), torch.tensor([[], []])",
    # Masks from before there was a bool.
    "torch.where((x > 1).byte(), x, -x), (x > 1).byte().any(), (x > 1).byte().all(1)",
    # A second derivative through a ReLU.
    "torch.autograd.grad(torch.autograd.grad((v * w).relu().sum(), v, create_graph=True)[0].sum(), v)",
    "torch.autograd.grad((w * v).sum(), {'w': w, 'v': v}.values()), torch.autograd.grad((w * v).sum(), iter([v]))",
    "torch.testing.assert_allclose(x.double() * 1.00005, x), torch.testing.assert_allclose(x / 0, x / 0, 0, 0)",
    "torch.nn.grad.conv1d_input((1, 2, 5), x.view(1, 2, 3), w[None, None], 2, padding=1)",
    "torch.nn.grad.conv2d_weight(x[None, None], (1, 1, 2, 1), w[None, None, None].detach())",
    "torch.utils.checkpoint.checkpoint(torch.sin, w, use_reentrant=False, determinism_check='none', debug=False)",
    "[y.is_leaf and y.requires_grad for y in torch.utils.checkpoint.detach_variable((w * 2, x))]",
    "x.device == 'cpu', x.device == torch.device('cpu'), torch.manual_seed(1.0).initial_seed()",
    "w.sum().backward(), delattr(w, 'grad'), w.grad",
    "[str(torch.tensor(row)) for row in (0.5, [1.5, -20.0], [1e-5, 1.0], [1.0, 0.0, np.nan], [True], [2.0, 3e4])]",
    "str(x / 7), str(x.double() * 100), str(torch.eye(2).half())",
    "torch._utils._unflatten_dense_tensors(torch._utils._flatten_dense_tensors([x, w]), [w, x])",
    "(d := {'net.a': 1, 'b': 2}), torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(d, 'net.'), list(d)",
    "isinstance(torch.nn.Dropout2d(), torch.nn.modules.dropout._DropoutNd)",
    "torch.nn.parallel.DataParallel(torch.nn.ReLU())(x)",
]


def value(source):
    import numpy as np
    import torch.utils.checkpoint

    w, v = (torch.tensor([1.0, -2.0, 3.0], requires_grad=True) for _ in range(2))
    x, i = torch.arange(6.0).view(2, 3), torch.tensor([0, 1, 1])
    return eval(source, {"torch": torch, "np": np, "x": x, "w": w, "v": v, "i": i})


@pytest.mark.parametrize("source", IDIOMS, ids=range(len(IDIOMS)))
def test_idiom(source):
    compare(value, source, tolerance=1e-6)


def test_a_size_is_a_shape_natively_too():
    import autodiff as ad

    size = ad.ones(2, 3).size()
    assert ad.Tensor(size).shape == ad.LongTensor(size).shape == ad.ones(1).new(size).shape == (2, 3)


@pytest.mark.parametrize("call", [lambda x: x.add(1, 2, x), lambda x: x.add(2, x, alpha=3)])
def test_too_many_factors(call):
    import autodiff as ad

    with pytest.raises(TypeError):
        call(ad.ones(2))


@pytest.mark.aliased
def test_older_methods():
    import torch

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]).double().cpu()
    assert packed.data.dtype == torch.float64 and packed.batch_sizes.dtype == torch.int64 and not packed.is_cuda
    x = torch.arange(4.0)
    assert x.resize(2, 2).resize_as(x[None]).__div__(2).tolist() == [[0, 0.5, 1, 1.5]]


@pytest.mark.aliased
def test_the_gradient_of_ctc_takes_a_softmax_for_granted():
    import torch

    scores = torch.tensor([[[0.5, -1.0]], [[2.0, 3.0]]], requires_grad=True)
    loss = torch.nn.functional.ctc_loss(scores, torch.tensor([[1]]), [1], [1])
    loss.backward()
    assert loss.item() == 1
    torch.testing.assert_close(scores.grad, torch.stack([scores[0].exp() - torch.tensor([0, 1]), torch.zeros(1, 2)]))


@pytest.mark.aliased
def test_any_iterable_of_inputs_has_gradients():
    import torch

    weights = torch.nn.ParameterList([torch.ones(1), torch.ones(2)])
    assert [g.tolist() for g in torch.autograd.grad((weights[0] * weights[1]).sum(), weights)] == [[2], [1, 1]]


@pytest.mark.aliased
def test_one_singular_system_spoils_only_its_own_solution():
    import torch

    matrices = torch.stack([2 * torch.eye(2), torch.zeros(2, 2), torch.eye(2)])
    for count in 2, 3:
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrices[:count])
        solved = torch.linalg.lu_solve(factors, pivots, torch.ones(count, 2, 1))
        assert solved[0].tolist() == [[0.5], [0.5]] and not solved[1].isfinite().any()


@pytest.mark.aliased
def test_assert_close_can_compare_strides():
    import torch

    x = torch.ones(2, 2)
    torch.testing.assert_close(x, x.T, check_stride=False, check_layout=True)
    with pytest.raises(AssertionError, match="stride"):
        torch.testing.assert_close(x, x.T, check_stride=True)


@pytest.mark.aliased
def test_an_unknown_profile_of_printing_is_passed_over():
    import torch

    torch.set_printoptions(precision=2, profile="long")
    try:
        assert str(torch.tensor([0.125, 1.5])) == "tensor([0.12, 1.50])"
    finally:
        torch.set_printoptions(profile="default")


@pytest.mark.aliased
def test_a_sequence_beside_a_tensor_keeps_pythons_meaning():
    import torch

    count, row, items = torch.tensor(2), torch.tensor([1, 2]), [0]
    for _ in range(200):  # long enough for a call to be recorded
        assert ([7] * count, count * (7,), "s" * (count > 1), [7] * (count - 2)) == ([7, 7], (7, 7), "s", [])
    items += row
    assert type(items) is list and [int(item) for item in items] == [0, 1, 2]
    assert (row == [1, 2]) is False and (row != []) is True
    torch.utils.deterministic.fill_uninitialized_memory = False


@pytest.mark.aliased
def test_a_shallow_copy_shares_memory():
    import copy

    import torch

    for x in torch.ones(2), torch.nn.Parameter(torch.ones(2)):
        x.note = "kept"
        twin = copy.copy(x)
        twin.data.add_(1)
        assert (x.tolist(), type(twin), twin.requires_grad, twin.note) == ([2, 2], type(x), x.requires_grad, "kept")
    assert copy.copy(torch.eye(2).to_sparse()).to_dense().tolist() == [[1, 0], [0, 1]]
