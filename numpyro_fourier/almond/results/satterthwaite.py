"""Satterthwaite's degrees of freedom, for a normal model whose likelihood is exact.

As in lmerTest, the estimates of the mean's params are taken given those of the variances. The
degrees of freedom then say how well their covariance is itself known.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from scipy import linalg

from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Directions
from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.reader import layers
from numpyro_fourier.almond.optim.analysis import Analysis

_WRAPPERS = (
    dist.ExpandedDistribution,
    dist.MaskedDistribution,
    dist.Independent,
    dist.TransformedDistribution,
)
_LEAST = 2.0  # below which an F distribution has no mean to match


class Satterthwaite(NamedTuple):
    root: np.ndarray  # of the covariance, with the two kinds of params independent
    changes: np.ndarray  # in the covariance of its columns, for a standard error of each variance

    @staticmethod
    def infinite(root: np.ndarray) -> "Satterthwaite":
        return Satterthwaite(root, np.zeros((0, *root.shape)))

    def of_each(self, slopes: np.ndarray) -> np.ndarray:
        """For each row of slopes along the columns of the root."""
        spread = sum((((slopes @ x) * slopes).sum(1) ** 2 for x in self.changes), 0 * slopes[:, 0])
        return np.where(spread > 0, 2 * (slopes**2).sum(1) ** 2 / spread, np.inf)

    def of_all(self, directions: np.ndarray) -> float:
        """For an F test of independent rows, by matching its mean (Fai and Cornelius, 1996)."""
        each = self.of_each(directions)
        if each.min() <= _LEAST:
            return float(min(each.max(), _LEAST))
        return float(2 + len(each) / np.sum(1 / (each - 2)))


def _centre(site: dict[str, Any]) -> jax.Array:
    *outer, inner = layers(site["fn"])
    normal = isinstance(inner, dist.Normal | dist.MultivariateNormal)
    if not (normal and all(isinstance(x, _WRAPPERS) for x in outer)):
        raise NotImplementedError
    return inner.mean


def _mean_gradient(programs: Programs, theta: jax.Array) -> jax.Array:
    """Of a random sum of the data's means, with each latent at its own mean."""
    latents, rng = [site.name for site in programs.sites.latents], np.random.default_rng(0)

    def at_mean(site: dict[str, Any]) -> jax.Array | None:
        return site["fn"].mean if site["type"] == "sample" and site["name"] in latents else None

    def total(theta: jax.Array) -> jax.Array:
        params = programs.space.constrain(programs.space.unravel(theta))
        model = handlers.substitute(handlers.seed(programs.call, 0), params)
        trace = handlers.trace(handlers.substitute(model, substitute_fn=at_mean)).get_trace()
        means = [_centre(trace[site.name]) for site in programs.sites.of_kind("observed")]
        return sum((jnp.sum(x * rng.standard_normal(jnp.shape(x))) for x in means), jnp.zeros(()))

    return jax.grad(total)(theta)


def _of_the_mean(marginal: Computed, basis: np.ndarray) -> np.ndarray | None:
    """Which coordinates move the data's mean, if the model is normal."""
    programs, sites = marginal.joint.programs, marginal.joint.sites
    if sites.discrete or sites.batching or sites.of_kind("factor") or sites.of_kind("penalty"):
        return None
    gradient = jitted(programs.call.model.cache, _mean_gradient)
    try:
        return np.asarray(gradient(programs, to_model(marginal.theta))) @ basis != 0
    except (NotImplementedError, ValueError):  # not normal, or with no reverse mode
        return None


def satterthwaite(analysis: Analysis, root: np.ndarray) -> Satterthwaite:
    """Any other model keeps the ``root`` of its covariance, and infinite degrees of freedom."""
    marginal, (basis, bounded, _) = analysis.marginal, analysis.directions
    plain = Satterthwaite.infinite(root)
    if not isinstance(marginal, Computed) or marginal.integration != "exact":
        return plain
    mean = None if analysis.directions.has_nuisances else _of_the_mean(marginal, basis)
    if mean is None or not (mean.any() and root[~mean].any()):
        return plain
    rows = root[~mean & root.any(1)]
    axes = linalg.orth((rows / np.linalg.norm(rows, axis=1, keepdims=True)).T)
    given = np.where(mean[:, None], root - root @ axes @ axes.T, root)
    directions = Directions(basis[:, mean], bounded[mean], False)

    def information(step: np.ndarray) -> np.ndarray:
        """With Gaussian latents that follow the params, the complete data's is the observed."""
        found = marginal.nearby(analysis.theta_at(step)).complete(directions).shifted
        return given[mean].T @ found @ given[mean]

    changes = []
    for step in (root @ axes * ~mean[:, None]).T:
        share = epsilon() ** 0.2 / max(1.0, abs(step[bounded]).max(initial=0.0))
        changes.append((information(-share * step) - information(share * step)) / (2 * share))
    return Satterthwaite(given, np.array(changes))
