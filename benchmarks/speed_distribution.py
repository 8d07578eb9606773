"""The speed of FourierBasis beside direct JAX code: ``python -m benchmarks.speed_distribution``.

Everything is float32 on [-1, 1], compiled, with coefficients and points passed as arguments.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import numpyro_fourier as nf
from benchmarks.timing import Row, compare, compile_afresh, table

NUM_FREQS = 32
POINTS = 10**6
ELEMENTS = 10**5


def autocorrelation(coefs):
    """Return r_1..r_N by FFT."""
    size = coefs.shape[-2]
    spectrum = jnp.fft.fft(jax.lax.complex(coefs[..., 0], coefs[..., 1]), 2 * size - 1)
    c = jnp.fft.rfft(spectrum.real**2 + spectrum.imag**2)
    return c[..., 1:] / c[..., :1].real


def summed_log_prob(coefs, x):
    r = autocorrelation(coefs)
    angles = jnp.pi * jnp.arange(1, r.shape[-1] + 1) * x[..., None]
    return jnp.log(0.5 + jnp.sum(r.real * jnp.cos(angles) - r.imag * jnp.sin(angles), -1))


def bisection_sample(coefs, key, shape):
    """Draw by 24 halvings of the summed cdf, with the autocorrelation computed once."""
    r = autocorrelation(coefs)
    n = np.arange(1, r.shape[-1] + 1)
    of_sin, of_cos = r.real / (np.pi * n), r.imag / (np.pi * n)
    target = jax.random.uniform(key, shape) + jnp.sum(of_cos * (-1.0) ** n, -1)

    def halve(step, x):
        angles = jnp.pi * n * x[..., None]
        cdf = (x + 1) / 2 + jnp.sum(of_sin * jnp.sin(angles) + of_cos * jnp.cos(angles), -1)
        return x + jnp.where(cdf < target, 0.5, -0.5) * 0.5**step

    return jax.lax.fori_loop(0, 24, halve, jnp.zeros(shape))


def mixture_log_prob(coefs, x):
    """Read the 2 (N + 1) numbers as the weights, means and scales of a Gaussian mixture."""
    logits, loc, log_scale = coefs.reshape(3, -1)
    components = dist.Normal(loc, jnp.exp(log_scale))
    return dist.MixtureSameFamily(dist.Categorical(logits=logits), components).log_prob(x)


def log_prob(coefs, x):
    return nf.FourierBasis(coefs).log_prob(x)


def sample(coefs, key, shape):
    return nf.FourierBasis(coefs).expand(shape).sample(key)


def gradient(function, argument):
    return jax.grad(lambda coefs, x: function(coefs, x).sum(), argument)


def _random(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=(*shape, 2)), jnp.float32)


def _compile_row(x):
    def everything(coefs, x, key):
        both = jax.value_and_grad(lambda *args: log_prob(*args).sum(), (0, 1))
        return both(coefs, x), sample(coefs, key, x.shape)

    def seconds(num_freqs):
        return compile_afresh(everything, _random(0, num_freqs + 1), x, jax.random.key(0))[1]

    small, large = np.min([[seconds(16), seconds(256)] for _ in range(3)], axis=0)
    work = "compiling `log_prob`, its gradients and `sample` at N = 256"
    return Row(work, "the same at N = 16", large, large, small)


def _check_baselines(coefs, x, key):
    """Make sure that the two sides of each comparison compute the same thing."""

    @jax.jit
    def both(*args):
        return [(jnp.exp(f(coefs, x)), g(*args, x.shape)) for f, g in pairs]

    pairs = (log_prob, sample), (summed_log_prob, bisection_sample)
    np.testing.assert_allclose(*jax.device_get(both(coefs, key)), atol=1e-3)


def rows() -> list[Row]:
    """Measure each comparison."""
    coefs, key = _random(0, NUM_FREQS + 1), jax.random.key(0)
    x = jnp.asarray(np.random.default_rng(1).uniform(-1, 1, POINTS), jnp.float32)
    _check_baselines(coefs, x[:100], key)
    series, bisection = "the summed cosine series", "24-step bisection on the summed cdf"
    in_coefs, in_value = ([gradient(f, i) for f in (log_prob, summed_log_prob)] for i in (0, 1))
    shared, separate = (
        [partial(f, shape=(size,)) for f in (sample, bisection_sample)]
        for size in (POINTS, ELEMENTS)
    )
    many_coefs = _random(2, ELEMENTS, NUM_FREQS + 1)
    mixture = "NumPyro's mixture of 22 Gaussians"
    return [
        compare("`log_prob`, N = 32, 1e6 points", series, log_prob, summed_log_prob, coefs, x),
        compare("its gradient in the coefficients", series, *in_coefs, coefs, x),
        compare("its gradient in the value", series, *in_value, coefs, x),
        compare("`log_prob`", mixture, log_prob, mixture_log_prob, coefs, x),
        compare("1e6 draws, shared coefficients", bisection, *shared, coefs, key),
        compare("1e5 draws, each with its own", bisection, *separate, many_coefs, key),
        _compile_row(x),
    ]


if __name__ == "__main__":
    print(table(rows()))
