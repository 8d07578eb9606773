"""Formulas and tables as users write them. No model is compiled: a fit is stopped at its start."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numpyro_fourier as nf
from numpyro_fourier.mixed.contrasts import type_three
from numpyro_fourier.mixed.design import Matrix
from numpyro_fourier.mixed.formula import Bar, parse

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.poisson(2.0, 24),
        "x": RNG.integers(1, 9, 24),
        "f": list("abc") * 8,
        "flag": [True, True, False, False] * 6,
        "g": np.repeat([30, 10, 20, 40], 6),
    }
)


class Started(Exception):
    pass


@pytest.fixture
def built(monkeypatch):
    """What ``ALMOND.fit`` would be given."""

    def stop(self, key, design, y, **options):
        raise Started(design | {"y": y} | options)

    def build(*args, **kwargs):
        with pytest.raises(Started) as found:
            nf.fit_mixed(*args, **kwargs)
        return found.value.args[0]

    monkeypatch.setattr(nf.ALMOND, "fit", stop)
    return build


@pytest.mark.parametrize(
    ("right", "fixed", "offsets", "bars"),
    [
        ("x + (1 + x | g)", "1 + x", [], [("1 + x", ("g",), True)]),
        ("(x || g) - 1", "1 - 1", [], [("x", ("g",), False)]),
        ("((1|g) + (0+x|g))", "1 ", [], [("1", ("g",), True), ("0+x", ("g",), True)]),
        ("(0+x|a:b)", "1", [], [("0+x", ("a", "b"), True)]),
        ("(1 | a/b)", "1", [], [("1", ("a",), True), ("1", ("a", "b"), True)]),
        ("(x + f)^2 + offset(log(t + 1))", "1 + (x + f)**2", ["log(t + 1)"], []),
        ("(x):(f) + I((x > 1) | f)", "1 + (x):(f) + I((x > 1) | f)", [], []),
        ("`a | b~(` + (1 | `c + d`)", "1 + `a | b~(`", [], [("1", ("c + d",), True)]),
    ],
)
def test_bars_and_offsets_are_split_off(right, fixed, offsets, bars):
    left, terms = parse(f"cbind(s, max(n, 1) - s) ~ {right}")
    assert left == ["s", "max(n, 1) - s"]
    assert terms == (fixed, offsets, [Bar(*x) for x in bars])


def test_the_design_is_the_formulas(built):
    found = built("y ~ I(x^2) + f + flag + offset(log(x)) + (x | g) + (1 | g:f)", DATA, "poisson")
    columns = [np.ones(24), DATA.x**2, DATA.f == "b", DATA.f == "c", DATA.flag]
    assert_array_equal(found["beta"]["X"], np.column_stack(columns))
    assert_allclose(found["beta"]["offset"], np.log(DATA.x))
    assert_array_equal(found["g"]["Z"][:, 1], DATA.x)
    assert_array_equal(found["coords"]["g_groups"][found["g"]["group"]], DATA.g)
    pairs = found["coords"]["g:f_groups"][found["g:f"]["group"]]
    assert list(pairs) == list(zip(DATA.g, DATA.f, strict=True))


@pytest.mark.parametrize(
    "data",
    [
        DATA.convert_dtypes(),
        DATA.astype(object).set_axis([7] * 24),
        DATA.assign(x=DATA.x.map(Decimal), g="g" + DATA.g.astype(str), unused=np.nan),
        DATA.assign(f=pd.Categorical(DATA.f, list("zabc")), x=DATA.x.astype(np.int8)),
        DATA.to_dict("list"),
        pl.DataFrame(DATA.to_dict("list")),
        pl.DataFrame(DATA.to_dict("list")).with_columns(pl.col("f").cast(pl.Enum(list("azbc")))),
    ],
)
def test_any_table_gives_the_same_design(built, data):
    found, clean = (built("y ~ I(x**3) + f * flag + (1 | g)", x, "poisson") for x in (data, DATA))
    assert_array_equal(found["beta"]["X"], clean["beta"]["X"])
    assert_array_equal(found["g"]["group"], clean["g"]["group"])
    assert_array_equal(found["y"], clean["y"])


def test_integers_and_booleans_are_numbers_in_an_expression(built):
    found = built("y ~ 0 + I((1500 * x)^6) + I(x^-1) + I((1 - flag) * x)", DATA)["beta"]["X"]
    assert_allclose(found.T, [(1500.0 * DATA.x) ** 6, 1 / DATA.x, ~DATA.flag * DATA.x])


def test_names_and_labels_stay_text(built):
    names = {"y": "sigma", "x": "dose (mg)", "f": "center", "g": "beta", "flag": "is.on"}
    data = DATA.replace({"f": {"c": "{1 / 0}`|"}}).rename(columns=names)
    found = built("sigma ~ log(`dose (mg)`) + center + is.on + (1 | beta)", data)
    assert found["coords"]["beta_term"][3] == "center[T.{1 / 0}`|]"
    assert_allclose(found["beta"]["X"][:, 1], np.log(DATA.x))
    assert len(found["coords"]["beta.1_groups"]) == 4


def test_missing_values_and_aliased_columns_are_dropped_by_name(built):
    data = DATA.assign(x=DATA.x.where(DATA.index > 1), f=DATA.f.where(DATA.index < 23))
    with pytest.warns(nf.FitWarning, match=r"3 of 24 rows.*'x', 'f'"):
        assert list(built("y ~ x + (1 | f)", data)["coords"]["rows"]) == list(range(2, 23))
    with pytest.warns(nf.FitWarning, match=r"\['z'\], which are aliased"):
        found = built("y ~ x + z + f", DATA.assign(z=1e9 - 1e-3 * DATA.x))
    assert found["beta"]["X"].shape == (24, 4)
    assert built("y ~ x", DATA.assign(x=1.7e9 + DATA.x))["beta"]["X"].shape == (24, 2)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ xx + (1 | g)", {}, "no column 'xx'.*'x'"),
        ("y ~ scale", {}, "no column 'scale'"),
        ("y ~ x + (1 | h)", {}, "no column 'h'"),
        ("y ~ x + 1 | g", {}, "in its own brackets"),
        ("y ~ . + (1 | g)", {}, "Name them"),
        ("y ~ x + y", {}, "on both sides"),
        ("y ~ f - offset(x)", {}, "sign inside"),
        ("y ~ I(x %% 2)", {}, "cannot be evaluated"),
        ("y ~ x", {"weights": DATA.x[::-1]}, "different indexes"),
        ("y ~ x + (1 | g", {}, "do not match"),
        ("x + (1 | g)", {}, "Give text such as"),
        ("y ~ (1 | log(g))", {}, "columns that name the groups"),
        ("y ~ (1 | one)", {}, "a single group"),
        ("y ~ C(one)", {}, "one level"),
        ("y ~ day", {}, "holds dates"),
        ("x ~ log(y)", {}, r"'log\(y\)' is not finite"),
        ("f ~ x", {}, "'f' must be one column of numbers"),
        ("one ~ x", {}, "1 in every row"),
        ("x / 2 ~ f", {"family": "poisson"}, "whole numbers.*'x / 2' is .*5 at row"),
        ("y ~ f", {"family": "gamma"}, "'y' is 0 at row.*zero_inflation"),
        ("x ~ f", {"family": "beta"}, "strictly between"),
        ("x ~ f", {"family": "binomial"}, "cbind"),
        ("f ~ x", {"family": "bernoulli"}, "two labels.*'f' has 3"),
        ("f ~ x", {"family": "ordinal"}, "have no order"),
        ("cbind(y, x - 5) ~ f", {"family": "binomial"}, "'x - 5' is -"),
        ("cbind(y, x) ~ f", {}, 'for family="binomial"'),
        ("y ~ x", {"family": "gaussian"}, "Choose one of"),
        ("y ~ x", {"link": "logit"}, "the normal family has"),
        ("y ~ x", {"family": "poisson", "dispersion": "f"}, "no dispersion"),
        ("y ~ x", {"zero_inflation": "1"}, "takes no `zero_inflation`"),
        ("y ~ (1 | g)", {"shape": {"f": "learned"}}, "grouping factors are"),
        ("y ~ x", {"shape": "learned"}, "no random term"),
        ("y ~ x", {"weights": -DATA.x}, "not negative"),
        ("y ~ x", {"weights": [1, 2]}, "all 24 rows"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    data = DATA.assign(one=1, day=pd.date_range("2020-01-01", periods=24))
    with pytest.raises(ValueError, match=message):
        nf.fit_mixed(formula, data, **options)


@pytest.mark.parametrize("coding", ["f", "C(f, contr.sum)", "C(f, contr.helmert)"])
def test_type_three_compares_unweighted_means_under_any_contrasts(coding):
    data = DATA[:-5].astype({"f": "category", "flag": "category"})
    matrix = Matrix.of(f"{coding} * flag", data, 0.0)
    cells = data.groupby(["f", "flag"], observed=True).y.mean().unstack().to_numpy()
    coefs = np.linalg.lstsq(matrix.whole(data), data.y)[0]
    rows, columns, both = (np.sort(x @ coefs) for _, x in type_three(matrix, data))
    assert_allclose(rows, np.sort((cells[1:] - cells[0]).mean(1)), atol=1e-9)
    assert_allclose(columns, np.diff(cells).mean(), atol=1e-9)
    assert_allclose(both, np.sort(np.diff(cells[1:] - cells[0])[:, 0]), atol=1e-9)
