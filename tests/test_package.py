"""The package as a whole: its imports, its public names and its manual."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import numpyro_fourier as nf

ROOT = Path(__file__).parents[1]
LAYERS = ["inference", "results", "shapes", "optim", "marginal", "state", "mcmc", "joint", "model"]
IMPORT = """
import sys
import jax, numpyro
from numpyro.distributions import Distribution

def settings():
    return dict(jax.config.values), Distribution._validate_args

before = settings()
import numpyro_fourier
assert all(settings()[0][name] == value for name, value in before[0].items())
assert settings()[1] == before[1]
assert not {"arviz", "matplotlib", "funsor", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # fails once a backend has started
"""


def imported_by(folder):
    found = set()
    for path in [*(ROOT / folder).rglob("*.py"), *ROOT.glob(f"{folder}.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found |= {prefix + alias.name for alias in node.names}
    return found


@pytest.mark.parametrize("half", ["density", "almond"])
def test_density_and_almond_do_not_import_each_other(half):
    ours = {name for name in imported_by(f"numpyro_fourier/{half}") if "numpyro_fourier." in name}
    assert {name.split(".")[1] for name in ours} <= {
        half,
        "columns",
        "global_sites",
        "hamiltonian",
        "threads",
    }


def test_formulas_use_only_public_names():
    ours = {name for name in imported_by("numpyro_fourier/mixed") if "numpyro_fourier." in name}
    assert {name.split(".")[1] for name in ours} == {"mixed"}
    for path in (ROOT / "numpyro_fourier/mixed").glob("*.py"):
        assert not re.search(r"\b(nf|fit)\._", path.read_text()), path


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_the_engine_imports_in_one_direction(layer):
    names = imported_by(f"numpyro_fourier/almond/{layer}")
    used = {name.split(".")[2] for name in names if name.startswith("numpyro_fourier.almond.")}
    assert used and not used & set(LAYERS[: LAYERS.index(layer)])


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_do_not_import_each_other(folder, other):
    assert not [name for name in imported_by(folder) if name.split(".")[0] == other]


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = project["dependencies"] + extras["enumeration"] + extras["examples"]
    used = {name.split(".")[0] for name in imported_by("numpyro_fourier")}
    used -= {"numpyro_fourier", *sys.stdlib_module_names}
    assert used <= {name.partition(">=")[0] for name in declared}


def test_the_references_do_not_import_the_package():
    names = imported_by("tests/references")
    assert "numpy" in names and not [name for name in names if re.match("jax|numpyro", name)]


def test_importing_loads_nothing_heavy_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", IMPORT], check=True, cwd=ROOT)


def test_every_export_is_in_the_api_reference():
    listed = re.findall(r"\.\. auto\w+:: (\w+)", (ROOT / "docs/api.md").read_text())
    assert sorted(listed) == sorted(nf.__all__)
    assert all(getattr(nf, name).__doc__ for name in listed)
