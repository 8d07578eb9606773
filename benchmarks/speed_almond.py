"""ALMOND's rows of the speed table."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

import numpyro_fourier as nf
from benchmarks import almond_paper
from benchmarks.timing import Row, run_seconds
from problems import mixed
from problems.normal_means import PROBLEMS, distances, empirical_cdf

KEY = jax.random.key(0)
CHAINS, MOVES, STEPS = 4, 4, 500


def normal_means(x):
    mu, sd = numpyro.param("mu", 0.0), mixed.positive("sd", 1.0)
    with numpyro.plate("units", len(x)):
        numpyro.sample("x", dist.Normal(numpyro.sample("u", dist.Normal(mu, sd)), 1.0), obs=x)


@jax.jit
def by_hand(key, x):
    """The same moves: a prior proposal, adapted MALA with the score after each move, and Adam."""
    adam = optax.adam(0.01)

    def joint(theta, u):
        return -0.5 * ((u - theta[0]) * jnp.exp(-theta[1])) ** 2 - theta[1] - 0.5 * (x - u) ** 2

    def accepted(key, log_ratio):
        probability = jnp.exp(jnp.minimum(log_ratio, 0))
        return jax.random.uniform(key, log_ratio.shape) < probability, probability

    def step(carry, key):
        theta, optim_state, u, log_step = carry
        slope, gamma = jax.grad(lambda u: joint(theta, u).sum()), jnp.exp(log_step)
        keys = jax.random.split(key, (MOVES + 1, 2))
        fresh = theta[0] + jnp.exp(theta[1]) * jax.random.normal(keys[0, 0], u.shape)
        u = jnp.where(accepted(keys[0, 1], 0.5 * ((x - u) ** 2 - (x - fresh) ** 2))[0], fresh, u)

        def move(u, keys):
            noise = jax.random.normal(keys[0], u.shape)
            new = u + gamma * slope(u) + jnp.sqrt(2 * gamma) * noise
            back = (u - new - gamma * slope(new)) ** 2 / (4 * gamma)
            log_ratio = joint(theta, new) - joint(theta, u) - back + noise**2 / 2
            accept, rate = accepted(keys[1], log_ratio)
            u = jnp.where(accept, new, u)
            return u, (jax.grad(lambda theta: joint(theta, u).sum())(theta), rate.mean(0))

        u, (scores, rates) = jax.lax.scan(move, u, keys[1:])
        change, optim_state = adam.update(-scores.mean(0) / CHAINS, optim_state)
        return (theta + change, optim_state, u, log_step + 0.05 * (rates.mean(0) - 0.75)), None

    theta = jnp.zeros(2)
    start = (theta, adam.init(theta), jnp.zeros((CHAINS, len(x))), jnp.zeros(len(x)))
    return jax.lax.scan(step, start, jax.random.split(key, STEPS))[0][0]


def _step_rows():
    x = jnp.asarray(PROBLEMS["normal"].simulate(0), float)
    for name, optim in (("Adam", optax.adam(0.01)), ("the default optimiser", None)):
        almond = nf.ALMOND(normal_means, optim=optim, num_chains=CHAINS, chain_length=MOVES)
        run = partial(almond.run, KEY, STEPS, x, progress_bar=False)
        first = run_seconds(run)
        ours = partial(run, init_state=run().state)
        times = np.min([[run_seconds(ours), run_seconds(by_hand, KEY, x)] for _ in range(7)], 0)
        work, against = f"a step on 1,000 normal means, with {name}", "the same moves by hand"
        yield Row(work, against, first - times[0], *times / STEPS)


def _paper_row():
    problem, model = PROBLEMS["exponential"], almond_paper.network_means
    data = [problem.simulate(seed) for seed in range(5000, 5020)]
    almond = nf.ALMOND(model)
    first = run_seconds(partial(almond.run, KEY, 1, data[0], progress_bar=False))
    states, done = [almond.init(KEY, x) for x in data], 0
    for steps in (25, 50, 100, 200, 400):
        errors = []
        for k, x in enumerate(data):
            result = almond.run(KEY, steps - done, x, init_state=states[k], progress_bar=False)
            u, states[k] = almond_paper.prior_draws(model, result.params, (x,)), result.state
            errors.append(distances(empirical_cdf(u), problem.cdf)[1])
        done = steps
        if np.median(errors) <= 0.09:
            break
    ours = min(
        run_seconds(partial(almond.run, KEY, steps, x, progress_bar=False)) for x in data[:5]
    )

    # Its 1,000 VAE epochs are left out, which favours this baseline.
    kernel = nf.ULA(optax.exponential_decay(0.01, 1000, 0.1))
    paper = nf.ALMOND(
        model, optim=optax.adam(0.003), kernel=kernel, num_chains=100, chain_length=10
    )
    state = paper.run(KEY, 1, data[0], progress_bar=False).state
    # Its steps all cost the same, so 100 of the 1,000 are timed.
    theirs = 10 * run_seconds(
        partial(paper.run, KEY, 100, data[0], init_state=state, progress_bar=False)
    )
    work = f"the exponential problem to a median W1 of {np.median(errors):.3f} ({steps} steps)"
    return Row(work, "our ULA at the paper's settings", first, ours, theirs)


def _toenail_row(path):
    problem, keys = mixed.toenail(path), jax.random.split(KEY, 10)
    almond = nf.ALMOND(problem.model)
    run = partial(almond.run, progress_bar=False)
    first = run_seconds(run, KEY, 1, *problem.args)
    for steps in (20, 30, 40, 60, 80, 120, 200, 400):
        misses = np.array([problem.misses(run(key, steps, *problem.args).params) for key in keys])
        if np.abs(misses).max() < 0.1:
            break
    ours = np.median([run_seconds(run, key, steps, *problem.args) for key in keys])
    error = np.sqrt(np.mean(misses**2, 0)).max()

    def flat(*args):
        beta = numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), (4,)))
        sd = numpyro.sample("s", dist.ImproperUniform(dist.constraints.positive, (), ()))
        model = mixed.toenail(path, centred=False).model  # the form that NUTS mixes best
        with numpyro.handlers.block(hide=["beta", "sd"]):  # or NUTS resets them, as params
            numpyro.handlers.substitute(model, {"beta": beta, "sd": sd})(*args)

    @partial(jax.jit, static_argnums=1)
    def nuts(key, draws):
        start = init_to_value(values={"b": jnp.zeros(4), "s": 1.0, "group": jnp.zeros(294)})
        mcmc = MCMC(
            NUTS(flat, init_strategy=start), num_warmup=200, num_samples=draws, progress_bar=False
        )
        mcmc.run(key, *problem.args)
        return jnp.column_stack([mcmc.get_samples()[name] for name in "bs"])

    # A mean of ESS draws errs by 1 / sqrt(ESS) standard errors. NUTS is never asked for under 0.05.
    efficiency = effective_sample_size(np.asarray(nuts(KEY, 1000))[None]).min() / 1000
    draws = int(1 / max(error, 0.05) ** 2 / efficiency)
    theirs = min(run_seconds(nuts, key, draws) for key in keys[:2])
    work = f"toenail within 0.1 standard errors on 10 seeds ({steps} steps)"
    return Row(work, f"NUTS, 200 + {draws} draws", first, ours, theirs)


def rows(toenail=None):
    """Measure each comparison. The last needs the path of the toenail data."""
    yield from _step_rows()
    yield _paper_row()
    if toenail:
        yield _toenail_row(toenail)
