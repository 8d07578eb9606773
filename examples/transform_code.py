"""Lossy compression of a banana-shaped source, with a Fourier density as the entropy model.

A network maps each point to two latents, which are rounded to whole numbers and coded into bytes.
A second network maps those back. Both are trained with the entropy model, for few bits and little
error, as in De la Fuente, Singh and Ballé, "Fourier Basis Density Model", arXiv 2402.15345.

Run ``python examples/compression.py``; it saves ``compression.png``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import constriction
import jax
import jax.numpy as jnp
import numpy as np
import optax

import numpyro_fourier as nf

LATENTS, HIDDEN, NUM_FREQS, BATCH = 2, 100, 20, 256
# The entropy model starts wide, so that it charges for no latent before the networks can use it.
START_SCALE = 10.0
# The coder's table runs from -REACH to REACH. Its two ends stand for every symbol from there on.
REACH = 128
# How far beyond an end a symbol lies is coded in two halves of this many values each.
HALF_WORD = 2**16


def banana(key, size):
    """Return a bent normal, rotated and shifted, of shape ``(size, 2)``."""
    along, across = jax.random.normal(key, (2, size)) * np.array([[3.0], [0.5]])
    cos, sin = np.cos(0.7), np.sin(0.7)
    bent = jnp.stack([along, across - 0.1 * along**2], -1)
    return bent @ np.array([[cos, sin], [-sin, cos]]) + np.array([1.0, 1.0])


class EntropyModel(NamedTuple):
    """A density for each latent."""

    start: Callable  # from a key to its params
    log_mass: Callable  # from those and latents to the log mass of the unit interval about each


def fourier_density(params):
    coefs = jnp.pad(params["coefs"], ((0, 0), (1, 0), (0, 0))).at[:, 0, 0].set(1.0)
    return nf.FourierBasis.on_real(coefs, params["loc"], START_SCALE * jnp.exp(params["log_scale"]))


def _fourier_start(key):
    zeros = jnp.zeros(LATENTS)
    return {"coefs": jnp.zeros((LATENTS, NUM_FREQS, 2)), "loc": zeros, "log_scale": zeros}


def _fourier_log_mass(params, latents):
    return fourier_density(params).log_mass(latents - 0.5, latents + 0.5)


FOURIER = EntropyModel(_fourier_start, _fourier_log_mass)


def _start_network(key, inputs, outputs):
    shapes = [(inputs, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, outputs)]
    start, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key, len(shapes))
    return [(start(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


@jax.jit
def _network(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.softplus(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


@partial(jax.jit, static_argnames=("entropy_model", "num_steps"))
def train(key, weight, entropy_model=FOURIER, num_steps=10_000):
    """Return the params that minimise bits a point plus ``weight`` times squared error a point."""
    analysis_key, synthesis_key, entropy_key, steps_key, offset_key = jax.random.split(key, 5)
    params = {
        "analysis": _start_network(analysis_key, 2, LATENTS),
        "synthesis": _start_network(synthesis_key, LATENTS, 2),
        "entropy": entropy_model.start(entropy_key),
    }
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.01, num_steps // 20, num_steps)
    optimiser = optax.adam(schedule)

    def loss(params, key):
        source_key, noise_key = jax.random.split(key)
        points = banana(source_key, BATCH)
        # Rounding has no gradient, so uniform noise stands in for it.
        noise = jax.random.uniform(noise_key, (BATCH, LATENTS)) - 0.5
        latents = _network(params["analysis"], points) + noise
        bits = -entropy_model.log_mass(params["entropy"], latents).sum() / np.log(2)
        error = jnp.sum((_network(params["synthesis"], latents) - points) ** 2)
        return (bits + weight * error) / BATCH

    def step(carry, key):
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(steps_key, num_steps)
    params = jax.lax.scan(step, (params, optimiser.init(params)), keys)[0][0]
    # Noise is blind to where the bins lie. Centred on the median, an unused latent costs no bits.
    offset = jnp.median(_network(params["analysis"], banana(offset_key, 10_000)), 0)
    return params | {"offset": offset}


def quantise(params, points):
    """Return the whole numbers that stand for the points, of shape ``(len(points), LATENTS)``."""
    symbols = np.rint(_network(params["analysis"], np.asarray(points)) - params["offset"])
    if not np.all(np.abs(symbols) < 2**31):
        raise ValueError("A point is not finite, or is too far out for a 32-bit symbol.")
    return symbols.astype(np.int32)


def reconstruct(params, symbols):
    return _network(params["synthesis"], symbols + params["offset"])


def rate_and_distortion(params, points, entropy_model=FOURIER):
    """Return the bits that the model expects a point to take, and the squared error a point."""
    symbols = quantise(params, points)
    log_mass = jax.jit(entropy_model.log_mass)(params["entropy"], symbols + params["offset"])
    error = np.sum((reconstruct(params, symbols) - points) ** 2, -1)
    return float(-log_mass.sum(-1).mean() / np.log(2)), float(error.mean())


@jax.jit
def probability_table(params):
    """Return each latent's masses for the symbols from -REACH to REACH.

    Store this with the networks. The decoder needs the very same numbers, and another machine
    could round them differently.
    """
    edges = params["offset"][:, None] + np.arange(-REACH, REACH + 2) - 0.5
    return fourier_density(params["entropy"]).binned(edges).probs


def _coding_models(table):
    models = constriction.stream.model
    rows = [models.Categorical(row, perfect=False) for row in np.asarray(table, np.float64)]
    return rows, models.Uniform(HALF_WORD)


def encode(table, symbols):
    """Return the bytes for the result of ``quantise``: a count, then the range coder's words."""
    rows, uniform = _coding_models(table)
    encoder = constriction.stream.queue.RangeEncoder()
    for model, column in zip(rows, np.asarray(symbols, np.int64).T, strict=True):
        encoder.encode((np.clip(column, -REACH, REACH) + REACH).astype(np.int32), model)
        for half in np.divmod(np.abs(column[np.abs(column) >= REACH]) - REACH, HALF_WORD):
            encoder.encode(half.astype(np.int32), uniform)
    return np.append(len(symbols), encoder.get_compressed()).astype("<u4").tobytes()


def decode(table, data):
    """Return exactly the symbols that ``encode`` was given."""
    rows, uniform = _coding_models(table)
    words = np.frombuffer(data, "<u4").astype(np.uint32)
    decoder = constriction.stream.queue.RangeDecoder(words[1:])
    columns = []
    for model in rows:
        column = decoder.decode(model, int(words[0])).astype(np.int64) - REACH
        beyond = np.abs(column) == REACH
        high, low = (decoder.decode(uniform, int(beyond.sum())).astype(np.int64) for _ in range(2))
        column[beyond] += np.sign(column[beyond]) * (high * HALF_WORD + low)
        columns.append(column)
    return np.stack(columns, -1).astype(np.int32)


def main():
    import matplotlib.pyplot as plt

    params = train(jax.random.key(0), weight=10.0)
    points = banana(jax.random.key(1), 100_000)
    table, symbols = probability_table(params), quantise(params, points)
    data = encode(table, symbols)
    decoded = decode(table, data)
    rate, distortion = rate_and_distortion(params, points)
    print(f"{len(points)} points in {len(data)} bytes")
    print(f"decoded exactly: {np.array_equal(decoded, symbols)}")
    print(f"bits a point: {8 * len(data) / len(points):.4f}, where the model expects {rate:.4f}")
    print(f"squared error a point: {distortion:.4f}")

    _, (plane, *sides) = plt.subplots(1, 1 + LATENTS, figsize=(12, 3.8), layout="constrained")
    shown = slice(20_000)
    cells, cell = np.unique(decoded[shown], axis=0, return_inverse=True)
    colours = np.random.default_rng(0).permutation(len(cells))[cell] % 20
    plane.scatter(*points[shown].T, c=colours, cmap="tab20", s=1)
    plane.scatter(*reconstruct(params, cells).T, c="black", s=3)
    plane.set(title="cells, and the points they decode to", aspect="equal")
    for number, ax in enumerate(sides):
        values, counts = np.unique(np.clip(decoded[:, number], -REACH, REACH), return_counts=True)
        ax.bar(values, counts / len(points), color="lightgrey", label="symbols")
        ax.plot(values, table[number, values + REACH], ".", label="entropy model")
        ax.set(title=f"latent {number + 1}", xlabel="symbol", ylabel="probability")
    sides[0].legend()
    plt.savefig("compression.png", dpi=120)


if __name__ == "__main__":
    main()
