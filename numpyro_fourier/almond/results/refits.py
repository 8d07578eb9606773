"""Data simulated from a fit, and fits to them."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from tqdm import tqdm

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.langevin.likelihood import Height
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim import verdict
from numpyro_fourier.almond.optim.analysis import ROUGH, is_projected
from numpyro_fourier.almond.optim.loop import Course
from numpyro_fourier.almond.optim.maximum import maximise
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.results import values
from numpyro_fourier.almond.state import start
from numpyro_fourier.almond.state.state import ALMONDState, ConvergenceWarning

_MAX_STEPS = 2000


def simulations(chains: Chains, count: int, rng: Rng, shown: bool) -> Iterator[Params]:
    """Data sets for the observed sites, with every latent drawn from its prior."""
    programs, sites = chains.joint.programs, chains.joint.sites
    terms = chains.joint.evaluate(chains.theta, chains.position[:1], terms=True).terms or {}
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

    def __init__(self, chains: Chains, state: ALMONDState, settings: Settings) -> None:
        self.chains, self.state, self.settings = chains, state, settings
        self.data = values.layout(chains).data
        self.places = self._places()

    def forget_shapes(self) -> None:
        """Start each series and its smoothness as the model does.

        Both have local optima. Searched for from a fit's own, they would gain less on other data
        than that fit did on its own, and a test would reject too often.
        """
        joint, state = self.chains.joint, self.state
        nuisance = state.free & state.space.marks(lambda site: site.nuisance)
        if any(site.series for site in joint.sites.samples) and not is_projected(nuisance):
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

    def __call__(self, data: Params, rng: Rng) -> Height | None:
        """The maximum, or None if the fit does not converge."""
        joint, old = self._with(data, self.places), self.state
        try:
            state = start.new_state(
                joint, old.theta, rng, len(old.position), self.settings.optim is None
            )
            state = start.with_optimiser(replace(state, free=old.free), self.settings.optim)
            with Course(False) as course:
                course.record(state)
                call = joint.programs.call
                found, here, _ = maximise(
                    course, joint, call, self.settings, _MAX_STEPS, ROUGH, rng, refit=True
                )
        except (
            FloatingPointError,
            ValueError,
        ):  # the estimates are impossible for these data, or diverge
            return None
        failed = (
            found.infinite.any()
            or found.higher
            or verdict.still_to_go(found.analysis, verdict.TOLERANCE)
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
