"""Evaluating all the steps of a ``scan`` at once, where the latents leave nothing to carry.

In a state-space model each step hands on the state that it was given, so no step need wait for the
last. On a CPU that is tens of times quicker than a loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core


def _carries_read(body: core.Jaxpr, first: int, count: int) -> list[set[int]]:
    """For each carry that goes out, those coming in on which it may depend."""
    reads: dict[Any, set[int]] = {x: {k} for k, x in enumerate(body.invars[first : first + count])}

    def of(x: Any) -> set[int]:
        return set() if isinstance(x, core.Literal) else reads.get(x, set())

    for equation in body.eqns:
        reads |= dict.fromkeys(equation.outvars, set().union(*map(of, equation.invars)))
    return [of(x) for x in body.outvars[:count]]


def _stages(reads: list[set[int]], counters: set[int]) -> list[set[int]] | None:
    """The carries in an order in which they can be found, or None if a real one reads itself."""
    while unknown := {k for k in counters if not reads[k] <= counters}:
        counters = counters - unknown
    stages, known = [counters], set(counters)
    while ready := {k for k, read in enumerate(reads) if k not in known and read <= known}:
        stages.append(ready)
        known |= ready
    return stages if len(known) == len(reads) else None


def _at_once(equation: core.JaxprEqn) -> core.JaxprEqn:
    """A call that does the work of a scan, if there is one, or else the equation as it is."""
    if equation.primitive is not core.primitives.scan_p or equation.effects:
        return equation
    closed, length, reverse = (equation.params[x] for x in ("jaxpr", "length", "reverse"))
    body, step = closed.jaxpr, core.jaxpr_as_fun(closed)
    # What is scanned over, or stacked, has one more axis outside the body than in it.
    shared, count = (
        sum(
            getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0)
            for a, b in zip(*x, strict=True)
        )
        for x in ((equation.invars, body.invars), (equation.outvars, body.outvars))
    )
    first, carried = shared - count, closed.out_avals[:count]
    counters = {k for k, x in enumerate(carried) if not jnp.issubdtype(x.dtype, jnp.inexact)}
    if not length or not (stages := _stages(_carries_read(body, first, count), counters)):
        return equation

    def vectorised(*inputs: Any) -> list:
        consts, start, xs = inputs[:first], list(inputs[first:shared]), inputs[shared:]
        order = slice(None, None, -1 if reverse else 1)

        def counted(carry: list, x: tuple) -> tuple[list, list]:
            new = step(*jax.lax.stop_gradient((*consts, *carry, *x)))
            return [new[k] if k in stages[0] else carry[k] for k in range(count)], carry

        # The step's index and its key do need a loop, which compiles to next to nothing.
        held = jax.lax.stop_gradient(start)
        carries = jax.lax.scan(counted, held, xs, length, reverse)[1]
        every = jax.vmap(lambda carry, x: step(*consts, *carry, *x), axis_size=length)
        for stage in stages[1:]:
            found = every(carries, xs)
            for k in stage:
                carries[k] = jnp.concatenate([start[k][None], found[k][order][:-1]])[order]
        found = every(carries, xs)
        return [x[order][-1] for x in found[:count]] + found[count:]

    (call,) = jax.make_jaxpr(jax.jit(vectorised))(*(x.aval for x in equation.invars)).eqns
    if len(call.invars) != len(equation.invars) or len(call.outvars) != len(equation.outvars):
        return equation
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def without_loops(fn: Callable, *inputs: Any) -> Any:
    """``fn(*inputs)``, with each scan vectorised if it can be."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
    jaxpr = closed.jaxpr.replace(eqns=[_at_once(x) for x in closed.jaxpr.eqns])
    found = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)
