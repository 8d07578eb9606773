"""Rate and distortion on the banana source: ``python -m benchmarks.rate_distortion``."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peak_models import deep_logit_cdf
from examples import transform_code

WIDTHS = (1, 3, 3, 3, 1)
POINTS = 200_000


def _deep_network(key):
    """Start as its authors do, near a wide logistic cdf, with random biases."""
    gain = transform_code.START_SCALE ** (-1 / (len(WIDTHS) - 1))
    keys = jax.random.split(key, len(WIDTHS) - 1)
    first, *middle, last = (
        {
            "matrix": jnp.full((outputs, inputs), np.log(np.expm1(gain / outputs))),
            "bias": jax.random.uniform(k, (outputs, 1)) - 0.5,
            "gate": jnp.zeros((outputs, 1)),
        }
        for k, inputs, outputs in zip(keys, WIDTHS, WIDTHS[1:], strict=False)
    )
    del last["gate"]
    return first, jax.tree.map(lambda *parts: jnp.stack(parts), *middle), last


def _deep_start(key):
    return jax.vmap(_deep_network)(jax.random.split(key, transform_code.LATENTS))


def _deep_log_mass(networks, latents):
    logit = jax.vmap(deep_logit_cdf, (0, 1), 1)
    low, high = jnp.split(logit(networks, jnp.concatenate([latents - 0.5, latents + 0.5])), 2)
    # sigmoid(high) - sigmoid(low), in a form that holds in both tails.
    return jax.nn.log_sigmoid(high) + jax.nn.log_sigmoid(-low) + jnp.log(-jnp.expm1(low - high))


MODELS = {
    "FourierBasis": transform_code.FOURIER,
    "deep factorized": transform_code.EntropyModel(_deep_start, _deep_log_mass),
}


def score(model, weight, seed, points):
    """Return the rate, the distortion, the loss, the seconds to train, and the params."""
    start = time.process_time()
    params = jax.block_until_ready(transform_code.train(jax.random.key(seed), weight, model))
    seconds = time.process_time() - start
    rate, distortion = transform_code.rate_and_distortion(params, points, model)
    return (rate, distortion, rate + weight * distortion, seconds), params


def coded_rate(params, points):
    """Return the bits a point that the coder writes, having checked that they decode."""
    table = transform_code.probability_table(params)
    symbols = transform_code.quantise(params, points)
    data = transform_code.encode(table, symbols)
    np.testing.assert_array_equal(transform_code.decode(table, data), symbols)
    return 8 * len(data) / len(points)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=float, nargs="+", default=[1.0, 3.0, 10.0, 30.0, 100.0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()

    points = transform_code.banana(jax.random.key(100), POINTS)
    for name, model in MODELS.items():
        size = sum(leaf.size for leaf in jax.tree.leaves(model.start(jax.random.key(0))))
        print(f"{name}: {size // transform_code.LATENTS} parameters a latent")
    print("\n| weight | entropy model | bits | squared error | loss | CPU s | bits written |")
    print("|---|---|---|---|---|---|---|")
    for weight in options.weights:
        for name, model in MODELS.items():
            runs = [score(model, weight, seed, points) for seed in options.seeds]
            rate, distortion, loss, seconds = np.mean([figures for figures, _ in runs], 0)
            written = ""
            if model is transform_code.FOURIER:
                written = f"{np.mean([coded_rate(params, points) for _, params in runs]):.4f}"
            cells = f"{rate:.4f} | {distortion:.4f} | {loss:.3f} | {seconds:.0f} | {written}"
            print(f"| {weight:g} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
