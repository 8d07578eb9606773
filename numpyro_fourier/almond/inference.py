"""The ALMOND class: SVI's interface, and what a statistician asks after the fit."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import backend, memory, options
from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.protocol import MarginalLikelihood
from numpyro_fourier.almond.mcmc import schedules
from numpyro_fourier.almond.mcmc.draws import Chains, Mixing, Rng
from numpyro_fourier.almond.mcmc.kernels import MALA, Kernel
from numpyro_fourier.almond.model import flat_priors, saturation
from numpyro_fourier.almond.model.arguments import Call, live, whole
from numpyro_fourier.almond.model.binding import Binder
from numpyro_fourier.almond.model.compilation import jitted
from numpyro_fourier.almond.model.description import describe
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim import loop
from numpyro_fourier.almond.optim.approach import Approach
from numpyro_fourier.almond.optim.maximum import maximise
from numpyro_fourier.almond.optim.step import Settings
from numpyro_fourier.almond.optim.tolerances import PRECISE
from numpyro_fourier.almond.options import Request
from numpyro_fourier.almond.results import assessment, restricted, sampling, values
from numpyro_fourier.almond.results.fitted import ALMONDFit
from numpyro_fourier.almond.results.labels import Labels
from numpyro_fourier.almond.results.summary import Summary
from numpyro_fourier.almond.results.warning import warn
from numpyro_fourier.almond.state import resume, sharding, start, storage
from numpyro_fourier.almond.state.state import ALMONDRunResult, ALMONDState, as_dtype, state_of
from numpyro_fourier.almond.state.warm_start import WarmStart, warm_start


class ALMOND:
    """Maximises a model's marginal likelihood, with the interface of NumPyro's ``SVI``.

    Every ``numpyro.param`` is estimated, and every unobserved ``numpyro.sample`` is integrated
    out by persistent Langevin chains that grow longer as the fit goes on (Qiu and Wang,
    doi 10.1080/01621459.2019.1691563).

    :meth:`fit` gives the whole answer in one call. :meth:`init`, :meth:`update` and :meth:`run` are
    SVI's loop, and the methods that follow those take the model's arguments again, for the same or
    new data. They also take ``init_state=``, a state whose chains they start from. Every method
    takes ``model_kwargs=``, a dict for a model's keyword that clashes with one of the method's own.

    Args:
        model: A NumPyro model.
        guide: An SVI guide, which asks for a variational warm start of the params and the chains.
        optim: A NumPyro or Optax optimiser. None needs no tuning, and follows the data's units.
        loss: The warm start's loss. None is ``Trace_ELBO()``.
        kernel: :class:`MALA`, the default, or :class:`ULA`.
        num_chains: Chains for each unit. None is 16, 8 or 4, the fewer the larger the data,
            and up to 512 under frequency weights.
        chain_length: Moves a step, as a number or a function of the step count. None grows.
        warm_start_steps: The SVI steps that :meth:`init` takes if there is a guide.
        warm_start_optim: Their optimiser. None is Adam with a rate of 0.01.
        **static_kwargs: Keyword arguments for the model and the guide that never change.
    """

    def __init__(
        self,
        model: Callable,
        guide: Callable | None = None,
        optim: Any = None,
        loss: Any = None,
        *,
        kernel: Kernel | None = None,
        num_chains: int | None = None,
        chain_length: schedules.Schedule | None = None,
        warm_start_steps: int = 1000,
        warm_start_optim: Any = None,
        **static_kwargs: Any,
    ) -> None:
        if guide is not None and not callable(guide):
            raise TypeError("The second argument is the guide. Pass an optimiser as optim=.")
        if kernel is not None and (isinstance(kernel, type) or not hasattr(kernel, "move")):
            raise TypeError(f"`kernel` is {kernel!r}. Pass an instance, such as MALA() or ULA().")
        schedules.check_positive(chain_length, "chain_length")
        self.model, self.guide, self.loss = model, guide, loss
        self.num_chains = None if num_chains is None else whole(num_chains, "num_chains")
        self.warm_start_steps = whole(warm_start_steps, "warm_start_steps", least=0)
        self.warm_start_optim = warm_start_optim
        self._binder = Binder(model, static_kwargs, sharding.automatic)
        self._settings = Settings(kernel or MALA(), chain_length, options.as_numpyro(optim))

    def _bind(self, args: tuple, kwargs: dict[str, Any], afresh: bool = True) -> Call:
        with jax.set_mesh(None) if not _is_traced((args, kwargs)) else nullcontext():
            return self._binder.bind(args, kwargs, afresh)

    @contextmanager
    def _on_host(self, args: tuple, kwargs: dict[str, Any], double: bool = True) -> Iterator[Call]:
        """The model on these data, in float64 unless it insists on float32."""
        backend.refuse_traced((args, kwargs))
        call = None
        if double and not backend.is_double():
            try:
                with backend.on_host(True):
                    call = self._bind(args, kwargs)
            except TypeError:  # as when a scan's carry is float32; any other cause is raised below
                double = False
        with backend.on_host(double):
            call = call or self._bind(args, kwargs)
            token = live.set(call.model)
            try:
                yield call
            finally:
                live.reset(token)

    def _start(
        self, rng: Rng, call: Call, init_params: Params | None, fixed: Params | None = None
    ) -> tuple[Joint, ALMONDState]:
        """``fixed`` is None for ``init``, whose params stay as they are given."""
        given, drawn = dict(init_params or {}), None
        if fixed is not None:
            memory.check_fit(describe(call))
        names, optim = [site.name for site in describe(call).params], self._settings.optim
        own = {n: x for n, x in given.items() if n in names or self.guide is None}
        programs, theta = start.read_params(call, rng, own, "init_params", fixed)
        if fixed is not None:
            free = programs.space.marks(lambda site: not (site.name in fixed or site.nuisance))
            theta = saturation.unsaturated(programs, theta, free)
        joint = start.examine(programs, theta)
        count = self.num_chains or start.default_chains(joint, theta)
        # Bad data should get their own error, before SVI meets them.
        near = fixed is None or not programs.is_large  # a large fit may never need its chains
        state = start.new_state(joint, theta, rng, count, optim is None, near=near)
        if self.guide is not None:
            how = WarmStart(self.guide, self.loss, self.warm_start_optim, self.warm_start_steps)
            given |= programs.space.params(theta)
            given, drawn = warm_start(sharding.local(call), how, rng, given, count)
            theta = start.read_params(call, rng, given, "init_params", fixed)[1]
            state = start.new_state(joint, theta, rng, count, optim is None, drawn)
        return joint, start.with_optimiser(state, optim)

    def _init(
        self, rng_key: Any, args: tuple, kwargs: dict, init_params: Params | None
    ) -> ALMONDState:
        if _is_traced(rng_key):
            raise TypeError(
                "init and run cannot run under jit or vmap. Call init outside, and transform "
                "update."
            )
        with self._on_host(args, kwargs, backend.is_double()) as call:
            joint, state = self._start(backend.generator(rng_key), call, init_params)
            if message := start.too_dense(joint):
                warn(message + " The chains will mix slowly.")
            return resume.to_device(state, call)

    def fit(
        self,
        rng_key: jax.Array,
        *args: Any,
        fixed: Params | None = None,
        init_params: Params | None = None,
        init_state: ALMONDState | None = None,
        max_steps: int = 10_000,
        robust: bool = False,
        precision: str = "float64",
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        progress_bar: bool = True,
        integration: str = options.AUTO,
        integrate_out: Sequence[str] = options.NO_NAMES,
        **kwargs: Any,
    ) -> ALMONDFit:
        """Fit until the estimates have settled, and work out errors, likelihood and verdict.

        Args:
            rng_key: A JAX random key.
            *args: The model's arguments.
            fixed: Values, by name, at which to hold params. They may lie on a boundary.
            init_params: Starting values, in constrained space, for some or all of the params.
            init_state: A state from which to go on, such as ``fit.result.state``.
            max_steps: The most steps to take in this call.
            robust: Whether to give sandwich errors, which need independent units.
            precision: "float64" or "float32", for this fit alone.
            coords: Labels along dimensions, as in ArviZ. Plates name the dimensions of sites.
            dims: Names for the dimensions of params and sites, as in ArviZ.
            progress_bar: Whether to show one.
            integration: "auto" computes the marginal likelihood wherever that passes a check, and
                "langevin" uses the chains alone. ``summary.integration`` names what ran.
            integrate_out: Params that get a flat prior, as REML gives the fixed effects. They stay
                in the tables, with errors, and count in the degrees of freedom.
            **kwargs: The model's keyword arguments. A model that has one named ``integration`` or
                ``integrate_out`` gets it, in place of the option.

        Raises:
            Interrupted: On Ctrl-C. Its ``result`` is the fit so far.
            Diverged: If a step is not finite. Its ``result`` is the last good fit.
        """
        if precision not in ("float64", "float32"):
            raise ValueError(f'`precision` is {precision!r}. Choose "float64" or "float32".')
        options.check_one_start(init_state, init_params)
        compute, names, keywords = options.integration_options(
            self.model, integration, integrate_out
        )
        steps, kwargs = whole(max_steps, "max_steps"), kwargs | keywords
        request = Request(
            fixed or {}, init_params, init_state, steps, robust, compute, progress_bar
        )
        rng, labels = backend.generator(rng_key), Labels.of(coords, dims)
        with self._on_host(args, kwargs, precision == "float64") as call:
            if names:
                return self._fit_restricted(rng, call, args, kwargs, names, request, labels)
            return self._fit(rng, call, request, labels)

    def _fit(
        self, rng: Rng, call: Call, request: Request, labels: Labels, quiet: bool = False
    ) -> ALMONDFit:
        with loop.Progress(request.progress_bar) as progress:
            if request.init_state is None:
                joint, state = self._start(rng, call, request.init_params, request.fixed)
            else:
                joint, state = resume.on_host(call, request.init_state)
            progress.record(start.holding(joint, state, request.fixed, self._settings.optim))
            assessment.check_request(joint, progress.state, request.robust, labels)
            goal = PRECISE._replace(effort=self._effort(joint, state.theta))
            how = (self._settings, request.max_steps, request.compute, rng)
            maximum = maximise(Approach(progress, joint, call, *how), goal)
            progress.phase("done")
            progress.bar.close()
            return ALMONDFit(
                progress.result(), maximum, self._settings, request.robust, labels, quiet
            )

    def _fit_restricted(
        self,
        rng: Rng,
        call: Call,
        args: tuple,
        kwargs: dict[str, Any],
        names: Sequence[str],
        request: Request,
        labels: Labels,
    ) -> ALMONDFit:
        given = request.init_params or {}
        if request.init_state is not None:
            given = self.get_params(resume.to_host(state_of(request.init_state)))
        programs = start.read_params(call, rng, given, "init_params", None, True)[0]
        shapes, inner = flat_priors.shapes_of(names, programs.space, request.fixed), copy.copy(self)
        inner.model, inner.guide = flat_priors.with_flat_priors(call.model.fn, shapes), None
        inner._binder = Binder(inner.model, self._binder.static_kwargs, sharding.automatic)
        others = {name: x for name, x in given.items() if name not in shapes}
        request = request._replace(init_params=others, init_state=None)
        fit = inner._fit(rng, inner._bind(args, kwargs), request, Labels({}, {}), quiet=True)
        return restricted.RestrictedFit(fit, programs, list(shapes), request.fixed, labels, rng)

    def _effort(self, joint: Joint, theta: np.ndarray) -> float:
        # Asking for more chains must buy more work, and not only split the same work further.
        return max(1.0, (self.num_chains or 0) / start.default_chains(joint, theta, False))

    def init(
        self, rng_key: jax.Array, *args: Any, init_params: Params | None = None, **kwargs: Any
    ) -> ALMONDState:
        """Check the model and the data, find the independent units, and start the chains.

        Args:
            rng_key: A JAX random key.
            *args: The model's arguments.
            init_params: Starting values, in constrained space, for some or all of the params.
            **kwargs: The model's keyword arguments.
        """
        return self._init(rng_key, args, kwargs, init_params)

    def update(
        self,
        state: ALMONDState,
        *args: Any,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> tuple[ALMONDState, jax.Array]:
        """Take one step. Returns the new state and the loss.

        A step that is not finite leaves the params as they were, and its loss is NaN.
        ``forward_mode_differentiation`` is accepted as in SVI but not needed: a model that has
        no reverse mode is recognised.
        """
        if _is_traced((state, args, kwargs)) and (
            mesh := sharding.explicit_mesh((state, args, kwargs))
        ):
            return sharding.with_automatic_axes(self.update, mesh, state, args, kwargs)
        with (
            backend.turn,
            nullcontext() if _is_traced((state, args, kwargs)) else jax.set_mesh(None),
        ):
            joint, state = resume.on_device(call := self._bind(args, kwargs, False), state)
            if joint.sites.latents:
                watch = jitted(call.model.cache, resume.watch_for_batches)
                state = replace(state, recent=watch(call, state.recent))
            out = loop.take_steps(joint, state, self._settings, 1, True)
            return out.state, out.losses[0]

    stable_update = update

    def run(
        self,
        rng_key: jax.Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: ALMONDState | None = None,
        init_params: Params | None = None,
        **kwargs: Any,
    ) -> ALMONDRunResult:
        """Take a given number of steps, in JAX's present precision.

        Args:
            rng_key: A JAX random key. It is not used with ``init_state``, which has its own.
            num_steps: How many steps to take. 1000 to 2000 suit most models, and
                :meth:`summary` says whether they were enough.
            *args: The model's arguments.
            progress_bar: Whether to show one.
            stable_update: Whether to skip a step that is not finite, instead of stopping.
            forward_mode_differentiation: As in :meth:`update`.
            init_state: A state from which to go on.
            init_params: As in :meth:`init`.
            **kwargs: The model's keyword arguments.

        Raises:
            Interrupted: On Ctrl-C. Its ``result`` is the fit so far.
            Diverged: If a step is not finite. Its ``result`` is the last good fit.
        """
        num_steps = whole(num_steps, "num_steps")
        options.check_one_start(init_state, init_params)
        with loop.Progress(progress_bar, num_steps) as progress:
            state = (
                self._init(rng_key, args, kwargs, init_params) if init_state is None else init_state
            )
            with backend.turn, jax.set_mesh(None):
                call = self._bind(args, kwargs, afresh=init_state is not None)
                joint, state = resume.on_device(call, state)
                progress.record(state)
                del state  # or the first chains would be held to the end
                progress.advance(joint, self._settings, num_steps, stable_update)
                result = progress.result()
        if skipped := int(np.isnan(np.asarray(result.losses)).sum()):
            warnings.warn(
                f"{skipped} of {num_steps} steps were not finite and were skipped. Run without "
                "stable_update to learn which site is at fault.",
                RuntimeWarning,
                stacklevel=2,
            )
        return result

    def get_params(self, state: ALMONDState) -> Params:
        """The estimates, in constrained space: an average of the recent iterates."""
        return loop.estimates(state)

    def evaluate(self, state: ALMONDState, *args: Any, **kwargs: Any) -> jax.Array:
        """The loss on all the data: the negative log joint density, averaged over the chains.

        Other data than the state's get chains of their own, which under ``jit`` they cannot. The
        loss there is NaN, with a warning.
        """
        with backend.turn:
            call = self._bind(args, kwargs, afresh=False)
            sites, own = describe(call), resume.is_own(call, state_of(state))
            if not sites.latents or _is_traced((own, state)) or own:
                return jitted(call.model.cache, resume.loss)(*resume.on_device(call, state))
        with self._on_host(args, kwargs, backend.is_double()) as call:
            state = resume.to_host(state)
            rng, params = np.random.default_rng(state.key), state.space.params(state.theta)
            chains = assessment.chains_at(call, params, None, self.num_chains, rng, state)[0]
            return jnp.asarray(-chains.joint.evaluate(chains.theta, chains.position).total.mean())

    def get_trace(self, result: ALMONDRunResult | ALMONDState) -> dict[str, Any]:
        """The history of a fit: each of the first 64 steps, then 32 for every doubling.

        Returns:
            A dict of arrays with one row for each recorded step: ``step``, ``loss``,
            ``acceptance_rate``, ``step_size`` and ``chain_length``, and two dicts of such arrays:
            ``params``, the estimates, and ``iterates``, of which those are an average. Networks
            and other params beyond the first 256 numbers are not recorded.
        """
        state = sharding.local(state_of(result))
        used = np.asarray(state.history.step) > 0
        trace = {name: np.asarray(x)[used] for name, x in state.history._asdict().items()}
        with backend.on_host(state.theta.dtype == np.float64):
            for name in ("params", "iterates"):
                trace[name] = as_dtype(state.space.newton.params(trace[name]), state.theta.dtype)
        return trace

    def save(self, path: str | os.PathLike, state: ALMONDState) -> None:
        """Write a state to a file, atomically and without pickle."""
        state = sharding.local(state_of(state))
        if jax.process_index():  # every process helps to gather the state, and one writes it
            return
        with backend.on_host(True):
            storage.save(path, as_dtype(state, state.theta.dtype))

    def load(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> ALMONDState:
        """Read a state that :meth:`save` wrote. The other arguments are the model's."""
        header, arrays = storage.read(path)
        double = arrays["chains"].dtype == np.float64
        with self._on_host(args, kwargs, double or backend.is_double()) as spread:
            call, optim = sharding.local(spread), self._settings.optim
            state = storage.restore(
                header, arrays, start.with_optimiser(start.blank_state(call, optim is None), optim)
            )
            if header["version"] == 1:  # which lacks part of the structure
                state = as_dtype(resume.on_host(call, state)[1], state.theta.dtype)
            # On the host a float64 fit keeps its digits, whatever JAX's setting.
            return state if double else resume.to_device(state, spread)

    @contextmanager
    def _chains(
        self,
        rng_key: Any,
        source: Any,
        args: tuple,
        kwargs: dict[str, Any],
        init_state: ALMONDState | None,
        precise: bool = True,
    ) -> Iterator[tuple[Chains, Mixing, Rng]]:
        """Chains at the params of ``source``: a dict, a result, or a state."""
        rng, fitted = (
            backend.generator(rng_key),
            None if hasattr(source, "keys") else state_of(source),
        )
        params = (
            source if fitted is None else getattr(source, "params", None) or self.get_params(fitted)
        )
        with self._on_host(args, kwargs, precise or backend.is_double()) as call:
            if (
                init_state is None
                and fitted is not None
                and resume.is_own(call, resume.to_host(fitted))
            ):
                init_state = fitted
            how = (init_state, self.num_chains, rng, fitted or init_state, precise)
            yield *assessment.chains_at(call, params, *how), rng

    def sample_posterior(
        self,
        rng_key: jax.Array,
        params: Params,
        *args: Any,
        num_samples: int = 250,
        group_by_chain: bool = False,
        init_state: ALMONDState | None = None,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Draw the latent and deterministic sites from their posterior, given ``params``.

        The draws are conditional on the params, and so leave out the uncertainty in those.

        Args:
            rng_key: A JAX random key.
            params: The params, in constrained space.
            *args: The model's arguments.
            num_samples: Draws for each chain.
            group_by_chain: Whether the leading axes are (chains, draws), or these merged.
            init_state: A state whose chains to start from.
            **kwargs: The model's keyword arguments.
        """
        num_samples = whole(num_samples, "num_samples")
        with self._chains(
            rng_key, options.checked_params(params), args, kwargs, init_state, False
        ) as (
            chains,
            _,
            rng,
        ):
            groups, _, mixing = values.collect(
                chains, sampling.conditional(chains, rng), num_samples, rng
            )
        warn(mixing.complaint)
        draws = groups["posterior"]
        if group_by_chain:
            return draws
        return jax.tree.map(lambda x: x.reshape(len(x) * num_samples, *x.shape[2:]), draws)

    def log_marginal_likelihood(
        self,
        rng_key: jax.Array,
        params: Params,
        *args: Any,
        init_state: ALMONDState | None = None,
        **kwargs: Any,
    ) -> MarginalLikelihood:
        """The log-likelihood of ``params``, with the latents integrated out and no penalty."""
        with self._chains(rng_key, options.checked_params(params), args, kwargs, init_state) as (
            chains,
            mixing,
            rng,
        ):
            marginal, mixing = assessment.marginal_at(chains, mixing)
            here = marginal.value(rng)
        warn(here.complaint, mixing.complaint)
        return here.likelihood

    def standard_errors(
        self,
        rng_key: jax.Array,
        params: Params,
        *args: Any,
        init_state: ALMONDState | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Standard errors from the observed information, penalty included, shaped like ``params``.

        Fourier coefficients and network weights are accounted for, and have None as their error.
        An estimate at a boundary, or one that the data cannot identify, has NaN, with a warning.
        """
        with self._chains(rng_key, options.checked_params(params), args, kwargs, init_state) as (
            chains,
            mixing,
            rng,
        ):
            marginal, mixing = assessment.marginal_at(chains, mixing)
            errors = assessment.standard_errors(marginal, self._effort(*chains[:2]), rng)
        warn(mixing.complaint)
        return jax.tree.map(lambda x: jnp.asarray(x, float), errors)

    def summary(
        self,
        rng_key: jax.Array,
        result: ALMONDRunResult,
        *args: Any,
        init_state: ALMONDState | None = None,
        **kwargs: Any,
    ) -> Summary:
        """Estimates, errors, the likelihood and diagnostics. Warns if the fit has not converged."""
        state = sharding.local(state_of(result))
        with self._chains(rng_key, result, args, kwargs, init_state) as (chains, mixing, rng):
            return assessment.summary(
                chains, mixing, as_dtype(state, state.theta.dtype), self._effort(*chains[:2]), rng
            )


def _is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
