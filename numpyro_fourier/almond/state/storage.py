"""The file format of a saved fit: a NumPy archive with a JSON header. See docs/saving.md."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond.mcmc.chains import Tuning, new_tuning
from numpyro_fourier.almond.model.crossed import Nodes
from numpyro_fourier.almond.model.packing import INDEXED, Packing, Placement
from numpyro_fourier.almond.model.sparsity import Pattern
from numpyro_fourier.almond.model.structure import Structure
from numpyro_fourier.almond.state import newton
from numpyro_fourier.almond.state.state import ALMONDState, History, as_dtype

FORMAT, VERSION = "numpyro_fourier.ALMOND", 2
Arrays = dict[str, Any]

# Each array's name in a file, and the field that holds it today. Only the fields may change.
_PLAIN = {
    "step": "step",
    "seed": "key",
    "chains": "position",
    "free": "free",
    "penalty_strengths": "strengths",
    "next_refresh": "next_refresh",
    "batch_order": "order",
    "batch_cursor": "cursor",
    "data_checksum": "fingerprint",
    "recent_checksum": "recent",
}
_HISTORY = ("step", "loss", "acceptance_rate", "step_size", "chain_length", "iterates", "params")
_TUNING = (
    "visits",
    "acceptance",
    "log_step",
    "centre",
    "spread",
    "squares",
    "precision",
    "factor",
    "cross",
    "anchor",
)
_NEWTON = ("information", "inverse", "trust", "velocity", "travelled", "bounded", "remaining")
_PATTERN = ("rows", "columns", "directions", "sources", "order")
# Every way in which a damaged archive has been seen to fail.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _by_path(prefix: str, tree: Any) -> Arrays:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {f"{prefix}/{jax.tree_util.keystr(p, simple=True, separator='/')}": x for p, x in leaves}


def _listed(prefix: str, names: Any, values: Any) -> Arrays:
    return {f"{prefix}/{name}": x for name, x in zip(names, values, strict=False)}


def _group(arrays: Arrays, prefix: str) -> Arrays:
    return {
        n.removeprefix(prefix + "/"): x for n, x in arrays.items() if n.startswith(prefix + "/")
    }


def _arrays(state: ALMONDState) -> Arrays:
    space, structure, optim = state.space, state.structure, state.optim_state
    arrays = {name: getattr(state, field) for name, field in _PLAIN.items()}
    arrays |= _by_path("estimates", space.params(np.asarray(state.average, float)))
    arrays |= _by_path("average", space.unravel(state.average))
    arrays |= _by_path("iterate", space.unravel(state.theta))
    arrays |= _listed("history", _HISTORY, state.history) | _listed("tuning", _TUNING, state.tuning)
    if isinstance(optim, newton.NewtonState):
        arrays, optim = arrays | _listed("newton", _NEWTON, optim), optim.adam
    arrays |= _listed("optimiser", range(2**31), jax.tree.leaves(optim))
    arrays |= _by_path("slots", structure.packing.slots) | _by_path("hidden", structure.hidden)
    arrays |= _by_path("term_units", structure.packing.term_units)
    arrays |= {} if structure.packing.spare is None else {"spare": structure.packing.spare}
    arrays |= _listed("pattern", _PATTERN, structure.pattern or ())
    for k, (slots, terms, units) in enumerate(structure.nodes):
        arrays |= {f"nodes/{k}/slots": slots, f"nodes/{k}/units": units}
        arrays |= _by_path(f"nodes/{k}/terms", terms)
    return arrays


def _plain(x: Any) -> np.ndarray:
    """Random keys as their words, and narrow floats, which NumPy's format lacks, as float32."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(x))
    return np.asarray(x, np.float32 if x.dtype.kind == "V" else x.dtype)


def save(path: str | os.PathLike, state: ALMONDState) -> None:
    """``state`` has its arrays on the host."""
    arrays, packing, path = _arrays(state), state.structure.packing, Path(path)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "arrays": list(arrays),
        "data_shapes": state.data_shapes,
        "structure": {
            "num_units": packing.num_units,
            "dim": packing.dim,
            "blocks": packing.placements,
            "terms": packing.term_axes,
            "smooth": state.structure.smooth,
            "nodes": len(state.structure.nodes),
        },
    }
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: there is no folder {path.parent}. Create it."
        )
    entries: Any = {str(k): _plain(x) for k, x in enumerate(arrays.values())}
    path = path.resolve()  # a link keeps pointing at the fit
    # Written beside the target and renamed, so that a crash leaves the old file whole.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            np.savez(file, header=np.array(json.dumps(header)), **entries)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def read(path: str | os.PathLike) -> tuple[dict[str, Any], Arrays]:
    """A file's header and its arrays by name, as the present version has them."""
    with open(path, "rb") as file:
        try:
            archive: Any = np.lib.npyio.NpzFile(file)
            if damaged := archive.zip.testzip():
                raise ValueError(f"entry {damaged} fails its checksum")
            header = json.loads(archive["header"].item())
            newer = header["format"] == FORMAT and header["version"] > VERSION
            names = () if newer else header["arrays"]
            arrays = {name: archive[str(k)] for k, name in enumerate(names)}
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is truncated, damaged, or not a saved ALMOND fit ({error}). Restore it "
                "from a copy, or fit again."
            ) from error
    if newer:
        raise ValueError(
            f"{path} has format version {header['version']}, which is newer than this package's "
            f"{VERSION}. Upgrade numpyro_fourier."
        )
    return header, _from_version_1(arrays) if header["version"] == 1 else arrays


def _from_version_1(old: Arrays) -> Arrays:
    """Version 1 named its arrays after the state's fields. What it lacks starts afresh."""
    names = {"key": "seed", "position": "chains", "order": "batch_order", "cursor": "batch_cursor"}
    arrays = {names.get(name, name): x for name, x in old.items()} | {
        "spare": old.get("layout/spare")
    }
    for was, now in (
        ("theta", "iterate"),
        ("layout/slots", "slots"),
        ("layout/units", "term_units"),
    ):
        arrays |= _listed(now, _group(old, was), _group(old, was).values())
    optim: dict = _group(old, "optim_state")
    if "trust" in optim:
        arrays |= {f"newton/{name}": optim.pop(name) for name in _NEWTON if name in optim}
        # Adam's moments were kept by param, and are now one vector.
        moments = [
            [x.ravel() for n, x in optim.items() if n.startswith(f"adam/0/{m}/")]
            for m in ("mu", "nu")
        ]
        counts = [optim[f"adam/{k}/count"] for k in (0, 1)]
        optim = dict(
            enumerate([counts[0], *map(np.concatenate, moments), counts[1]] if moments[0] else [])
        )
    # A checksum that no data have, so that the next step finds the structure again.
    unknown = {"data_checksum": np.array([0, 2], np.uint32), "next_refresh": np.zeros((), np.int32)}
    return arrays | _listed("optimiser", range(len(optim)), optim.values()) | unknown


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _refuse(what: str, saved: Any, present: Any) -> ValueError:
    return ValueError(
        f"The saved fit has {what} {saved}, but here that is {present}. Load it with the model, "
        "data and optimiser that it was saved with."
    )


def _structure(header: dict, arrays: Arrays, fresh: Structure) -> Structure:
    fields = {name: _tuples(value) for name, value in header["structure"].items()}
    placements = tuple(Placement(*block) for block in fields["blocks"])
    latents = [{p.name: p.shape for p in x} for x in (placements, fresh.packing.placements)]
    if latents[0] != latents[1]:
        raise _refuse("latents of shapes", *latents)
    slots = _group(arrays, "slots") if any(p.axis == INDEXED for p in placements) else {}
    units = (fields["terms"], slots, _group(arrays, "term_units"), arrays.get("spare"))
    packing = Packing(fields["num_units"], fields["dim"], placements, *units)
    pattern = (
        Pattern(*(arrays[f"pattern/{n}"] for n in _PATTERN)) if "pattern/rows" in arrays else None
    )
    nodes = tuple(
        Nodes(
            arrays[f"nodes/{k}/slots"],
            _group(arrays, f"nodes/{k}/terms"),
            arrays[f"nodes/{k}/units"],
        )
        for k in range(fields.get("nodes", 0))
    )
    hidden = _group(arrays, "hidden")
    if header["version"] == 1:
        spare = (
            np.zeros((packing.num_units, packing.dim), bool)
            if packing.spare is None
            else packing.spare
        )
        unread = packing.unpack(spare[None])
        hidden = {n: unread[n].reshape(*x.shape, -1).all(-1) for n, x in fresh.hidden.items()}
    return Structure(packing, fields["smooth"], hidden, pattern, nodes)


def _filled(like: Any, saved: list[np.ndarray], what: str) -> Any:
    leaves = jax.tree.leaves(like)
    shapes = [x.shape for x in saved], [_plain(x).shape for x in leaves]
    if shapes[0] != shapes[1]:
        raise _refuse(what, *shapes)

    def as_leaf(x: Any, leaf: Any) -> Any:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(leaf))
        return x.astype(leaf.dtype) if leaf.dtype.kind == "V" else x

    return jax.tree.unflatten(jax.tree.structure(like), map(as_leaf, saved, leaves))


def restore(header: dict, arrays: Arrays, fresh: ALMONDState) -> ALMONDState:
    """Fill in a fresh state of the same model, data and optimiser from a file's contents."""
    # By shape alone: an argument may be renamed, or passed by keyword.
    saved_shapes = [(name, shape) for name, shape in _tuples(header["data_shapes"]) if shape]
    if sorted(s for _, s in saved_shapes) != sorted(s for _, s in fresh.data_shapes):
        raise _refuse("data of shapes", dict(saved_shapes), dict(fresh.data_shapes))
    structure, space, vectors = _structure(header, arrays, fresh.structure), fresh.space, []
    for prefix in ("iterate", "average"):
        like = space.unravel(fresh.theta)
        saved, present = (_group(x, prefix) for x in (arrays, _by_path(prefix, like)))
        shapes = [{name: x.shape for name, x in group.items()} for group in (saved, present)]
        if shapes[0] != shapes[1]:
            raise _refuse("params of shapes", *shapes)
        values = jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in present])
        vectors.append(space.ravel(values).astype(arrays["chains"].dtype))
    for name, now in _by_path("estimates", space.params(vectors[1].astype(float))).items():
        if name in arrays and not np.allclose(arrays[name], now, 1e-4, 1e-6):
            raise ValueError(
                f"The saved estimate of '{name.removeprefix('estimates/')}' is {arrays[name]}, but "
                f"under this model's constraint it would be {now}. Load the fit with the "
                "constraint that it was saved with."
            )

    optim, leaves = fresh.optim_state, list(_group(arrays, "optimiser").values())
    if isinstance(optim, newton.NewtonState) != ("newton/trust" in arrays):
        raise _refuse("the default optimiser:", "newton/trust" in arrays, "the opposite")
    if isinstance(optim, newton.NewtonState):
        fields = [arrays.get(f"newton/{name}", x) for name, x in zip(_NEWTON, optim, strict=False)]
        adam = _filled(optim.adam, leaves, "an optimiser with arrays of shapes")
        optim = newton.NewtonState(*fields, adam)  # type: ignore[call-arg]
    else:
        optim = _filled(optim, leaves, "an optimiser with arrays of shapes")
    blank = new_tuning(structure, fresh.tuning.cross.shape[-1])
    tuning = Tuning(*(arrays.get(f"tuning/{n}", x) for n, x in zip(_TUNING, blank, strict=True)))
    state = replace(
        fresh,
        **{field: arrays[name] for name, field in _PLAIN.items() if name in arrays},
        theta=vectors[0],
        average=vectors[1],
        optim_state=optim,
        tuning=tuning,
        structure=structure,
        history=History(*(arrays[f"history/{name}"] for name in _HISTORY)),
    )
    return as_dtype(state, arrays["chains"].dtype)
