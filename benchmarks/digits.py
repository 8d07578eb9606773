"""Held-out likelihood of MNIST digits under a VAE's decoder, before and after ALMOND refines it."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO

from examples import digits

LATENTS, ALMOND_STEPS = 20, 600
RUNS, STAGES, CHECKED = 8, 128, 200
NEWTON_STEPS, STEP_SIZE, AT_ONCE = 30, 0.25, 50


def log_joint(decoder, image, z):
    logits = digits.apply(decoder, z)
    return jnp.sum(image * logits - jax.nn.softplus(logits)) + jax.scipy.stats.norm.logpdf(z).sum()


def laplace(decoder, image):
    """The posterior's mode and a root of its covariance, by Gauss-Newton steps from the origin."""
    target = partial(log_joint, decoder, image)

    def precision(z):
        slopes = jax.jacfwd(partial(digits.apply, decoder))(z)
        p = jax.nn.sigmoid(digits.apply(decoder, z))
        return jnp.eye(len(z)) + slopes.T * (p * (1 - p)) @ slopes

    def climb(_, z):
        change = jnp.linalg.solve(precision(z), jax.grad(target)(z))
        tried = z + jnp.array([1.0, 0.5, 0.1, 0.0])[:, None] * change
        return tried[jax.vmap(target)(tried).argmax()]

    mode = jax.lax.fori_loop(0, NEWTON_STEPS, climb, jnp.zeros(len(decoder["inner"])))
    return mode, jnp.linalg.inv(jnp.linalg.cholesky(precision(mode))).T


def anneal(decoder, image, mode, root, stages, key):
    """One log importance weight, from the Laplace approximation to the posterior by MALA moves."""

    @jax.value_and_grad
    def excess(u):  # of the joint density over the standard normal, in whitened coordinates
        joint = log_joint(decoder, image, mode + root @ u) + jnp.log(root.diagonal()).sum()
        return joint - jax.scipy.stats.norm.logpdf(u).sum()

    def stage(carry, inputs):
        (u, value, slope), (beta, noise, chance) = carry, inputs
        new = u + STEP_SIZE * (beta * slope - u) + (2 * STEP_SIZE) ** 0.5 * noise
        new_value, new_slope = excess(new)
        drift = (STEP_SIZE / 2) ** 0.5 * (beta * (slope + new_slope) - u - new)
        log_ratio = beta * (new_value - value) - (new @ new - u @ u) / 2
        accept = jnp.log(chance) < log_ratio - drift @ (noise + drift / 2)
        return jax.tree.map(partial(jnp.where, accept), (new, new_value, new_slope), carry), value

    keys = jax.random.split(key)
    noise = jax.random.normal(keys[0], (stages + 1, len(mode)))
    # The first stages are the shortest, since the Gaussian's tails can be far too wide.
    betas = jnp.linspace(0, 1, stages + 1) ** 2
    inputs = betas[1:], noise[1:], jax.random.uniform(keys[1], (stages,))
    return jnp.diff(betas) @ jax.lax.scan(stage, (noise[0], *excess(noise[0])), inputs)[1]


@partial(jax.jit, static_argnames="stages")
def log_weights(decoder, images, key, stages):
    def one(image, key):
        run = partial(anneal, decoder, image, *laplace(decoder, image), stages)
        return jax.vmap(run)(jax.random.split(key, RUNS))

    inputs = images, jax.random.split(key, len(images))
    return jax.lax.map(lambda x: one(*x), inputs, batch_size=AT_ONCE)


def log_likelihoods(params, images, key, stages=STAGES):
    """For each image an estimate that needs no encoder, and its variance by the jackknife."""
    found = np.asarray(log_weights(params["decoder"], images, key, stages), float)
    without = [np.logaddexp.reduce(np.delete(found, k, 1), 1) for k in range(RUNS)]
    return np.logaddexp.reduce(found, 1) - np.log(RUNS), (RUNS - 1) * np.var(without, axis=0)


def go_on(key, vae, images, budgets):
    """The VAE after each budget of CPU seconds, with the optimiser and averaging of ALMOND."""
    started, epoch = time.process_time(), len(images) // digits.BATCH
    svi = SVI(digits.model, digits.guide, optax.adam(digits.RATE), Trace_ELBO())
    state, average, epochs, found = svi.init(key, images, LATENTS, init_params=vae), vae, 0, []

    @jax.jit
    def advance(state, average, weight, images):
        state = jax.lax.fori_loop(0, epoch, lambda _, s: svi.update(s, images, LATENTS)[0], state)
        return state, optax.incremental_update(svi.get_params(state), average, weight)

    for budget in budgets:
        while time.process_time() - started < budget:
            state, average = jax.block_until_ready(
                advance(state, average, 6 / (epochs + 6), images)
            )
            epochs += 1
        found.append((average, epochs * epoch, time.process_time() - started))
    return found


def timed(fn, *args):
    started = time.process_time()
    return jax.block_until_ready(fn(*args)), time.process_time() - started


def main():
    images = jnp.asarray(digits.load()[0])
    training, held_out = images[: digits.TRAINING], images[digits.TRAINING :]
    keys = iter(jax.random.split(jax.random.key(0), 16))
    vae, first = timed(digits.fit_vae, next(keys), training, LATENTS)
    refined, extra = timed(digits.refine, next(keys), vae, training, LATENTS, ALMOND_STEPS)
    # A VAE that goes on may overfit, so it is also shown part of the way.
    early, late = go_on(next(keys), vae, training, (extra / 4, extra))
    fits = {
        "VAE": (vae, 0, 0.0),
        "ALMOND from that VAE": (refined, ALMOND_STEPS, extra),
        "VAE, a quarter of the extra time": early,
        "VAE, the same extra time": late,
    }

    print(f"The VAE took {first:.0f} CPU seconds. Figures are nats for each held-out image.\n")
    print("| fit | extra steps | extra CPU s | log-likelihood (MC error) | gain (standard error) |")
    print("|---|---|---|---|---|")
    found = {}
    for name, (params, steps, seconds) in fits.items():
        found[name], variances = log_likelihoods(params, held_out, next(keys))
        gain, count = found[name] - found["VAE"], len(held_out)
        print(
            f"| {name} | {steps} | {seconds:.0f} "
            f"| {found[name].mean():.2f} ({variances.sum() ** 0.5 / count:.3f}) "
            f"| {gain.mean():+.2f} ({gain.std(ddof=1) / count**0.5:.2f}) |",
            flush=True,
        )

    # The log of a mean of weights is too low on average, and longer annealing shows by how much.
    print(f"\nChange with four times the stages, on {CHECKED} images:")
    for name in list(fits)[:2]:
        longer = log_likelihoods(fits[name][0], held_out[:CHECKED], next(keys), 4 * STAGES)[0]
        change = longer - found[name][:CHECKED]
        print(f"{name}: {change.mean():+.3f} ({change.std(ddof=1) / CHECKED**0.5:.3f})")


if __name__ == "__main__":
    main()
