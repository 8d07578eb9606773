"""Timing shared by the speed benchmarks, with compile time apart from run time."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """Seconds to trace and compile a function, and for its quickest run."""

    compile_seconds: float
    run_seconds: float


class Row(NamedTuple):
    """One comparison."""

    work: str
    against: str
    compile_seconds: float
    seconds: float
    baseline_seconds: float


def compile_afresh(function: Callable, *args: Any) -> tuple[Callable, float]:
    """Return a compiled function and the seconds that took, with nothing cached."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def run_seconds(function: Callable, *args: Any) -> float:
    """Time one call, waiting for its result."""
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def measure(functions: Iterable[Callable], *args: Any, repeats: int = 15) -> list[Timing]:
    """Time functions of the same arguments, in turns, so that other load hits them alike."""
    compiled = [compile_afresh(function, *args) for function in functions]
    rounds = [[run_seconds(run, *args) for run, _ in compiled] for _ in range(repeats)]
    runs = zip(compiled, zip(*rounds, strict=True), strict=True)
    return [Timing(seconds, min(times)) for (_, seconds), times in runs]


def compare(work: str, against: str, ours: Callable, baseline: Callable, *args: Any) -> Row:
    mine, theirs = measure([ours, baseline], *args)
    return Row(work, against, *mine, theirs.run_seconds)


def table(rows: Iterable[Row]) -> str:
    """Return the rows as a Markdown table."""
    lines = [
        "| work | against | ours (ms) | theirs (ms) | theirs over ours | compile (s) |",
        "|---|---|---|---|---|---|",
    ]
    for row in rows:
        lines.append(
            f"| {row.work} | {row.against} | {1e3 * row.seconds:.4g} "
            f"| {1e3 * row.baseline_seconds:.4g} | {row.baseline_seconds / row.seconds:.2f} "
            f"| {row.compile_seconds:.2f} |"
        )
    return "\n".join(lines)
