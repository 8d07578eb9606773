"""Time and peak memory of a deconvolution with a Fourier prior, from 1e4 to 1e6 units."""

import resource
import time

import jax
import numpyro
import numpyro.distributions as dist

import numpyro_fourier as nf
from benchmarks.processes import apart
from problems.normal_means import PROBLEMS, distances

PROBLEM, KEY = PROBLEMS["mixture"], jax.random.key(0)


def deconvolution(x, batch=None):
    scale = numpyro.param("scale", 2.0, constraint=dist.constraints.positive)
    prior = nf.fourier_param("shape", 12, dist.Normal(numpyro.param("loc", 2.0), scale))
    with numpyro.plate("units", len(x), subsample_size=batch) as rows:
        numpyro.sample("x", dist.Normal(numpyro.sample("u", prior), 1.0), obs=x[rows])


def _peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def per_step(size, batch, chain_length, steps):
    """Seconds a step once compiled, and the peak memory."""
    x = PROBLEM.simulate(0, size)
    almond = nf.ALMOND(deconvolution, num_chains=4, chain_length=chain_length, batch=batch)
    state = almond.run(KEY, 1, x, progress_bar=False).state
    started = time.perf_counter()
    almond.run(KEY, steps, x, init_state=state, progress_bar=False)
    return (time.perf_counter() - started) / steps, _peak_gib()


def whole_fit(batch, steps):
    """Seconds for a million units with compilation, the peak memory, and W1 to the truth."""
    x, started = PROBLEM.simulate(0, 10**6), time.perf_counter()
    result = nf.ALMOND(deconvolution, batch=batch).run(KEY, steps, x, progress_bar=False)
    seconds, peak = time.perf_counter() - started, _peak_gib()
    prior = nf.fitted_distribution(deconvolution, result.params, "u", jax.numpy.asarray(x[:10]))
    return seconds, peak, distances(prior.cdf, PROBLEM.cdf)[1]


def main():
    print("| units | batch | chain length | ms a step | peak GiB |")
    cases = [(10**k, None, 2, 4) for k in (4, 5, 6)] + [(10**5, None, 50, 4)]
    for case in cases + [(10**k, 1000, 2, 1000) for k in (4, 6)]:
        seconds, peak = apart(per_step, *case)
        size, batch, length, _ = case
        print(
            f"| {size:,} | {batch or 'all'} | {length} | {1e3 * seconds:.1f} | {peak:.2f} |",
            flush=True,
        )
    print("\n| a million units | seconds | peak GiB | W1 |")
    cells = "{:.0f} | {:.2f} | {:.3f}".format(*apart(whole_fit, 5000, 800))
    print(f"| 800 steps, batches of 5,000 | {cells} |")


if __name__ == "__main__":
    main()
