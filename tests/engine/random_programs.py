"""Random programs of ops that can fuse, for either library."""

import numpy as np

# Just large enough to be deferred.
SHAPE = 2, 16, 8, 16


class Program:
    """Random steps on a few variables, in either library. `seen` gets all that the steps can observe."""

    def __init__(self, lib, seed, dtype=np.float32, device="cpu", activations=("relu", "silu")):
        self.lib, self.F, self.rng, self.seen = lib, lib.nn.functional, np.random.default_rng(seed), []
        self.dtype, self.device, self.activations = dtype, device, activations
        self.images = [self.tensor(*SHAPE).requires_grad_() for _ in range(2)]
        self.filters, self.matrix = (self.tensor(*shape, scale=0.1) for shape in ((16, 16, 3, 3), (16, 16)))
        self.weight, self.bias, self.mean, self.variance = (abs(self.tensor(16)) + 0.5 for _ in range(4))
        self.leaves = [*self.images, *(x.requires_grad_() for x in (self.filters, self.matrix, self.weight, self.bias))]
        self.variables, self.retained = [self.images[i % 2] * 1 for i in range(3)], []

    def tensor(self, *shape, scale=1.0):
        return self.lib.tensor((scale * self.rng.standard_normal(shape)).astype(self.dtype), device=self.device)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def see(self, x):
        self.seen.append(None if x is None else np.array(x.detach().cpu().numpy()))

    def head(self, x):
        F, norm = self.F, (self.mean, self.variance, self.weight, self.bias)
        return self.pick(
            [
                lambda: F.conv2d(x, self.filters, self.pick([None, self.bias]), padding=1),
                lambda: F.batch_norm(F.conv2d(x, self.filters, padding=1), *norm),
                lambda: F.relu(F.conv2d(x, self.filters, padding=1)),
                lambda: F.linear(x, self.matrix, self.pick([None, self.bias])),
                lambda: F.batch_norm(x, *norm, training=True),
                lambda: F.batch_norm(x, *norm),
                lambda: F.group_norm(x, 4, self.weight, self.bias),
            ]
        )()

    def follow(self, x):
        other, activation = self.pick(self.variables), getattr(self.F, self.pick(self.activations))
        return self.pick(
            [
                lambda: activation(x),
                lambda: activation(x + other),
                lambda: other + x,
                lambda: self.F.max_pool2d(x, 3, 1, 1),
                lambda: x + self.head(other),
                lambda: x + self.pick([self.bias, self.bias[:, None, None]]),
                lambda: self.F.batch_norm(x, self.mean, self.variance),
            ]
        )()

    def look(self, x):
        """What reads a variable, watches its gradient, or takes an alias of it."""
        kind = self.rng.integers(4)
        if kind == 0 or not self.lib.is_grad_enabled():
            self.see(x)
        elif kind == 1:
            x.register_hook(lambda g: self.see(g) or 2 * g)
        elif kind == 2:
            x.retain_grad()
            self.retained.append(x)
        else:
            self.variables[self.rng.integers(3)] = x.transpose(1, 3)

    def write(self, x):
        other, state = self.pick(self.variables), self.pick([self.filters, self.matrix, self.weight, self.mean, x])
        kind = self.rng.integers(4)
        if kind == 0:
            x += other
        elif kind == 1:
            self.F.relu(x, inplace=True)
        elif kind == 2:
            x[0] = 0.5
        else:
            state.detach().mul_(0.5)

    def run(self, grad, writes=True):
        with self.lib.set_grad_enabled(grad):
            for _ in range(12):
                kind, source, target = self.rng.random(), *self.rng.integers(3, size=2)
                if kind < 0.75:
                    target = self.pick([source, source, target])
                    self.variables[target] = (self.head if kind < 0.3 else self.follow)(self.variables[source])
                    if kind < 0.2:
                        self.variables[target] = self.follow(self.variables[target])
                else:
                    (self.write if writes and kind < 0.9 else self.look)(self.variables[source])
            loss = sum((x * self.tensor(*SHAPE)).sum() for x in self.variables)
        for x in (*self.variables, self.mean, self.variance):
            self.see(x)
        before, self.has_failed = [*self.seen], False
        if grad:
            try:
                loss.backward()
            except RuntimeError as error:
                assert "overwritten" in str(error)
                self.has_failed = True
                return before
            for x in (*self.leaves, *self.retained):
                self.see(x.grad)
        return self.seen
