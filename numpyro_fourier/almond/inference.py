"""The ALMOND class: SVI's interface, and what a statistician asks after the fit."""

import numbers
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax
from numpyro.optim import Minimize, optax_to_numpyro

from numpyro_fourier.almond import driver, optimiser, schedules, sharding, start, storage
from numpyro_fourier.almond.arguments import Call, Model, bind, compiled, fingerprint
from numpyro_fourier.almond.evidence import MarginalLikelihood, marginal_likelihood
from numpyro_fourier.almond.kernels import MALA, Kernel
from numpyro_fourier.almond.outline import describe_for_fitting
from numpyro_fourier.almond.posterior import Posterior, latent_values
from numpyro_fourier.almond.sites import Params, constrain
from numpyro_fourier.almond.state import ALMONDRunResult, ALMONDState, ConvergenceWarning
from numpyro_fourier.almond.step import Settings, advance
from numpyro_fourier.almond.summary import Summary, summarise
from numpyro_fourier.almond.target import Target
from numpyro_fourier.almond.uncertainty import Uncertainty
from numpyro_fourier.almond.warm_start import warm_start


class ALMOND:
    """Maximises a model's marginal likelihood, with the interface of NumPyro's ``SVI``.

    Every ``numpyro.param`` is estimated, and every unobserved ``numpyro.sample`` is integrated
    out by persistent Langevin chains that grow longer as the fit goes on (Qiu and Wang,
    doi 10.1080/01621459.2019.1691563).

    The methods that follow a fit take the model's arguments again, for the same or new data. They
    also take ``init_state=``, a state whose chains they start from. Every method takes
    ``model_kwargs=``, a dict for a model's keyword that clashes with one of the method's own.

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
        self._model = Model(model, static_kwargs)
        self._settings = Settings(kernel or MALA(), chain_length, _as_numpyro(optim))

    def _bind(self, args: tuple, kwargs: dict[str, Any]) -> Call:
        kwargs = {**kwargs}
        kwargs.update(kwargs.pop("model_kwargs", None) or {})
        return sharding.automatic(bind(self._model, args, kwargs, _traceable))

    def _resume(self, state: ALMONDState, call: Call) -> tuple[Target, ALMONDState]:
        if not isinstance(state, ALMONDState):
            raise TypeError(f"Expected a state, not {type(state).__name__}. Pass result.state.")
        return start.resume(call, describe_for_fitting(call), state)

    def _init(self, rng_key: Any, spread: Call, init_params: Params | None) -> ALMONDState:
        if spread.is_traced or isinstance(rng_key, jax.core.Tracer):
            raise TypeError(
                "init and run look at the data, so they cannot run under jit or vmap. Call init "
                "outside, and transform update."
            )
        call, seed = sharding.local(spread), start.seed_of(rng_key)
        outline = describe_for_fitting(call)
        num_chains = self.num_chains
        given, drawn = dict(init_params or {}), None
        if self.guide is not None:
            own = {site.name: given[site.name] for site in outline.params if site.name in given}
            theta, constraints = start.read_params(call, outline, seed, own, "init_params")
            # Bad data should get their own error, before SVI meets them.
            state = start.new_state(
                call, outline, self._settings, seed, theta, constraints, num_chains
            )
            given, drawn = warm_start(
                *(call, outline, seed, {**given, **self.get_params(state)}, self.guide, self.loss),
                *(self.warm_start_optim, self.warm_start_steps, len(state.position)),
                forward_mode_differentiation=not state.layout.structure.reversible,
            )
        theta, constraints = start.read_params(call, outline, seed, given, "init_params")
        state = start.new_state(
            call, outline, self._settings, seed, theta, constraints, num_chains, drawn
        )
        return sharding.place(state, spread)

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
        return self._init(rng_key, self._bind(args, kwargs), init_params)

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
        target, state = self._resume(state, self._bind(args, kwargs))
        if target.outline.latents:
            state = replace(state, recent=start.watch_for_batches(target.call, state.recent))
        out = advance(target, state, 1, True, settings=self._settings)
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
        """Fit the model.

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
        if init_state is not None and init_params is not None:
            raise ValueError("Pass init_state to go on with a fit, or init_params, but not both.")
        call = self._bind(args, kwargs)
        state = self._init(rng_key, call, init_params) if init_state is None else init_state
        target, state = self._resume(state, call)
        return driver.drive(target, state, self._settings, num_steps, progress_bar, stable_update)

    def get_params(self, state: ALMONDState) -> Params:
        """The estimates, in constrained space: an average of the recent iterates."""
        return driver.estimates(state.constraints, state.average)

    def evaluate(self, state: ALMONDState, *args: Any, **kwargs: Any) -> jax.Array:
        """The loss on all the data: the negative log joint density, averaged over the chains."""
        return _loss(*self._resume(state, self._bind(args, kwargs)))

    def get_trace(self, result: ALMONDRunResult | ALMONDState) -> dict[str, Any]:
        """The course of a fit: each of the first 64 steps, then 32 for every doubling.

        Returns:
            A dict of arrays with one row for each recorded step: ``step``, ``loss``,
            ``acceptance_rate``, ``step_size`` and ``chain_length``, and two dicts of such arrays:
            ``params``, the estimates, and ``iterates``, of which those are an average. Networks
            and other params beyond the first 256 numbers are not recorded.
        """
        state = sharding.local(state_of(result))
        used = np.asarray(state.history.step) > 0
        trace = {name: np.asarray(x)[used] for name, x in state.history._asdict().items()}
        params_at = optimiser.flatten(state.theta, state.small)[1]
        for name in ("params", "iterates"):
            theta = jax.vmap(lambda x: params_at(x, {}))(trace[name])
            trace[name] = jax.device_get(jax.vmap(constrain, (None, 0))(state.constraints, theta))
        return trace

    def save(self, path: str | os.PathLike, state: ALMONDState) -> None:
        """Write a state to a file, atomically and without pickle."""
        storage.save(path, state)

    def load(self, path: str | os.PathLike, *args: Any, **kwargs: Any) -> ALMONDState:
        """Read a state that :meth:`save` wrote. The other arguments are the model's."""
        header, arrays = storage.read(path)
        spread = self._bind(args, kwargs)
        call = sharding.local(spread)
        fresh = start.blank_state(call, describe_for_fitting(call), self._settings)
        return sharding.place(storage.restore(header, arrays, fresh), spread)

    def _posterior(
        self,
        rng_key: Any,
        params: Params,
        args: tuple,
        kwargs: dict[str, Any],
        init_state: ALMONDState | None,
        precise: bool = False,
    ) -> Posterior:
        call = self._bind(args, kwargs)
        return Posterior(call, rng_key, params, init_state, self.num_chains, precise)

    def _posterior_of_result(
        self,
        rng_key: Any,
        result: Any,
        args: tuple,
        kwargs: dict[str, Any],
        init_state: ALMONDState | None,
        precise: bool = False,
    ) -> Posterior:
        """As ``_posterior``, starting from the fit's own chains if the data are the fit's."""
        state, call = state_of(result), self._bind(args, kwargs)
        if init_state is None and fingerprint(call) == np.asarray(state.fingerprint):
            init_state = state
        params = result.params if isinstance(result, ALMONDRunResult) else self.get_params(state)
        return Posterior(call, rng_key, params, init_state, self.num_chains, precise)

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
        posterior = self._posterior(rng_key, params, args, kwargs, init_state)
        draws = posterior.collect(latent_values, num_samples)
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
        posterior = self._posterior(rng_key, params, args, kwargs, init_state, precise=True)
        likelihood = marginal_likelihood(posterior)
        posterior.warn_if_stuck()
        return likelihood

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
        posterior = self._posterior(rng_key, params, args, kwargs, init_state, precise=True)
        uncertainty = Uncertainty(posterior)
        posterior.warn_if_stuck()
        for caveat in uncertainty.caveats() + uncertainty.notes():
            warnings.warn(caveat, ConvergenceWarning, stacklevel=2)
        return uncertainty.as_params()

    def summary(
        self,
        rng_key: jax.Array,
        result: ALMONDRunResult,
        *args: Any,
        init_state: ALMONDState | None = None,
        **kwargs: Any,
    ) -> Summary:
        """Estimates, errors, the likelihood and diagnostics. Warns if the fit has not converged."""
        posterior = self._posterior_of_result(
            rng_key, result, args, kwargs, init_state, precise=True
        )
        return summarise(posterior, sharding.local(state_of(result)))


def state_of(result: Any) -> ALMONDState:
    state = getattr(result, "state", result)
    if not isinstance(state, ALMONDState):
        raise TypeError(
            f"Expected what ALMOND.run returns, or a state, not {type(result).__name__}."
        )
    return state


def _traceable(call: Call) -> None:
    describe_for_fitting(call)


@compiled
def _loss(target: Target, state: ALMONDState) -> jax.Array:
    target = replace(target, rows=target.outline.rows)
    return -jax.vmap(target.parts, (None, 0))(state.theta, state.position).total.mean()


def whole(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    return int(value)


def _as_numpyro(optim: Any) -> Any:
    if isinstance(optim, optax.GradientTransformation):
        return optax_to_numpyro(optim)
    if optim is not None and (
        isinstance(optim, Minimize | type) or not hasattr(optim, "get_params")
    ):
        raise TypeError(
            f"`optim` is {optim!r}. Pass an Optax or NumPyro optimiser that steps on gradients, "
            "such as optax.adam(0.01), or None for the default."
        )
    return optim
