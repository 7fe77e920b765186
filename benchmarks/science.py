"""Scientific programs on tapegrad, eager and compiled, beside PyTorch and `jax.jit`. `pip install jax torchdiffeq`.

Each job is written once, against what the three libraries share, and all sides must give the same numbers. Each side
has a process of its own. Name jobs on the command line to run only those.
"""

import importlib
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import harness
import numpy as np
import scipy.sparse


class Tapegrad:
    def __init__(self, compiled):
        self.lib = self.xp = importlib.import_module("autodiff")
        self.compiled, self.value_and_grad, self.array = compiled, self.lib.value_and_grad, self.lib.tensor

    def finish(self, function):
        return self.lib.compile(function, fullgraph=True) if self.compiled else function

    def scan(self, step, state, count):
        """The last state, and the stacked results, of `count` calls of `step`, which gives one of each."""
        results = []
        for _ in range(count):
            state, result = step(state)
            results.append(result)
        return state, self.xp.stack(results)

    def softplus(self, x):
        return self.lib.nn.functional.softplus(x)

    def solve_lower(self, factor, b):
        return self.lib.linalg.solve_triangular(factor, b, upper=False)

    def odeint(self, f, start, times, rates):
        return self.lib.scipy.integrate.odeint(f, start, times, (rates,), rtol=1e-8, atol=1e-8)

    def cg(self, matrix, values, b):
        sparse = self.lib.sparse_csr_tensor(matrix.indptr, matrix.indices, values, matrix.shape)
        return self.lib.scipy.sparse.linalg.cg(sparse, b, rtol=1e-8)[0]

    def multiplier(self, matrix):
        return self.lib.sparse.from_scipy(matrix).matmul


class PyTorch(Tapegrad):
    def __init__(self):
        warnings.simplefilter("ignore")  # that its sparse tensors are in beta
        self.lib = self.xp = importlib.import_module("torch")
        self.compiled, self.array = False, self.lib.tensor

    def value_and_grad(self, function):
        def both(x):
            value = function(x := x.detach().requires_grad_())
            return value.detach(), self.lib.autograd.grad(value, x)[0]

        return both

    def odeint(self, f, start, times, rates):
        solve = importlib.import_module("torchdiffeq").odeint
        return solve(lambda t, y: f(y, t, rates), start, times, rtol=1e-8, atol=1e-8)

    def cg(self, matrix, values, b):
        """PyTorch has no sparse solver on the CPU, so this is the usual loop, with its adjoint."""
        torch, rows, columns = self.lib, *map(self.lib.from_numpy, matrix.tocoo().coords)
        sparse = torch.sparse_csr_tensor(torch.from_numpy(matrix.indptr), columns, values.detach(), matrix.shape)

        def solve(b):
            x, residual, direction, size = torch.zeros_like(b), b.clone(), b.clone(), float(b @ b)
            enough = 1e-16 * size
            while size > enough:
                product = sparse @ direction
                step = size / float(direction @ product)
                x.add_(direction, alpha=step)
                residual.sub_(product, alpha=step)
                size, before = float(residual @ residual), size
                torch.add(residual, direction, alpha=size / before, out=direction)
            return x

        class Solve(torch.autograd.Function):
            @staticmethod
            def forward(ctx, values):
                ctx.save_for_backward(x := solve(b))
                return x

            @staticmethod
            def backward(ctx, g):
                return -solve(g)[rows] * ctx.saved_tensors[0][columns]

        return Solve.apply(values)

    def multiplier(self, matrix):
        """Compressed rows are its faster layout."""
        return self.lib.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape).matmul


class Jax:
    def __init__(self):
        self.lib = importlib.import_module("jax")
        self.lib.config.update("jax_enable_x64", True)
        self.xp, self.sparse = self.lib.numpy, importlib.import_module("jax.experimental.sparse")
        self.array, self.softplus = self.xp.asarray, self.lib.nn.softplus
        self.value_and_grad, self.finish = self.lib.value_and_grad, self.lib.jit

    def scan(self, step, state, count):
        return self.lib.lax.scan(lambda state, _: step(state), state, length=count)

    def solve_lower(self, factor, b):
        return self.lib.scipy.linalg.solve_triangular(factor, b, lower=True)

    def odeint(self, f, start, times, rates):
        return importlib.import_module("jax.experimental.ode").odeint(f, start, times, rates, rtol=1e-8, atol=1e-8)

    def cg(self, matrix, values, b):
        """Coordinates are its faster layout for a vector, and compressed rows for a matrix."""
        indices = self.array(np.column_stack(matrix.tocoo().coords))
        sparse = self.sparse.BCOO((values, indices), shape=matrix.shape, indices_sorted=True, unique_indices=True)
        return self.lib.scipy.sparse.linalg.cg(lambda x: sparse @ x, b, tol=1e-8)[0]

    def multiplier(self, matrix):
        return self.sparse.BCSR.from_scipy_sparse(matrix).__matmul__


def predation(prey, predators, rates):
    meetings = prey * predators
    return rates[0] * prey - rates[1] * meetings, rates[2] * meetings - rates[3] * predators


def ode_fit(side, rng):
    """The misfit of 64 Lotka-Volterra runs, by 40 steps of RK4, and its gradient"""
    starts, observed = side.array(rng.uniform(0.5, 2, (2, 64))), side.array(rng.uniform(0.5, 2, (40, 64)))

    def misfit(rates):
        rates, h = list(rates), 0.1

        def step(state):
            slopes = [predation(*state, rates)]
            for part in (h / 2, h / 2, h):
                slopes.append(predation(*(y + part * k for y, k in zip(state, slopes[-1], strict=True)), rates))
            state = tuple(y + h / 6 * (a + 2 * (b + c) + d) for y, a, b, c, d in zip(state, *slopes, strict=True))
            return state, state[0]

        return ((side.scan(step, (starts[0], starts[1]), 40)[1] - observed) ** 2).mean()

    return side.value_and_grad(misfit), np.array([1.1, 0.9, 0.8, 1.2])


def odeint_fit(side, rng):
    """The same for one run, by an adaptive solver"""
    if getattr(side, "compiled", False):
        return None
    start, times, observed = map(side.array, (np.array([2.0, 1]), np.linspace(0, 4, 41), rng.uniform(0.5, 2, (41, 2))))

    def slopes(y, t, rates):
        return side.xp.stack(predation(y[0], y[1], rates))

    def misfit(rates):
        return ((side.odeint(slopes, start, times, rates) - observed) ** 2).mean()

    return side.value_and_grad(misfit), np.array([1.1, 0.9, 0.8, 1.2])


def hmc(side, rng):
    """10 leapfrog steps for a logistic regression of 2,000 cases, with intercepts and slopes for 50 groups"""
    groups, x = side.array(rng.integers(50, size=2000)), side.array(rng.standard_normal(2000))
    outcomes, kick = side.array(rng.integers(2, size=2000).astype(float)), side.array(rng.standard_normal(104))

    @side.value_and_grad
    def energy(q):
        intercepts, slopes = q[0] + side.xp.exp(q[1]) * q[4:54], q[2] + side.xp.exp(q[3]) * q[54:]
        logits = intercepts[groups] + slopes[groups] * x
        return (side.softplus(logits) - outcomes * logits).sum() + (q * q).sum() / 2

    def leapfrog(state):
        q, p = state[0] + 0.005 * state[1], state[1]
        value, gradient = energy(q)
        p = p - 0.01 * gradient
        return (q + 0.005 * p, p), value

    def trajectory(q):
        (q, _), energies = side.scan(leapfrog, (q, kick), 10)
        return energies, q

    return trajectory, rng.standard_normal(104) / 4


def gaussian_process(side, rng):
    """The marginal likelihood of 400 points, and its gradient (LAPACK)"""
    points = rng.standard_normal((400, 3))
    x, y, identity = map(side.array, (points, np.sin(points.sum(1, keepdims=True)), np.eye(400)))

    def cost(logs):
        scaled = x * side.xp.exp(-logs[:3])
        squares = (scaled * scaled).sum(1) / 2
        covariance = side.xp.exp(logs[3] + scaled @ scaled.T - squares[:, None] - squares)
        factor = side.xp.linalg.cholesky(covariance + side.xp.exp(logs[4]) * identity)
        return (side.solve_lower(factor, y) ** 2).sum() / 2 + side.xp.log(factor.diagonal()).sum()

    return side.value_and_grad(cost), np.array([0.1, 0.2, 0.3, 0, -3])


def poisson(side, rng):
    """Poisson's equation on a 96 × 96 grid by conjugate gradients, and the gradient for a coefficient at each point"""
    line, identity = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(96, 96)), scipy.sparse.eye(96)
    matrix = (scipy.sparse.kron(line, identity) + scipy.sparse.kron(identity, line)).tocsr()
    matrix.eliminate_zeros()
    ends, others = (side.array(index.astype(np.int64)) for index in matrix.tocoo().coords)
    weights, source, target = map(side.array, (matrix.data, rng.standard_normal(96**2), rng.standard_normal(96**2)))

    def misfit(logs):
        scales = side.xp.exp(logs)
        return ((side.cg(matrix, weights * scales[ends] * scales[others], source) - target) ** 2).mean()

    return side.value_and_grad(misfit), rng.standard_normal(96**2) / 10


def graph_convolution(side, rng):
    """A float32 product of 20,000 nodes, 200,000 edges and 32 features, and its gradient"""
    edges = rng.integers(20_000, size=(2, 200_000), dtype=np.int32)
    times = side.multiplier(scipy.sparse.csr_array((rng.random(200_000, np.float32), tuple(edges)), (20_000,) * 2))
    return side.value_and_grad(lambda x: (times(x) ** 2).mean()), rng.standard_normal((20_000, 32), np.float32)


JOBS = {job.__name__: job for job in (ode_fit, odeint_fit, hmc, gaussian_process, poisson, graph_convolution)}
SIDES = {"eager": lambda: Tapegrad(False), "compiled": lambda: Tapegrad(True), "PyTorch": PyTorch, "JAX": Jax}


def measure(side_name, names):
    """For each job that a side can do, its seconds and its results."""
    side, found = SIDES[side_name](), {}
    for name in names:
        if job := JOBS[name](side, np.random.default_rng(0)):
            function, x = side.finish(job[0]), side.array(job[1])

            def call(function=function, x=x):
                return [np.asarray(result) for result in function(x)]

            results = call()
            found[name] = min(harness.median_seconds(call, 0.3) for _ in range(2)), results
    return found


if __name__ == "__main__":
    os.environ.update(harness.KEEP_MEMORY, TF_CPP_MIN_LOG_LEVEL="3")
    names, found = sys.argv[1:] or list(JOBS), {}
    for side_name in SIDES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[side_name] = process.submit(measure, side_name, names).result()
    print("| Job | Eager, ms | Compiled, ms | PyTorch, ms | JAX, ms | Speed-up over the faster rival |")
    print("|---|---|---|---|---|---|")
    for name in names:
        sides = {side: results[name] for side, results in found.items() if name in results}
        for side, (_, results) in sides.items():
            for ours, theirs in zip(results, sides["PyTorch"][1], strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), err_msg=f"{name}, {side}")
        cells = " | ".join(f"{sides[side][0] * 1e3:.3g}" if side in sides else "–" for side in SIDES)
        speedup = min(sides["PyTorch"][0], sides["JAX"][0]) / sides.get("compiled", sides["eager"])[0]
        print(f"| {JOBS[name].__doc__} | {cells} | {speedup:.2g}× |")
