"""Data simulated from a fit, and fits to them."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from tqdm import tqdm

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.protocol import Value
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim import quasi_newton
from numpyro_fourier.almond.optim.analysis import Analysis, is_projected
from numpyro_fourier.almond.optim.approach import Approach
from numpyro_fourier.almond.optim.loop import Progress
from numpyro_fourier.almond.optim.maximum import maximise
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.optim.tolerances import (
    CONVERGED,
    LITTLE_GAIN,
    ROUGH,
    SETTLED_BY_COMPUTING,
)
from numpyro_fourier.almond.results import values
from numpyro_fourier.almond.state import sharding, start
from numpyro_fourier.almond.state.state import ALMONDState, ConvergenceWarning

_MAX_STEPS = 2000
_USUAL = 5.0  # standard errors. A replicate that moves further may have run off, and is checked
_VANISHING = 2.0  # likewise in a logarithm or logit, which may be trapped near its boundary


def simulations(chains: Chains, count: int, rng: Rng, shown: bool) -> Iterator[Params]:
    """Data sets for the observed sites, with every latent drawn from its prior."""
    programs, sites = chains.joint.programs, chains.joint.sites
    terms = chains.joint.evaluate(chains.theta, chains.position[:1], terms=True).terms or {}
    if censored := [site.name for site in sites.samples if site.censored]:
        raise ValueError(
            f"Data cannot be simulated from this model, because site '{censored[0]}' is censored, "
            "and the model does not say how censoring comes about. Use profile_interval, or "
            "resample whole units and fit again."
        )
    with tqdm(total=count, disable=not shown, desc="replicates") as bar:
        for _ in range(count):
            found = values.simulate(programs, chains.theta[None], {}, rng)
            for site in sites.samples:
                silent = site.kind == "penalty" or (
                    site.kind == "factor" and not terms[site.name].any()
                )
                if not silent and (site.name not in found or site.scaled):
                    raise ValueError(
                        f"Data cannot be simulated from this model, because site '{site.name}' is "
                        "a factor, is weighted, or has a distribution that cannot be sampled. "
                        "Write it as an ordinary sample site, with one row for each observation."
                    )
            yield {site.name: found[site.name][0] for site in sites.of_kind("observed")}
            bar.update()


class Refit:
    """Fits a model to other values of its observed sites, from the estimates that it has."""

    def __init__(
        self, analysis: Analysis, chains: Chains, state: ALMONDState, settings: Settings
    ) -> None:
        call = sharding.local(chains.joint.programs.call)  # as the simulated data will be
        chains = chains._replace(joint=chains.joint.with_programs(call=call))
        self.analysis, self.chains, self.state, self.settings = analysis, chains, state, settings
        self.data = values.layout(chains).data
        self.places = self._places()

    def forget_shapes(self) -> None:
        """Start each series and its smoothness as the model does.

        Both have local optima. Searched for from a fit's own, they would gain less on other data
        than that fit did on its own, and a test would reject too often.
        """
        joint, state = self.chains.joint, self.state
        nuisance = state.free & state.space.marks(lambda site: site.nuisance)
        if joint.sites.has_series and not is_projected(nuisance):
            first = start.read_params(joint.programs.call, np.random.default_rng(0), None, "")[1]
            self.state = replace(state, theta=np.where(nuisance, first, state.theta))
            joint = joint.with_programs(strengths=np.ones_like(joint.programs.strengths))
            self.chains = self.chains._replace(joint=joint)

    def _with(self, data: Params, places: dict[str, int]) -> Joint:
        call, arrays = self.chains.joint.programs.call, list(self.chains.joint.programs.call.arrays)
        for name, k in places.items():
            arrays[k] = jax.device_put(data[name].astype(arrays[k].dtype))
        others = {
            name: jax.device_put(to_model(x)) for name, x in data.items() if name not in places
        }
        return self.chains.joint.with_programs(
            call=replace(call, arrays=tuple(arrays), simulated=others)
        )

    def _places(self) -> dict[str, int]:
        """The arguments that are data and nothing else. Replacing those compiles nothing anew."""
        joint, theta = self.chains[:2]
        pairs = (
            (n, k)
            for n, x in self.data.items()
            for k, y in enumerate(joint.programs.call.arrays)
            if np.array_equal(x, y)
        )
        places = dict(pairs)

        def simulated(joint: Joint) -> Params:
            found = values.simulate(joint.programs, theta[None], {}, np.random.default_rng(0))
            return {name: found[name][0] for name in self.data if name in found}

        data = simulated(joint)
        if not places.keys() == data.keys() == self.data.keys():
            return {}
        changed = self._with(data, places)
        seen = (simulated(changed), values.layout(self.chains._replace(joint=changed)).data)
        return (
            places
            if all(np.array_equal(x[name], data[name]) for x in seen for name in data)
            else {}
        )

    def _nearby(self, joint: Joint, rng: Rng) -> Value | None:
        """An ordinary maximum near the estimates, which needs none of a whole fit's checks."""
        marginal, directions, information, solution, penalties = self.analysis
        irregular = penalties or solution.boundary.any() or solution.singular.any()
        if irregular or directions.reported < len(solution.step) or self.settings.optim:
            return None
        if not isinstance(marginal, Computed):
            return None
        curvature = quasi_newton.Curvature.of(information.matrix.mean(0), information.scale)
        steps = quasi_newton.ascend(marginal.of(joint), directions, rng, curvature, LITTLE_GAIN / 2)
        *_, found = None, *steps
        if not found:
            return None
        moved, errors = abs(found.theta - marginal.theta) @ directions.basis, curvature.errors()
        limits = np.where(directions.bounded, _VANISHING, _USUAL * np.linalg.norm(errors, axis=1))
        left = np.linalg.norm(found.gradient @ directions.basis @ errors)
        usual = (moved < limits).all() and left < SETTLED_BY_COMPUTING.estimates
        return found.value(rng) if usual else None

    def __call__(self, data: Params, rng: Rng) -> Value | None:
        """The maximum, or None if the fit does not converge."""
        joint, old = self._with(data, self.places), self.state
        if found := self._nearby(joint, rng):
            return found
        compute = isinstance(self.analysis.marginal, Computed)
        try:
            state = start.new_state(
                joint, old.theta, rng, len(old.position), self.settings.optim is None
            )
            state = replace(state, free=old.free, strengths=joint.programs.strengths)
            with Progress(False) as progress:
                progress.record(start.with_optimiser(state, self.settings.optim))
                call = joint.programs.call
                approach = Approach(progress, joint, call, self.settings, _MAX_STEPS, compute, rng)
                findings, here = maximise(approach, ROUGH, refit=True)[:2]
        except (FloatingPointError, ValueError):  # impossible estimates for these data, or diverged
            return None
        failed = (
            findings.infinite.any() or findings.higher or findings.analysis.is_beyond(CONVERGED)
        )
        return None if failed else here


def warn_of_failures(failed: int, count: int, consequence: str) -> None:
    if failed:
        warnings.warn(
            f"{failed} of {count} replicates did not converge, as happens when simulated data are "
            f"separated. {consequence}",
            ConvergenceWarning,
            stacklevel=4,
        )
