"""Compiled training steps beside `jax.jit`, which needs `pip install jax`."""

import time

import harness
import jax
import jax.numpy as jnp
import models
import numpy as np

rng = np.random.default_rng(0)


def floats(*shape, scale=1.0):
    return jnp.asarray(rng.standard_normal(shape, np.float32) * scale)


def layer(*shape):
    return floats(*shape, scale=np.prod(shape[:-1]) ** -0.5), jnp.zeros(shape[-1])


def through(layers, activation, x):
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def adam(weight, gradient, mean, square, count):
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
    return weight - 1e-3 * mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8), mean, square


def momentum(weight, gradient, velocity, unused, count):
    velocity = 0.9 * velocity + gradient
    return weight - 0.01 * velocity, velocity, unused


def tiny_mlp():
    def loss(layers, x, y):
        return ((through(layers, jnp.tanh, x) - y) ** 2).mean()

    return loss, [layer(2, 32), layer(32, 32), layer(32, 1)], floats(32, 2), floats(32, 1), adam


def mlp():
    def loss(layers, x, y):
        return cross_entropy(through(layers, jax.nn.relu, x), y)

    return loss, [layer(784, 512), layer(512, 256), layer(256, 10)], floats(128, 784), rng.integers(10, size=128), adam


def lenet():
    def loss(layers, x, y):
        for (kernel, bias), padding in zip(layers, ("SAME", "VALID"), strict=False):
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
            n, h, w, c = x.shape
            x = jax.nn.relu(x + bias).reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4))
        return cross_entropy(through(layers[2:], jax.nn.relu, x.reshape(len(x), -1)), y)

    layers = [layer(5, 5, 1, 6), layer(5, 5, 6, 16), layer(400, 120), layer(120, 84), layer(84, 10)]
    return loss, layers, floats(64, 28, 28, 1), rng.integers(10, size=64), momentum


def small_lstm():
    def loss(weights, tokens, y):
        table, (from_input, bias), (from_state, _), decoder = weights

        def cell(state, gates):
            i, f, g, o = jnp.split(gates + state[0] @ from_state, 4, -1)
            memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(memory)
            return (hidden, memory), hidden

        _, states = jax.lax.scan(cell, (jnp.zeros((16, 64)),) * 2, table[tokens] @ from_input + bias)
        return cross_entropy(through([decoder], None, states), y)

    return (
        loss,
        [floats(80, 32), layer(32, 256), layer(64, 256), layer(64, 80)],
        *rng.integers(80, size=(2, 64, 16)),
        adam,
    )


def jitted(loss, weights, x, y, update):
    flat, form = jax.tree.flatten(weights)

    def step(state, x, y):
        rows, count = state
        value, gradients = jax.value_and_grad(lambda flat: loss(form.unflatten(flat), x, y))([row[0] for row in rows])
        return value, (
            [update(w, g, *moments, count) for (w, *moments), g in zip(rows, gradients, strict=True)],
            count + 1,
        )

    step, x, y = jax.jit(step, donate_argnums=0), jnp.asarray(x), jnp.asarray(y)
    state = [(w, jnp.zeros_like(w), jnp.zeros_like(w)) for w in flat], jnp.ones(())

    def run():
        nonlocal state
        value, state = step(state, x, y)
        return value.item()

    return run


if __name__ == "__main__":
    print("| Model | tapegrad, ms | JAX, ms | Speed-up |\n|---|---|---|---|")
    for build in (tiny_mlp, mlp, lenet, small_lstm):
        times = []
        for step in (models.JOBS[build.__name__](harness.Side("autodiff", compiled=True)), jitted(*build())):
            times.append(min(harness.median_seconds(step, 0.5) for _ in range(2)))
            time.sleep(0.2)  # until its idle threads have stopped spinning
        print(f"| {build.__name__} | {times[0] * 1e3:.3g} | {times[1] * 1e3:.3g} | {times[1] / times[0]:.2f}× |")
