"""Draws of all the params, with each penalty as a prior and any automatic smoothness free."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from numpyro_fourier import hamiltonian
from numpyro_fourier.almond.backend import epsilon
from numpyro_fourier.almond.mcmc.draws import Rng
from numpyro_fourier.almond.mcmc.preconditioners import absolute
from numpyro_fourier.almond.model.compilation import jitted, to_model
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.optim import smoothness
from numpyro_fourier.almond.optim.analysis import Analysis
from numpyro_fourier.almond.shapes.likelihood import Table, Tabulation, log_likelihood, tabulate

_CHAINS, _ROUND = 16, 64  # and draws of each, between looks at their agreement
_MOST_ROUNDS = 4
_CHECKS, _FAITHFUL = 12, 1.0  # draws at which the table is tried, and nats that it may scatter
_INSIDE = 0.95  # of the range of the smoothness, within which the chains start


class _Prior(NamedTuple):
    """Normal in the steps from the estimates, given a strength for each row of ``series``."""

    origin: np.ndarray  # the estimates
    gradient: np.ndarray
    precision: np.ndarray
    series: np.ndarray  # the diagonal of each penalty whose strength is free, at a strength of 1
    known: np.ndarray  # about how much the data add to that diagonal
    scale: np.ndarray
    proper: np.ndarray  # 1, or 0 to leave out the prior on correlations


def _on_correlations(programs: Programs, theta: jax.Array) -> Any:
    """A uniform prior. The likelihood does not vanish at 1, so a flat one on a logit ends there."""
    space, kinds = programs.space, (constraints.corr_matrix, constraints.corr_cholesky)
    pairs = ((biject_to(space.constraints[name]), x) for name, x in space.unravel(theta).items())
    return sum(f.log_abs_det_jacobian(x, f(x)).sum() for f, x in pairs if f.codomain in kinds)


def _log_posterior(programs: Programs, table: Table, prior: _Prior, y: jax.Array) -> tuple:
    """A coefficient is non-centred as far as its prior outweighs the data, to spare a funnel."""
    y, logits = jnp.split(y, [len(prior.origin)])
    levels = np.log(smoothness.STRONGEST) * jnp.tanh(logits / 2)
    free, penalty = prior.series.any(0), jnp.exp(levels) @ prior.series
    sds = jnp.where(free, penalty + prior.known, 1.0) ** -0.5
    x = jnp.where(free, y * sds - prior.origin, y / prior.scale)
    value, q = log_likelihood(programs, table, x)
    total = value + x @ (prior.gradient - prior.precision @ x / 2) + jnp.log(sds).sum()
    total += ((prior.series > 0).sum(1) @ levels - penalty @ (y * sds) ** 2) / 2
    total += prior.proper * _on_correlations(programs, table.theta + table.basis @ x)
    return total - 2 * jnp.logaddexp(logits / 2, -logits / 2).sum(), (x, q, value)


def _trajectories(programs: Programs, table: Table, prior: _Prior, *inputs: Any) -> Any:
    return hamiltonian.trajectories(lambda y: _log_posterior(programs, table, prior, y), *inputs)


class Draws(NamedTuple):
    """By chain and then draw, or with those merged."""

    steps: np.ndarray  # from the estimates, in the table's basis
    masses: np.ndarray
    log_likelihood: np.ndarray


@dataclass
class ShapePosterior:
    """Its draws do not depend on the user's key, which only chooses among them."""

    tabulation: Tabulation
    sampler: hamiltonian.Sampler
    rounds: list[Draws] = field(default_factory=list)
    complaint: str | None = None
    _settled: int = 0  # rounds

    @property
    def _by_chain(self) -> Draws:
        return Draws(*(np.concatenate(x, 1) for x in zip(*self.rounds, strict=True)))

    def thetas(self, steps: np.ndarray) -> np.ndarray:
        return self.tabulation.table.theta + steps @ self.tabulation.table.basis.T

    def sample(self, count: int, rng: Rng) -> Draws:
        """Without repeats, from as many rounds as that needs."""
        size = max(self._settled, -(-count // (_CHAINS * _ROUND)))
        while len(self.rounds) < size:
            self.rounds.append(Draws(*self.sampler.run(_ROUND)))
        pool = (np.concatenate(np.concatenate(x)) for x in zip(*self.rounds[:size], strict=True))
        chosen = rng.permutation(size * _CHAINS * _ROUND)[:count]
        return Draws(*(x[chosen] for x in pool))

    def settled(self) -> Draws:
        """The draws whose convergence was judged."""
        return self.sample(self._settled * _CHAINS * _ROUND, np.random.default_rng(0))

    def latents(self, draws: Draws, rng: Rng) -> np.ndarray:
        """From the nodes, one row for each draw."""
        table, nodes = self.tabulation[:2]
        rows = zip(draws.steps, nodes.draws(draws.masses, rng), strict=True)
        return np.array([table.latents(x, z) for x, z in rows])

    def _agreement(self) -> hamiltonian.Agreement:
        """In the density, and in the params that the likelihood reads."""
        steps, masses, _ = self._by_chain
        orders = self.tabulation.table.places.T.argsort()
        margins = [hamiltonian.watched_cdf(masses[..., order]) for order in orders]
        return hamiltonian.agreement(
            np.concatenate([*margins, steps[..., self.tabulation.direct]], -1)
        )

    def _scatter(self) -> float:
        """Of the table's log-likelihood about the model's own."""
        rng, marginal = np.random.default_rng(0), self.tabulation.quadrature
        draws = self.sample(_CHECKS, rng)
        exact = [marginal.at(theta, rng).objective for theta in self.thetas(draws.steps)]
        return float(np.std(exact - draws.log_likelihood))

    def settle(self) -> None:
        while self._settled < _MOST_ROUNDS:
            self._settled += 1
            self.rounds.append(Draws(*self.sampler.run(_ROUND)))
            if (agreement := self._agreement()).is_ample:
                break
        if not agreement.is_usable:
            self.complaint = (
                f"The draws of the prior's shape have not converged ({agreement}), so its band and "
                "intervals are rough. Use fourier_param with fewer frequencies, or fourier_sample "
                "with NUTS."
            )
        elif not (scatter := self._scatter()) < _FAITHFUL:
            self.complaint = (
                f"The draws of the params rest on a likelihood that is off by about {scatter:.2g} "
                "nats, since the data say so little of them. Their band and intervals are rough. "
                "Use fourier_sample with NUTS."
            )


def _prior(analysis: Analysis, chosen: np.ndarray, origin: np.ndarray) -> tuple[_Prior, np.ndarray]:
    """And the estimates, in the sampler's coordinates."""
    joint, scale, size = analysis.marginal.joint, analysis.information.scale[chosen], len(origin)
    # A base keeps its chosen strength. Were both free, chains would have to cross between the modes
    # at which the base or the series makes the shape, and the series alone can stand for either.
    strengths, bases = joint.programs.strengths, [site for _, site in smoothness.rivals(joint)]
    automatic = [x for x in smoothness.automatic(analysis) if x.site not in bases]
    gradient, precision, series, now = np.zeros(size), np.zeros((size, size)), [], []
    for penalty in analysis.penalties:
        matrix = penalty.matrix[np.ix_(chosen, chosen)]
        if any(penalty is x for x in automatic):
            series.append(matrix.diagonal())
            now.append(strengths[penalty.site])
        else:
            gradient += strengths[penalty.site] * penalty.gradient[chosen]
            precision += strengths[penalty.site] * matrix
    rows = np.reshape(series, (len(now), size))
    free, penalty = rows.any(0), np.array(now) @ rows
    # Kass and Wasserman's unit information prior bounds any ridge, and costs a share of 1 / units.
    units = joint.weights(analysis.marginal.theta, analysis.marginal.position).sum()
    precision += np.diag((~free & (precision.diagonal() == 0)) * scale**2 / units)
    variance = analysis.solution.covariance.diagonal()[chosen]
    known = free * np.maximum(1 / np.where(variance > 0, variance, np.inf) - penalty, 0.0)
    levels = np.clip(np.log(now) / np.log(smoothness.STRONGEST), -_INSIDE, _INSIDE)
    penalty = smoothness.STRONGEST**levels @ rows
    start = np.r_[origin * np.sqrt(penalty + known), 2 * np.arctanh(levels)]
    return _Prior(origin, gradient, precision, rows, known, scale, np.ones(())), start


def _completed(
    analysis: Analysis, chosen: np.ndarray, found: Tabulation, prior: _Prior, advance: Any
) -> tuple[Table, np.ndarray]:
    """The table with the gradient and information that it lacks, and the likelihood's whole."""
    table, size, strengths = (
        found.table,
        len(prior.origin),
        analysis.marginal.joint.programs.strengths,
    )
    flat = prior._replace(
        **{name: 0 * getattr(prior, name) for name in ("gradient", "precision", "series", "proper")}
    )
    step = epsilon() ** 0.2
    y = np.pad(step * np.eye(size), ((0, 0), (0, len(prior.series))))
    _, gradients = hamiltonian.evaluate(advance(table, flat), np.concatenate([-y, y]), _CHAINS)
    below, above = np.split(gradients[:, :size] * prior.scale, 2)
    own = (below - above) * prior.scale[:, None] / (2 * step)
    own = (own + own.T) / 2

    observed = analysis.information.matrix.mean(0) - sum(
        strengths[x.site] * x.matrix for x in analysis.penalties
    )
    gradient = found.quadrature.gradient @ table.basis - (below + above).mean(0) / 2
    units = np.outer(prior.scale, prior.scale)
    lacking = (observed[np.ix_(chosen, chosen)] - own) * np.outer(found.direct, found.direct)
    values, vectors = np.linalg.eigh(lacking / units)
    lacking = vectors * np.maximum(values, 0) @ vectors.T * units
    return table._replace(gradient=gradient * found.direct, information=lacking), own + lacking


def shape_posterior(analysis: Analysis, held: np.ndarray) -> ShapePosterior | None:
    """With the ``held`` reported coordinates at their estimates. None if there can be no table."""
    chosen = ~np.pad(held, (0, analysis.directions.basis.shape[1] - len(held)))
    if analysis.directions.projected or not (found := tabulate(analysis, chosen)):
        return None
    programs = analysis.marginal.joint.programs
    compiled = jitted(programs.call.model.cache, _trajectories, outermost=True)

    def advance(table: Table, prior: _Prior) -> Any:
        fixed = jax.device_put(jax.tree.map(to_model, (table, prior)))
        return lambda *inputs: compiled(programs, *fixed, *map(to_model, inputs))

    prior, start = _prior(analysis, chosen, found.table.theta @ found.table.basis)
    table, information = _completed(analysis, chosen, found, prior, advance)
    free, size = prior.series.any(0), len(prior.origin)
    strengths = smoothness.STRONGEST ** np.tanh(start[size:] / 2)
    penalty = strengths @ prior.series
    sds = np.where(free, penalty + prior.known, prior.scale**2) ** -0.5
    root = np.eye(len(start))
    factor = absolute(information, prior.scale, 1)
    precision = factor @ factor.T + prior.precision + np.diag(penalty)
    root[:size, :size] = np.linalg.cholesky(np.linalg.inv(precision * np.outer(sds, sds)))
    rng = np.random.default_rng(0)
    sampler = hamiltonian.Sampler(advance(table, prior), np.tile(start, (_CHAINS, 1)), root, rng)
    sampler.warm_up()
    posterior = ShapePosterior(found._replace(table=table), sampler)
    posterior.settle()
    return posterior
