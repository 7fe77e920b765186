"""Sparse tensors, against PyTorch's and against dense arithmetic."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import autodiff as ad
import nn
import optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:torch.sparse")
INDICES = [[2, 0, 3, 0, 2, 3], [1, 2, 0, 0, 1, 2]]
rng = np.random.default_rng(0)
VALUES, X, D = rng.standard_normal(6), rng.standard_normal((3, 5)), rng.standard_normal((4, 3))


def matrix(lib=ad, values=VALUES):
    return lib.sparse_coo_tensor(INDICES, lib.as_tensor(values), (4, 3))


def densely(result):
    return np.array(result.detach().to_dense().tolist())


# Each is evaluated with `a` sparse, and with x (3, 5) and d (4, 3) dense. PyTorch has gradients for the first lot.
DIFFERENTIABLE = """
    lib.sparse.mm(a, x); lib.spmm(a, x); lib.mm(a, x); a @ x; a.t() @ d; lib.sparse.addmm(d @ x, a, x, beta=2, alpha=3)
    a.to_dense(); a.coalesce().values(); a * 2; 2 * a; a / 4; -a; d + a; d - a; a + a * 3; a.transpose(0, 1)
    lib.sparse.sum(a); lib.sparse.sum(a, 0); lib.sparse.sum(a, [1]); lib.sparse.sum(a, (0, 1))
    lib.sparse.softmax(a, 1); lib.sparse.log_softmax(a, 0); lib.sparse.mm(a, a.t()); (d * (d > 0)).to_sparse()
    a.coalesce().to_sparse_csr() @ x; a.clone(); a.float(); d.sparse_mask(a.coalesce())
"""
OTHERS = """
    x.T @ a.t(); a @ x[:, 0]; lib.mv(a, x[:, 0]); a * d; d * a; a * d[0]; a * a; a.pow(2); a.abs().sqrt(); lib.tanh(a)
    a.coalesce().indices(); a._indices(); a._values(); a.sum(); a.sum(1); lib.sum(a, dim=0); a.T; lib.t(a); a.norm()
    a.to_sparse_csr().crow_indices(); a.to_sparse_csr().col_indices(); a.to_sparse_csr().values(); a[2]; a[2, 1]
    a.to_sparse_csc().ccol_indices(); a.to_sparse_csc().values(); a.to_sparse_csr().t(); a.to_sparse_csr().t() @ d
    a.index_select(0, lib.tensor([3, 0, 3])); lib.cat([a, a], 1); lib.stack([a, a]); a.unsqueeze(1); lib.zeros_like(a)
    lib.bmm(lib.stack([a, a * 2]), lib.stack([x, -x])); a.clone().mul_(2); a.clone().add_(a.t().t()); d.clone().add_(a)
    d.to_sparse(1); d.to_sparse(1).values(); lib.sparse.sum(d.to_sparse(1), 1); lib.sparse.softmax(d.to_sparse(1), 1)
    lib.sparse.mm(a.to_sparse_csr(), x, "mean"); lib.sparse.mm(a.to_sparse_csr(), x, "amax"); a.to(lib.float32)
    lib.sparse.sampled_addmm(a.to_sparse_csr(), d @ x, x.T, alpha=2); lib.nn.functional.linear(a, x.T, x[0])
    lib.sparse.DoubleTensor(a._indices(), a._values(), lib.Size([5, 5])); lib.sparse_coo_tensor(size=(2, 3))
    lib.sparse_csr_tensor([0, 2, 2, 3], [0, 2, 1], [1.0, 2, 3]); lib.sparse_csc_tensor([0, 2, 3], [0, 2, 1], [1, 2, 3])
    lib.sparse_coo_tensor([[0, 1]], [[1, 2], [3, 4]]); (a * 9).long().coalesce() @ (x * 9).long(); d.to_sparse_csr()
    a.clone().__imul__(2); a.clone().__itruediv__(2); a.clone().__isub__(a * 3); a**2; abs(a)
    lib._convert_indices_from_coo_to_csr(a.coalesce().indices()[0], 5); a.coalesce()._coalesced_(False).coalesce()
    lib._convert_indices_from_csr_to_coo(lib.tensor([0, 2, 2, 3]), lib.tensor([0, 2, 1]), transpose=True)
"""


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE) + expressions(OTHERS))
def test_against_pytorch(torch, expression):
    found, tracked = [], expression in expressions(DIFFERENTIABLE)
    for lib in (ad, torch):
        inputs = values, x, d = [lib.tensor(array, requires_grad=tracked) for array in (VALUES, X, D)]
        result = eval(expression, {"lib": lib, "a": matrix(lib, values), "x": x, "d": d})
        if tracked:
            (result.to_dense() + 1).sin().sum().backward()
        gradients = [0 if tensor.grad is None else densely(tensor.grad) for tensor in inputs]
        found.append([(str(result.layout), str(result.dtype).split(".")[-1]), densely(result), *gradients])
    assert found[0][0] == found[1][0] and found[0][1].shape == found[1][1].shape
    for ours, theirs in zip(found[0][1:], found[1][1:], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12)


def test_a_sparse_leaf_has_a_sparse_gradient():
    a = matrix().requires_grad_()
    (a @ ad.tensor(X)).sum().backward()
    assert a.grad.is_sparse and a.is_leaf
    np.testing.assert_allclose(densely(a.grad), X.sum(1) * (densely(a) != 0))
    with pytest.raises(NotImplementedError, match="sparse"):
        optim.SGD([a], lr=0.1).step()


def test_a_tensor_follows_its_values_but_not_its_indices():
    indices, values = ad.tensor(INDICES), nn.Parameter(ad.tensor(VALUES))
    a, optimizer = ad.sparse_coo_tensor(indices, values, (4, 3)), optim.SGD([values], lr=1)
    indices[0, 0] = 10**9
    for _ in range(2):
        optimizer.zero_grad()
        (a @ ad.ones(3).double()).sum().backward()
        optimizer.step()
    np.testing.assert_allclose(densely(a), densely(matrix(values=VALUES - 2)))
    with pytest.raises(RuntimeError, match="read-only"):
        a._indices()[0, 0] = 10**9


@pytest.mark.parametrize(
    "expression",
    expressions("""
        a.exp(); ad.cos(a); a + 1; a.numpy(); np.asarray(a); a.tolist(); a.reshape(-1); a[:, 0]; a.mean(); a > 0; 1 / a
        nn.functional.dropout(a); ad.linalg.svd(a); nn.LayerNorm(3)(a); a.pow(0); ad.cat([a, a.to_dense()]); a.real
        ad.grad(lambda a: a.sum())(a); ad.tensor(a); np.cos(a); a.softmax(0); ad.vmap(ad.sin)(a); a.item()
    """),
)
def test_nothing_densifies_silently(expression):
    with pytest.raises(NotImplementedError, match=r"to_dense\(\)"):
        eval(expression, globals(), {"a": matrix()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ad.sparse_coo_tensor([[0], [3]], [1.0], (3, 3), check_invariants=False), "index 3 is out of range"),
        (lambda: ad.sparse_coo_tensor([[-1], [0]], [1.0], (3, 3)), "index -1"),
        (lambda: ad.sparse_coo_tensor([[0.5], [0]], [1.0]), "whole numbers"),
        (lambda: ad.sparse_coo_tensor([[0], [0]], [1.0, 2.0]), "expected indices"),
        (lambda: ad.sparse_coo_tensor([[0], [0]], [1.0], (3,)), "does not fit"),
        (lambda: ad.sparse_coo_tensor([[1, 0]], [1, 2], is_coalesced=True), "out of order"),
        (lambda: ad.sparse_csr_tensor([0, 2, 1], [0], [1.0]), "must rise"),
        (lambda: ad.sparse_csr_tensor([0, 1], [5], [1.0], (1, 3)), "index 5"),
        (lambda: ad.sparse_csr_tensor([0, 1], [0], [1.0], (2, 3)), "needs 3"),
        (lambda: matrix() @ ad.ones(4, 2), "cannot be multiplied"),
        (lambda: matrix().values(), "coalesce"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


def test_memory_follows_the_entries():
    n = 200_000
    indices, values = rng.integers(n, size=(2, 1000)), ad.randn(1000, dtype=ad.float64, requires_grad=True)

    def step():
        scale = ad.ones(n, 1, dtype=ad.float64, requires_grad=True)
        a = ad.sparse.softmax(ad.sparse_coo_tensor(indices, values, (n, n)) * scale, 1)
        ((a @ a.t() + a) @ scale).square().sum().backward()

    step()
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < 100 * n
    finally:
        tracemalloc.stop()


class Convolution(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.layer = nn.Linear(3, 2)

    def forward(self, features):
        return self.adjacency.t() @ self.layer(features)


@pytest.mark.parametrize("layout", [ad.sparse_coo, ad.sparse_csr, ad.sparse_csc])
def test_as_a_buffer_and_in_files(layout, tmp_path):
    model, other = (Convolution(a.to_sparse(layout=layout)).float() for a in (matrix(), ad.eye(4, 3)))
    expected = densely(model.adjacency).T @ model.layer(ad.tensor(D)).detach().numpy()
    ad.save(model.state_dict(), tmp_path / "model")
    other.load_state_dict(ad.load(tmp_path / "model"))
    for same in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same.adjacency.layout is layout and same.adjacency.dtype == ad.float32
        np.testing.assert_allclose(densely(same(ad.tensor(D).to_sparse())), expected, rtol=1e-5)
    assert f"nnz={model.adjacency._nnz()}, layout={layout}" in repr(model.adjacency)


@pytest.mark.parametrize("method", ["to_sparse", "coalesce", "to_sparse_csr", "to_sparse_csc"])
def test_pytorchs_files(torch, method):
    from autodiff.serialization.pickles.writing import write

    torch.save(theirs := getattr(matrix(torch), method)(), file := io.BytesIO())
    ours = ad.load(io.BytesIO(file.getvalue()))
    write(file := io.BytesIO(), ours, pickle, 2, False)
    for tensor in (ours, torch.load(io.BytesIO(file.getvalue()))):
        assert str(tensor.layout) == str(theirs.layout) and tensor._nnz() == theirs._nnz()
        np.testing.assert_array_equal(densely(tensor), densely(theirs))


def test_compiled_functions_follow_their_sparse_tensors():
    model, x = Convolution(matrix().float()), ad.tensor(D).float()
    compiled = ad.compile(lambda x, a: model(x).sum() + (a @ x.T).sum(), fullgraph=True)
    for a in (matrix().float(), matrix(values=2 * VALUES).float(), ad.eye(4, 3).to_sparse()):
        model.adjacency.mul_(2)
        for _ in range(2):
            assert compiled(x, a).item() == pytest.approx((model(x).sum() + (a @ x.T).sum()).item(), rel=1e-5)
            model.adjacency = model.adjacency * 3
    doubled = ad.compile(lambda a: a * 2)
    with pytest.warns(UserWarning, match="uncompiled"):
        np.testing.assert_allclose(densely(doubled(matrix())), 2 * densely(matrix()))


def test_a_function_may_take_and_save_sparse_tensors():
    class Product(ad.autograd.Function):
        @staticmethod
        def forward(ctx, a, x):
            ctx.save_for_backward(a * 1)
            return a @ x

        @staticmethod
        def backward(ctx, g):
            return None, ctx.saved_tensors[0].t() @ g

    x = ad.tensor(X, requires_grad=True)
    for product in (Product.apply, lambda a, x: ad.checkpoint(ad.mm, a, x)):
        (gradient,) = ad.autograd.grad(product(matrix(), x).sum(), x)
        np.testing.assert_allclose(gradient.numpy(), densely(matrix()).T @ np.ones((4, 5)))


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "coo_matrix", "dia_array", "lil_matrix"])
def test_scipys_matrices_multiply_tensors(kind):
    a, dense = getattr(scipy.sparse, kind)(densely(matrix())), densely(matrix())
    assert isinstance(a @ ad.tensor(X), ad.Tensor)
    np.testing.assert_allclose(ad.jacobian(lambda x: a @ x)(X[:, 0]), dense)
    np.testing.assert_allclose(ad.jacfwd(lambda x: x @ a)(D[:, 0]), dense.T)
    np.testing.assert_allclose(ad.grad(lambda x: ((a @ x) ** 2).sum())(X), 2 * dense.T @ dense @ X)
    np.testing.assert_allclose(densely(ad.sparse.from_scipy(a)), dense)
