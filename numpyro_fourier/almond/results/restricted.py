"""A fit by restricted likelihood (REML), shown as a fit of the model that the user wrote.

The params that were integrated out get their posterior mean and covariance, given the others. In
a normal model those are the generalised least squares estimates and their covariance.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_fourier.almond.marginal.exact import Exact
from numpyro_fourier.almond.marginal.protocol import Information, Marginal, Value
from numpyro_fourier.almond.mcmc.draws import Chains, Rng, draws
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim.analysis import Analysis, directions_of, penalties_of
from numpyro_fourier.almond.optim.boundaries import Findings
from numpyro_fourier.almond.optim.maximum import Maximum
from numpyro_fourier.almond.results import assessment, refits
from numpyro_fourier.almond.results.fitted import ALMONDFit
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.state import start
from numpyro_fourier.almond.state.state import ALMONDRunResult, ALMONDState

_DRAWS, _WORK = 16_000, 3e8  # for a posterior that is not Gaussian: 0.6% of a standard error
_FEW_DRAWS = 400  # for a replicate's mean alone
_GROUPS = 8


def moments(
    marginal: Marginal, names: list[str], rng: Rng, count: int = _DRAWS
) -> tuple[Params, np.ndarray]:
    """The posterior means of these sites, and independent estimates of their covariance."""
    packing = marginal.joint.packing
    slots = packing.all_slots()
    chosen = np.concatenate([slots[name].ravel() for name in names])
    if isinstance(marginal, Exact):
        found, size = marginal.posterior, packing.num_units * packing.dim
        columns = (chosen[:, None] == np.arange(size)).reshape(len(chosen), *found.mode.shape[1:])
        covariance = found.about.solve(1.0 * columns).reshape(len(chosen), -1)[None, :, chosen]
        return {name: found.mode.ravel()[slots[name]] for name in names}, covariance
    chains = marginal.chains(_GROUPS, rng)[0]
    chains = chains.copies(len(chains.position) // _GROUPS * _GROUPS)
    sweeps = int(np.clip(_WORK / marginal.joint.cost / 8, _FEW_DRAWS, count)) // len(
        chains.position
    )
    later = itertools.islice(draws(chains, rng), sweeps)
    z = np.stack([x.position.reshape(len(x.position), -1)[:, chosen] for x, _ in later], 1)
    mean, flat = z.mean((0, 1)), np.zeros(packing.num_units * packing.dim)
    flat[chosen], z = mean, (z - mean).reshape(_GROUPS, -1, len(chosen))
    return {name: flat[slots[name]] for name in names}, z.mT @ z / z.shape[1]


def _state_with(chains: Chains, inner: ALMONDState, fixed: Params, optim: Any) -> ALMONDState:
    """A state of the user's own model at these chains, from which ``run`` can go on."""
    joint, theta, z, tuning = chains
    rng, z = np.random.default_rng(inner.key), z[: len(inner.position)]
    state = start.assemble(joint.programs, joint.structure, theta, z, rng, optim is None)
    state = replace(
        state,
        step=inner.step,
        tuning=tuning._replace(cross=state.tuning.cross),
        free=~state.space.marks(lambda site: site.name in fixed),
    )
    return start.with_optimiser(state, optim)


def _two_sided(samples: np.ndarray) -> np.ndarray:
    """Two estimates with the mean and the error of these, whatever their number."""
    half = len(samples) // 2
    apart = (samples[:half].mean(0) - samples[half:].mean(0)) / 2 if half else 0 * samples[0]
    return samples.mean(0) + np.array([apart, -apart])


class RestrictedFit(ALMONDFit):
    """``inner`` is the fit of the model with flat priors, and ``programs`` are the user's model."""

    def __init__(
        self,
        inner: ALMONDFit,
        programs: Programs,
        names: list[str],
        fixed: Params,
        labels: Labels,
        rng: Rng,
    ) -> None:
        self._inner, space, maximum = inner, programs.space, inner._maximum
        means, covariances = moments(inner._here.marginal, names, rng)
        theta = space.ravel(inner._programs.space.unravel(inner._chains.theta) | means)
        joint = start.examine(programs, theta)
        joint = joint.with_programs(strengths=inner._programs.strengths[len(names) :])
        chains = assessment.started(joint, theta, len(inner.result.state.position), rng)
        state = _state_with(chains, inner.result.state, fixed, inner._settings.optim)
        assessment.check_request(joint, state, False, labels)

        marginal = assessment.marginal_at(chains, maximum.mixing)[0]
        directions, old = directions_of(marginal, state.free, rng), maximum.findings
        places = space.unravel(np.arange(space.size))
        own = directions.basis[np.concatenate([places[name].ravel() for name in names])].argmax(1)
        # Both models order their params alike, so the inner coordinates are the rest in turn.
        count, found = directions.basis.shape[1], old.analysis.information
        rest, precision = np.setdiff1d(np.arange(count), own), np.linalg.inv(covariances.mean(0))
        matrix, gradient, scale = np.zeros((2, count, count)), np.zeros((2, count)), np.ones(count)
        matrix[:, rest[:, None], rest] = _two_sided(found.matrix)
        matrix[:, own[:, None], own] = (
            2 * precision - precision @ _two_sided(covariances) @ precision
        )
        gradient[:, rest], scale[rest] = _two_sided(found.gradient), found.scale
        scale[own] = np.sqrt(precision.diagonal())
        penalties = penalties_of(marginal, directions.basis)
        analysis = Analysis.of(
            marginal, directions, Information(matrix, gradient, scale), penalties
        )
        infinite = np.zeros(directions.reported, bool)
        infinite[rest[: len(old.infinite)]] = old.infinite
        here = maximum.here._replace(marginal=marginal)
        maximum = Maximum(Findings(analysis, infinite, old.higher), here, chains, *maximum[3:])
        result = ALMONDRunResult(space.params(chains.theta), state, inner.result.losses)
        super().__init__(result, maximum, inner._settings, False, labels)
        self._sampled = False  # the table needs the full likelihood's information
        self.summary = replace(
            self.summary, integration=inner.summary.integration, integrated_out=tuple(names)
        )

    def profile_interval(
        self, name: str, index: Any = (), prob: float = 0.95
    ) -> tuple[float, float]:
        if name in self.summary.integrated_out:
            raise ValueError(
                f"'{name}' was integrated out, so the restricted likelihood has no profile in it. "
                "Use its interval in the table, or fit again without integrate_out."
            )
        return self._inner.profile_interval(name, index, prob)

    def _refit(self) -> refits.Refit:
        return self._inner._refit()

    def _theta_of(self, found: Value, rng: Rng) -> np.ndarray:
        names, space = list(self.summary.integrated_out), self._programs.space
        others = found.marginal.joint.programs.space.unravel(found.marginal.theta)
        return space.ravel(others | moments(found.marginal, names, rng, _FEW_DRAWS)[0])
