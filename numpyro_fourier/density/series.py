"""The Fourier series on arrays."""

import jax
import jax.numpy as jnp
from jax import Array

MAX_NUM_FREQS = 1024


def autocorrelation(coefs: Array) -> Array:
    """Return the complex r_0..r_N."""
    size = coefs.shape[-2]
    spectrum = jnp.fft.fft(jax.lax.complex(coefs[..., 0], coefs[..., 1]), 2 * size)
    c = jnp.fft.ifft(spectrum * spectrum.conj())[..., :size].conj()
    return c / c[..., :1].real


def log_density(coefs: Array, v: Array) -> Array:
    """Return the log density of v on [0, 1]."""
    a = jax.lax.complex(coefs[..., 0], coefs[..., 1])
    z = -jnp.exp(-2j * jnp.pi * v)
    total = jnp.zeros_like(z)
    for k in reversed(range(a.shape[-1])):
        total = total * z + a[..., k]
    return jnp.log(total.real**2 + total.imag**2 + 1e-30) - jnp.log((coefs**2).sum((-1, -2)))


def cdf(coefs: Array, v: Array) -> Array:
    """Return the distribution function of v on [0, 1]."""
    r = autocorrelation(coefs)[..., 1:]
    n = jnp.arange(1, r.shape[-1] + 1)
    nv = n * v[..., None]
    return v * (1 + 2 * ((-1) ** n * r * jnp.exp(1j * jnp.pi * nv) * jnp.sinc(nv)).real.sum(-1))
