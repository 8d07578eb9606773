"""The object that ``ALMOND.fit`` returns."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from scipy import special

from numpyro_fourier.almond import backend
from numpyro_fourier.almond.marginal.computed import Computed, Sampler
from numpyro_fourier.almond.marginal.protocol import Value
from numpyro_fourier.almond.mcmc.draws import Chains, Rng
from numpyro_fourier.almond.model.arguments import whole
from numpyro_fourier.almond.model.binding import Binder
from numpyro_fourier.almond.model.compilation import to_model
from numpyro_fourier.almond.model.description import describe, initial
from numpyro_fourier.almond.model.distributions import distribution
from numpyro_fourier.almond.model.programs import Programs
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim import smoothness
from numpyro_fourier.almond.optim.maximum import Maximum
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.results import (
    assessment,
    datasets,
    densities,
    effects,
    refits,
    sampling,
    values,
    wald,
)
from numpyro_fourier.almond.results.estimates import (
    entries_of,
    intervals,
    is_lost,
    normal_quantile,
    shaped_like,
)
from numpyro_fourier.almond.results.functions import Function
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.results.profile import profile_end
from numpyro_fourier.almond.results.residuals import Residuals, observed_site, quantile_residuals
from numpyro_fourier.almond.results.satterthwaite import Satterthwaite, satterthwaite
from numpyro_fourier.almond.results.summary import summarise
from numpyro_fourier.almond.results.warning import warn
from numpyro_fourier.almond.shapes.posterior import ShapePosterior, shape_posterior
from numpyro_fourier.almond.state import sharding
from numpyro_fourier.almond.state.state import ALMONDRunResult, ConvergenceWarning
from numpyro_fourier.columns import as_numpy, first_row

_EXPORTED_CHAINS = 4
_SLOPE_STEP = 0.02  # standard errors, over which a derived quantity is as good as linear
_NORMAL_SHAPE = (
    "The uncertainty in the series' shape is from a normal approximation here, which is too wide "
    "where its density is near zero. Its posterior is drawn only for one site of independent "
    "latents, up to 131,072 scalars or 14,500 pairs, that share the prior, without robust or "
    "integrate_out. Otherwise use fourier_sample with NUTS."
)


class Derived(NamedTuple):
    """A function of the params, with its standard error and its interval."""

    estimate: np.ndarray
    standard_error: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def _follows_fit(method: Callable) -> Callable:
    """Run a method in the fit's precision, after warning of a fit that has not converged."""

    @functools.wraps(method)
    def wrapped(self: "ALMONDFit", /, *args: Any, **kwargs: Any) -> Any:
        self._warn_if_unfinished(method.__name__)
        with backend.on_host(self._double):
            return method(self, *args, **kwargs)

    return wrapped


class ALMONDFit:
    """A fitted model, with its data and its chains. :meth:`ALMOND.fit` makes one.

    Attributes:
        params: The estimates by name, in constrained space, as float64 NumPy arrays.
        converged: As ``summary.converged``.
        summary: The :class:`Summary`, which is also what printing the fit shows.
        result: An :class:`ALMONDRunResult`, whose ``state`` can be saved or resumed.
    """

    def __init__(
        self,
        result: ALMONDRunResult,
        maximum: Maximum,
        settings: Settings,
        robust: bool,
        labels: Labels,
        quiet: bool = False,
    ) -> None:
        assessment.check_estimates(maximum.chains)
        self._maximum, self._robust, self._sampled = maximum, robust, not robust
        self._here, self._analysis = maximum.here, maximum.findings.analysis
        self._chains, self._programs = maximum.chains, maximum.chains.joint.programs
        self._entries = entries_of(self._analysis, self._chains.theta, labels)
        self._covariance = assessment.covariance(self._analysis, robust)
        self._settings, self._labels, self._double = settings, labels, backend.is_double()
        self.summary, messages = summarise(maximum, self._entries, self._covariance, result.state)
        warn(*messages * (not quiet))
        self.result, self.params, self.converged = result, result.params, self.summary.converged

    def __repr__(self) -> str:
        return repr(self.summary)

    def _warn_if_unfinished(self, what: str) -> None:
        if not self.converged:
            message = (
                f"The fit has not converged, so {what} cannot be trusted. Print the fit to see why."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _root(self, drawn: bool = True, singular: bool = True) -> np.ndarray:
        """Of the covariance, with a warning of any params that it leaves out.

        Without ``singular``, the caller finds out for itself what a singular information affects.
        """
        solution, covariance = self._analysis.solution, self._covariance
        vague = self._analysis.vague & drawn & (not self._analysis.penalties)
        causes = {
            "at or near a boundary, where only profile_interval applies": solution.boundary | vague,
            "not identified, since the information is singular": solution.singular
            & (singular and not solution.absorbed),
        }
        for cause, coordinates in causes.items():
            if coordinates.any():
                warn(
                    f"The uncertainty in {self._entries.listed(coordinates)} is left out: that is "
                    f"{cause}."
                )
        kept = np.pad(~vague, (0, len(covariance) - len(vague)), constant_values=True)
        return sampling.root_of(covariance * np.outer(kept, kept))

    @property
    def _flat(self) -> np.ndarray:
        """The directions that the data do not identify, in which a quantity must not change."""
        solution = self._analysis.solution
        return solution.flat[: None if solution.singular.any() and not solution.absorbed else 0]

    @functools.cached_property
    def _shape_posterior(self) -> ShapePosterior | None:
        solution, infinite = self._analysis.solution, self._maximum.findings.infinite
        held = solution.boundary | infinite | (solution.singular & (not solution.absorbed))
        return shape_posterior(self._analysis, held) if self._sampled else None

    def _shapes(self) -> ShapePosterior | None:
        """The params' posterior, if a series is seen through latents. It warns of any doubt."""
        sites = self._programs.sites
        if not (sites.latents and smoothness.has_free_series(self._analysis)):
            return None
        found = self._shape_posterior
        warn(found.complaint if found else _NORMAL_SHAPE)
        return found

    def _theta_at(self, steps: np.ndarray) -> np.ndarray:
        return self._chains.theta + steps @ self._analysis.directions.basis.T

    def to_frame(self) -> Any:
        """A pandas table with the columns estimate, std_error, lower, upper, z and p_value.

        The interval is Wald's, at 95%. The two-sided test is of zero, so says little of a scale.
        """
        import pandas

        summary = self.summary
        z = summary.estimates / summary.standard_errors
        columns = (
            summary.estimates,
            summary.standard_errors,
            *summary.intervals.T,
            z,
            2 * special.ndtr(-abs(z)),
        )
        names = ("estimate", "std_error", "lower", "upper", "z", "p_value")
        return pandas.DataFrame(dict(zip(names, columns, strict=True)), index=summary.names)

    @functools.cached_property
    def smoothness(self) -> dict[str, float]:
        """The smoothness of each series, and of a ``learned_prior``'s base, as chosen or given."""
        with backend.on_host(self._double):
            given = initial(self._programs.call, self._programs.seed).smoothness
        pairs = zip(self._programs.sites.samples, self._programs.strengths, strict=True)
        return {site.series.name: float(x * given[site.name]) for site, x in pairs if site.series}

    @_follows_fit
    def sample_params(self, rng_key: jax.Array, num_samples: int = 1000) -> Params:
        """Draws of every param, from a normal approximation in unconstrained space.

        Under a learned prior they are from the params' posterior, with the penalty as a prior.
        """
        root, rng, count = (
            self._root(),
            backend.generator(rng_key),
            whole(num_samples, "num_samples"),
        )
        if shapes := self._shapes():
            return self._programs.space.params(shapes.thetas(shapes.sample(count, rng).steps))
        noise = rng.standard_normal((count, len(root)))
        return self._programs.space.params(self._theta_at(noise @ root.T))

    @_follows_fit
    def derived(self, fn: Callable[[Params], Any], prob: float = 0.95) -> Derived:
        """The estimate, standard error and interval of ``fn(params)``.

        It may return a number, an array, or a list, tuple or dict of those. A list or tuple of
        values of one shape gives arrays, and any other container is kept.
        Those are by the delta method, or under a learned prior the sd and quantiles of draws.
        """
        at, tail = Function(fn, self._programs.space), special.ndtr(-normal_quantile(prob))
        root = self._root(drawn=False, singular=bool(self._analysis.penalties))

        def result(*columns: np.ndarray) -> Derived:
            return Derived(*(shaped_like(x, at.layout) for x in columns))

        if shapes := self._shapes():
            found = at(np.vstack([self._chains.theta, shapes.thetas(shapes.settled().steps)]))
            ends = np.quantile(found[1:], [tail, 1 - tail], axis=0)
            return result(found[0], found[1:].std(0), *ends)

        def evaluate(steps: np.ndarray) -> np.ndarray:
            return at(self._theta_at(steps))

        # Every call has one number of rows, so that `fn` compiles once.
        steps = _SLOPE_STEP * np.concatenate([np.zeros((1, len(root))), root.T, -root.T])
        found = evaluate(steps)
        slopes = np.subtract(*np.split(found[1:], 2)).T / (2 * _SLOPE_STEP)

        def along(x: np.ndarray) -> np.ndarray:
            padded = np.resize(x @ root.T, (-(-len(x) // len(steps)), *steps.shape))
            return np.concatenate([*map(evaluate, padded)])[: len(x)]

        ends = intervals(along, found[0], slopes, np.eye(len(root)), prob)
        columns = np.array([found[0], np.linalg.norm(slopes, axis=1), *ends.T])
        if len(flat := self._flat):
            short = _SLOPE_STEP / np.linalg.norm(flat * self._analysis.information.scale, axis=1)
            above, below = (evaluate(x * short[:, None] * flat) for x in (1, -1))
            if (lost := is_lost((above - below) / (2 * short[:, None]), slopes.T)).any():
                columns[:, lost] = np.nan
                self._warn_not_estimable(
                    "The function" + f" at {first_row(lost)}" * (lost.size > 1), "It is NaN there."
                )
        return result(*columns)

    @functools.cached_property
    def _freedom(self) -> Satterthwaite:
        root = sampling.root_of(self._covariance)
        return Satterthwaite.infinite(root) if self._robust else satterthwaite(self._analysis, root)

    @_follows_fit
    def wald_test(self, fn: Callable[[Params], Any]) -> wald.WaldTest:
        """Test that every element of ``fn(params)`` is zero. ``fn`` is as for :meth:`derived`.

        In a normal model whose likelihood is exact, it is an F test with Satterthwaite's degrees
        of freedom. To test that a variance is zero, use :func:`likelihood_ratio_test`.
        """
        at, findings = Function(fn, self._programs.space), self._maximum.findings
        found, lost = wald.wald_test(
            lambda steps: at(self._theta_at(steps)), findings, self._freedom, self._flat
        )
        if lost.any() and not findings.infinite.any():
            subject = "The function" + f" at {first_row(lost)}" * (lost.size > 1)
            self._warn_not_estimable(subject, "Its test is NaN.")
        return found

    def _warn_not_estimable(self, subject: str, consequence: str) -> None:
        warn(
            f"{subject} is not estimable: it depends on "
            f"{self._entries.listed(self._analysis.solution.singular)} in a way that the data do "
            f"not identify, as for an empty cell of a design. {consequence}"
        )

    @_follows_fit
    def profile_interval(
        self, name: str, index: Any = (), prob: float = 0.95
    ) -> tuple[float, float]:
        """The profile-likelihood interval of one element of a param. It may end at a boundary.

        Args:
            name: The param.
            index: The element's position, as an integer or a tuple.
            prob: The coverage.
        """
        entries, space, level = self._entries, self._programs.space, normal_quantile(prob)
        if name not in entries.sites:
            raise ValueError(
                f"'{name}' is not one of the params {sorted(set(map(str, entries.sites)))}."
            )
        shape, rows = np.shape(self.params[name]), np.flatnonzero(entries.sites == name)
        if np.size(index) != len(shape):
            raise ValueError(f"Param '{name}' has shape {shape}. Give the `index` of one element.")
        entry = rows.reshape(shape)[tuple(np.atleast_1d(index))]
        if entries.reads[entry].sum() != 1:
            raise ValueError(
                f"{entries.names[entry]} is fixed, or its constraint ties it to several others, so "
                "it has no profile of its own. Declare it as a param by itself, or use derived."
            )
        j, rng = int(entries.reads[entry].argmax()), np.random.default_rng(self.result.state.key)
        ends = np.array(
            [profile_end(self._analysis, self._here, j, x, level, rng) for x in (-1, 1)]
        )
        # An infinite coordinate is at its constraint's own limit.
        found = space.entries(np.clip(ends, -1e300, 1e300))[0][:, entries.places[entry]]
        found = np.where(
            abs(found) >= 1e300, np.sign(found) * np.inf, found * (abs(found) > 1e-300)
        )
        return tuple(map(float, found[::-1] if found[0] > found[1] else found))  # type: ignore[return-value]

    @functools.cached_property
    def _carrier(self) -> Any:
        rng = np.random.default_rng(self.result.state.key)
        return sampling.carrier(self._analysis, self._chains, rng)

    @functools.cached_property
    def _sampler(self) -> Sampler | None:
        marginal = self._here.marginal
        suited = isinstance(marginal, Computed) and marginal.has_sampler
        return cast(Computed, marginal).sampler(self._analysis.directions) if suited else None

    def _source(
        self, start: Chains, count: int, root: np.ndarray | None, rng: Rng
    ) -> Iterator[sampling.Draw]:
        """For ``count`` draws a chain, with the params drawn too unless ``root`` is None."""
        basis = self._analysis.directions.basis
        if root is not None and (shapes := self._shapes()):
            return sampling.by_shapes(shapes, start, count, rng)
        if self._sampler:
            root = 0 * self._covariance if root is None else root
            return sampling.by_sampler(self._sampler, basis, start, root, rng)
        if root is None:
            return sampling.conditional(start, rng)
        return sampling.by_transport(self._carrier, basis, start, root, rng)

    def _portions(
        self, rng_key: Any, count: int, root: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, Params]]:
        chains = min(count, max(len(self._chains.position), self._programs.width))
        rng, start = backend.generator(rng_key), self._chains.copies(chains)
        source = self._source(start, math.ceil(count / chains), root, rng)
        return values.portions(start, source, count, rng)

    def _draws(
        self, rng_key: Any, num_samples: int, root: np.ndarray | None
    ) -> tuple[np.ndarray, Params]:
        count = whole(num_samples, "num_samples")
        return values.joined(self._portions(rng_key, count, root), count)

    @_follows_fit
    def sample_posterior(
        self, rng_key: jax.Array, num_samples: int = 1000, param_uncertainty: bool = True
    ) -> Params:
        """Joint draws of the params and of the latent and deterministic sites.

        Each draw takes its params as :meth:`sample_params` does, and its latents from their
        posterior given those. With ``param_uncertainty=False`` the params stay at the estimates.
        """
        theta, sites = self._draws(
            rng_key, num_samples, self._root() if param_uncertainty else None
        )
        return {**self._programs.space.params(theta), **sites}

    @_follows_fit
    def effects(self, site: str, prob: float = 0.95, *, param_uncertainty: bool = True) -> Any:
        """A pandas table of a latent or deterministic site: mean, sd, lower and upper.

        It has a row for each element, under the fit's ``coords``. The mean is the posterior's at
        the estimates, which in a linear model is the best linear unbiased prediction. The sd and
        the interval are from draws, with a fixed key. They allow for the uncertainty in the params
        unless ``param_uncertainty=False``, which gives lme4's conditional sds.
        """
        import pandas

        reach, index = normal_quantile(prob), effects.index_of(self._chains, self._labels, site)
        key, count = np.zeros(2, np.uint32), effects.num_draws(self._chains)
        start = self._chains.copies(max(len(self._chains.position), self._programs.width))
        rng, given = backend.generator(key), functools.partial(self._source, start, count, None)
        whole_rounds = math.ceil(count / len(start.position)) * len(start.position)
        source = effects.centred(self._here.marginal, start, given, rng)
        parts = values.portions(start, source, whole_rounds, rng)
        found = effects.spread((x[site] for _, x in parts), whole_rounds, reach)
        if param_uncertainty:
            parts = self._portions(key, count, self._root())
            wider = effects.spread((x[site] for _, x in parts), count, reach)
            found = wider._replace(mean=found.mean)
        return pandas.DataFrame(found._asdict(), index)

    def _redrawn(self, names: Collection[str]) -> list[str]:
        sites = self._programs.sites
        latents = {site.name: site for site in sites.latents + sites.discrete}
        found = [sites.sampled(x) for x in ([names] if isinstance(names, str) else names)]
        if unknown := [name for name in found if name not in latents]:
            raise ValueError(
                f"`redraw` has '{unknown[0]}', which is not one of the latents {sorted(latents)}."
            )
        if flat := [name for name in found if latents[name].improper]:
            raise ValueError(
                f"'{flat[0]}' has a prior that is flat or cannot be sampled, so it cannot be drawn "
                "afresh. Leave it out of `redraw`, or give it a proper prior."
            )
        return found

    def residuals(
        self, rng_key: jax.Array, site: str | None = None, redraw: Collection[str] = ()
    ) -> np.ndarray:
        """Randomised quantile residuals, which are uniform on (0, 1) if the model holds.

        Each is the rank of an observation among data simulated at the estimates, with ties broken
        at random. The result has the shape of the data, and is NaN where those are masked.

        Args:
            rng_key: A JAX random key.
            site: The observed site, if the model has several.
            redraw: Latent sites to draw from their prior for each simulation, so that the
                residuals check that prior too, but are correlated within a group. The others are
                held at one draw from their posterior.
        """
        return self._residuals(rng_key, site, redraw).quantiles

    def _residuals(self, rng_key: Any, site: str | None, redraw: Collection[str]) -> Residuals:
        self._warn_if_unfinished("residuals")
        sites, rng, redraw = self._programs.sites, backend.generator(rng_key), self._redrawn(redraw)
        site = observed_site(sites, site)
        kept = [x.name for x in sites.latents + sites.discrete if x.name not in redraw]
        with backend.on_host(self._double):
            drawn = self._draws(rng_key, 1, None)[1] if kept else {}
            given = {name: drawn[name] for name in kept}
            return quantile_residuals(self._chains, site, given, rng.spawn(1)[0])

    @_follows_fit
    def predict(
        self,
        rng_key: jax.Array,
        *args: Any,
        redraw: Collection[str] = (),
        num_samples: int = 1000,
        **kwargs: Any,
    ) -> Params:
        """Simulate the observed and deterministic sites for other arguments of the model.

        Args:
            rng_key: A JAX random key.
            *args: The model's arguments. The observed data may be None.
            redraw: Latent sites to draw afresh from their prior, as for new groups. The others keep
                their posterior draws. The params' uncertainty is included either way.
            num_samples: How many draws.
            **kwargs: The model's keyword arguments.
        """
        old, redraw = self._programs, self._redrawn(redraw)
        latents = {site.name: site for site in old.sites.latents + old.sites.discrete}
        model = old.call.model
        binder = Binder(model.source, model.static_kwargs, sharding.automatic, fitting=False)
        call = model.cache.setdefault("predictions", binder).bind(args, kwargs)
        sites, observed = (
            describe(call, fitting=False),
            [s.name for s in old.sites.of_kind("observed")],
        )
        kept = [site for site in sites.samples if site.name in latents and site.name not in redraw]
        for site in kept:
            if site.shape != latents[site.name].shape:
                raise ValueError(
                    f"Latent site '{site.name}' has shape {site.shape} for these arguments, but "
                    f"{latents[site.name].shape} in the fit. For new groups, name it in `redraw`. "
                    "For known ones, keep its plate at the fitted size and select from it by index."
                )
        samples = tuple(
            s._replace(kind="observed") if s.name in observed else s for s in sites.samples
        )
        programs = Programs.of(call, replace(sites, samples=samples), old.space)
        # What a scale does to a prediction is hidden in the draws of the latents.
        solution, (basis, bounded, _) = self._analysis.solution, self._analysis.directions
        by_row = len(self._flat) > 0 and not (solution.singular & bounded).any()
        root = self._root(singular=not by_row)
        count = whole(num_samples, "num_samples")
        parts = (
            (theta, {site.name: draws[site.name] for site in kept})
            for theta, draws in self._portions(rng_key, count, root)
        )
        theta, given = next(parts)
        values.check_indices(programs, theta, given)
        if by_row:
            directions = np.vstack([self._flat, root.T]) @ basis.T
            for name, x in values.slopes(programs, self._chains.theta, given, directions).items():
                if (lost := is_lost(*np.split(x, [len(self._flat)]))).any():
                    subject = f"The prediction of '{name}' at {first_row(lost)}"
                    self._warn_not_estimable(subject, "Its draws there are arbitrary.")
        rng, rows = backend.generator(rng_key).spawn(1)[0], itertools.chain([(theta, given)], parts)
        return values.joined((values.simulate(programs, *row, rng) for row in rows), count)

    @_follows_fit
    def bootstrap(
        self, rng_key: jax.Array, num_replicates: int, *, progress_bar: bool = True
    ) -> Params:
        """The params refitted to data simulated from the fit, one row for each replicate.

        A replicate that does not converge has NaN in its row, and a warning counts those.
        """
        rng, count = backend.generator(rng_key), whole(num_replicates, "num_replicates")
        refit = self._refit()
        rows = [
            refit(data, rng) for data in refits.simulations(self._chains, count, rng, progress_bar)
        ]
        theta = np.array(
            [self._theta_of(x, rng) if x else self._chains.theta + np.nan for x in rows]
        )
        refits.warn_of_failures(rows.count(None), count, "Their rows are NaN.")
        return self._programs.space.params(theta)

    def _theta_of(self, found: Value, rng: Rng) -> np.ndarray:
        return found.marginal.theta

    def _refit(self) -> refits.Refit:
        return refits.Refit(self._analysis, self._chains, self.result.state, self._settings)

    def distribution(self, site: str, params: Params | None = None) -> Any:
        """The NumPyro distribution at a sample site, without its plates, masks or censoring.

        ``params`` are other values than the estimates, as a function given to :meth:`derived` has.
        """
        if params is None:
            self._warn_if_unfinished("distribution")
        programs = replace(self._programs, call=sharding.local(self._programs.call))
        if not backend.is_double():
            programs = jax.tree.map(lambda x: to_model(np.asarray(x)), programs)
        with backend.turn:
            return distribution(programs, self.params if params is None else params, site)

    @_follows_fit
    def band(self, site: str, grid: Any, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Pointwise lower and upper limits for the density at a site, at the values in ``grid``.

        For a site of vectors, ``grid`` has a row for each point.
        They allow for the uncertainty in the params, and in any smoothness that the fit chose.
        """
        points, reach = np.asarray(as_numpy(grid, "grid"), float), normal_quantile(prob)
        if points.ndim not in (1, 2) or np.isnan(points).any():
            raise ValueError("`grid` must be a vector of values or rows of points, with no NaN.")
        self._root()
        if shapes := self._shapes():
            thetas = shapes.thetas(shapes.settled().steps)
            return densities.band_of_draws(self._programs, thetas, site, points, prob)
        covariances = [self._covariance, *smoothness.averaged_covariances(self._analysis)]
        at = (self._programs, self._chains.theta, self._analysis.directions.basis)
        return densities.normal_band(*at, covariances, site, points, reach)

    @_follows_fit
    def to_arviz(self, rng_key: jax.Array | None = None, num_samples: int = 250) -> Any:
        """Joint draws as in :meth:`sample_posterior`, in the form that the installed ArviZ expects.

        The groups are those of :func:`to_arviz`, but the params are in ``posterior``. There are
        four chains, of ``num_samples`` draws each. ``rng_key=None`` is a fixed key.
        """
        key = np.zeros(2, np.uint32) if rng_key is None else rng_key
        rng, count = backend.generator(key), whole(num_samples, "num_samples")
        start = self._chains.copies(_EXPORTED_CHAINS)
        source = self._source(start, count, self._root(), rng)
        groups, theta, mixing = values.collect(start, source, count, rng, True, with_params=True)
        warn(mixing.complaint)
        assessment.warn_of_weights(self._chains)
        groups["posterior"] |= datasets.flattened(self._programs.space.params(theta))
        pointwise = self._here.likelihood.pointwise
        groups["observed_data"] = values.layout(self._chains).data
        known = datasets.variables(self._chains, pointwise)
        groups["constant_data"] = {} if pointwise is None else {datasets.MARGINAL: pointwise}
        masked = [site.name for site in self._programs.sites.samples if site.masked]
        note = (
            "The params' draws are a normal approximation about their estimates, in unconstrained "
            "space, or under a learned prior from their posterior. Each draw of the latents is "
            "from their posterior given that draw of the params."
        )
        return datasets.assemble(groups, known, masked, self._labels, params_draws=note)


def unwrapped(fit: Any, name: str) -> ALMONDFit:
    """The fit itself, or the one that a ``MixedFit`` holds."""
    if not isinstance(found := getattr(fit, "fit", fit), ALMONDFit):
        raise TypeError(
            f"'{name}' is a {type(fit).__name__}. Pass what ALMOND.fit returns, or fit_mixed."
        )
    return found
