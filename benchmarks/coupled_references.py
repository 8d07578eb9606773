"""Compute the exact fits that problems/coupled.py records, and their distance from Laplace's.

Nothing here uses the package. VerbAgg's is by Monte Carlo, so it is repeated to show its error.
"""

import argparse

import numpy as np

from problems import coupled, coupled_exact

NAMES = ("insteval", "verbagg", "grouseticks", "sp500")


def likelihoods(name, problem):
    """Each way in which a problem's likelihood is computed, by its description."""
    if name == "insteval":
        return {"the normal likelihood": coupled_exact.insteval(*problem.args)}
    if name == "sp500":
        return {"a grid filter": coupled_exact.volatility(*problem.args)}
    if name == "grouseticks":
        return {
            f"nested quadrature, spacing {width}": coupled_exact.grouseticks(*problem.args, width)
            for width in (0.15, 0.1)
        }
    return {
        f"importance sampling, seed {seed}": coupled_exact.verbagg(
            *problem.args, problem.estimates, seed=seed
        )
        for seed in range(3)
    }


def cell(values):
    return ", ".join(f"{value:.5f}" for value in np.atleast_1d(values))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=NAMES, default=NAMES)
    for name in parser.parse_args().rows:
        problem = getattr(coupled, name)()
        laplace, laplace_likelihood = coupled.LAPLACE.get(name, (None, None))
        for method, log_likelihood in likelihoods(name, problem).items():
            exact = coupled_exact.refine(log_likelihood, **problem.estimates)
            print(f"\n{name}, by {method}: log-likelihood {exact.log_likelihood:.3f}")
            if laplace:
                print(f"Laplace's is {laplace_likelihood - exact.log_likelihood:+.2f} from it")
            print("| param | estimate | standard error | Laplace's miss, SE |")
            for param, estimate in exact.estimates.items():
                error = exact.errors[param]
                miss = cell((laplace[param] - estimate) / error) if laplace else ""
                print(f"| {param} | {cell(estimate)} | {cell(error)} | {miss} |", flush=True)


if __name__ == "__main__":
    main()
