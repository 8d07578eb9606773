"""The file format of a saved fit: a NumPy archive with a JSON header. See docs/saving.md."""

import json
import os
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import sharding
from numpyro_fourier.almond.layout import Block, Layout, Structure
from numpyro_fourier.almond.state import ALMONDState

FORMAT, VERSION = "numpyro_fourier.ALMOND", 1
_NOTHING: Any = None


def _named_leaves(state: ALMONDState) -> dict[str, Any]:
    """The arrays to store. Constraints are left out, since they are the model's to say."""
    leaves = jax.tree_util.tree_leaves_with_path(replace(state, constraints=_NOTHING))
    named = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        while name in named:
            name += "'"
        named[name] = leaf
    return named


def save(path: str | os.PathLike, state: ALMONDState) -> None:
    if not isinstance(state, ALMONDState):
        raise TypeError(f"Expected a state, not {type(state).__name__}. Pass result.state.")
    leaves = _named_leaves(sharding.local(state))
    if jax.process_index():
        return
    header = {
        "format": FORMAT,
        "version": VERSION,
        "arrays": list(leaves),
        "data_shapes": state.data_shapes,
        "structure": state.layout.structure._asdict(),
    }
    arrays: Any = {str(k): np.asarray(leaf) for k, leaf in enumerate(leaves.values())}
    path = Path(path)
    # Written beside the target and renamed, so that a crash leaves the old file whole.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            np.savez(file, header=np.array(json.dumps(header)), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A file's header and its arrays by name."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
            header = json.loads(archive["header"].item())
            newer = header["format"] == FORMAT and header["version"] > VERSION
            names = () if newer else header["arrays"]
            arrays = {name: archive[str(k)] for k, name in enumerate(names)}
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, damaged, or not a saved ALMOND fit ({error}). Restore it "
                "from a copy, or fit again."
            ) from error
    if newer:
        raise ValueError(
            f"{path} has format version {header['version']}, which is newer than this package's "
            f"{VERSION}. Upgrade numpyro_fourier."
        )
    return header, arrays


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def restore(header: dict, arrays: dict[str, Any], fresh: ALMONDState) -> ALMONDState:
    """Fill in a fresh state of the same model, data and optimiser from a file's contents."""

    def refuse(what: str, saved: Any, present: Any) -> ValueError:
        return ValueError(
            f"The saved fit has {what} {saved}, but here that is {present}. Load it with the "
            "model, data, optimiser and precision that it was saved with."
        )

    fields = {name: _tuples(value) for name, value in header["structure"].items()}
    structure = Structure(**{**fields, "blocks": tuple(Block(*b) for b in fields["blocks"])})
    # By shape alone: an argument may be renamed, or passed by keyword.
    saved_shapes = _tuples(header["data_shapes"])
    if sorted(s for _, s in saved_shapes) != sorted(s for _, s in fresh.data_shapes):
        raise refuse("data of shapes", dict(saved_shapes), dict(fresh.data_shapes))
    latents = [{b.name: b.shape for b in s.blocks} for s in (structure, fresh.layout.structure)]
    if latents[0] != latents[1]:
        raise refuse("latents of shapes", *latents)

    def group(prefix: str) -> dict[str, Any]:
        return {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}

    # The units are those that were saved. If the data differ, the next step finds them again.
    layout = Layout(
        structure, group("layout/slots/"), group("layout/units/"), arrays.get("layout/spare")
    )
    template = replace(fresh, layout=layout, constraints=_NOTHING)
    expected = _named_leaves(template)
    for prefix, what in (("theta/", "params"), ("optim_state/", "the optimiser's arrays")):
        saved, present = (
            {n.removeprefix(prefix): x.shape for n, x in source.items() if n.startswith(prefix)}
            for source in (arrays, expected)
        )
        if saved != present:
            raise refuse(f"{what} of shapes", saved, present)
    if arrays["position"].dtype.itemsize > fresh.position.dtype.itemsize:
        raise refuse("precision", arrays["position"].dtype, fresh.position.dtype)
    leaves = [jnp.asarray(arrays[name], leaf.dtype) for name, leaf in expected.items()]
    return replace(
        jax.tree.unflatten(jax.tree.structure(template), leaves), constraints=fresh.constraints
    )
