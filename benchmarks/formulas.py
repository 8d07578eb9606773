"""fit_mixed beside R, on the examples of lme4, glmmTMB, nlme, ordinal and mlmRev.

It needs R with those packages, lmerTest, emmeans and jsonlite.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import numpyro_fourier as nf


class Case(NamedTuple):
    source: str
    formula: str
    call: str = ""  # R's, of `formula` and `d`. Without one it is lmer's, by ML and by REML
    options: dict = {}
    means: str | None = None
    prepare: str | None = None


def adaptive(family):
    return f"glmer(formula, d, {family}, nAGQ = 25)"


def tmb(family, more=""):
    return f"glmmTMB(formula, d, family = {family}{more})"


# Under its default optimiser, lmer warns on BodyWeight that it has not converged.
_LMER = 'lmer(formula, d, REML = {}, control = lmerControl(optimizer = "bobyqa"))'
NORMAL = [
    Case("lme4::Dyestuff", "Yield ~ 1 + (1 | Batch)"),
    Case("lme4::Dyestuff2", "Yield ~ 1 + (1 | Batch)"),
    Case("lme4::sleepstudy", "Reaction ~ Days + (Days | Subject)"),
    Case("lme4::sleepstudy", "Reaction ~ Days + (Days || Subject)"),
    Case("lme4::Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
    Case("lme4::Pastes", "strength ~ 1 + (1 | batch/cask)"),
    Case("lme4::cake", "angle ~ recipe * temperature + (1 | recipe:replicate)", means="recipe"),
    Case(
        "nlme::Oats",
        "grain ~ nitro * Variety + (1 | Block/Variety)",
        means="Variety",
        prepare="grain <- yield",
    ),
    Case("nlme::Orthodont", "distance ~ age * Sex + (age | Subject)", means="Sex"),
    Case("nlme::Machines", "score ~ Machine + (0 + Machine | Worker)", means="Machine"),
    Case("nlme::BodyWeight", "weight ~ Time * Diet + (Time | Rat)", means="Diet"),
    Case(
        "nlme::RatPupWeight", "weight ~ Treatment * sex + Lsize + (1 | Litter)", means="Treatment"
    ),
    Case(
        "mlmRev::Exam",
        "normexam ~ standLRT + sex * intake + schgend + (standLRT | school)",
        means="intake",
    ),
    Case(
        "mlmRev::Hsb82", "mAch ~ meanses * cses + sector * cses + (cses | school)", means="sector"
    ),
    Case("mlmRev::ScotsSec", "attain ~ verbal * sex + (1 | primary) + (1 | second)", means="sex"),
    Case("mlmRev::Early", "cog ~ tos * trt + (tos | id)", means="trt", prepare="tos <- age - 0.5"),
    Case("mlmRev::Oxboys", "height ~ age + I(age^2) + (age + I(age^2) | Subject)"),
]
_HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
_USE = "use ~ age + I(age^2) + urban + livch"
_SITES = "count ~ spp + mined + (1 | site)"
_CALLS = "SiblingNegotiation ~ FoodTreatment * SexParent + offset(log(BroodSize)) + (1 | Nest)"
BERNOULLI, POISSON = {"family": "bernoulli"}, {"family": "poisson"}
NEGATIVE_BINOMIAL, ORDINAL = {"family": "negative_binomial"}, {"family": "ordinal"}
QUADRATURE = [
    Case("lme4::cbpp", _HERDS, adaptive("binomial"), {"family": "binomial"}),
    Case(
        "lme4::cbpp",
        _HERDS,
        adaptive('binomial("cloglog")'),
        {"family": "binomial", "link": "cloglog"},
    ),
    Case("mlmRev::Contraception", f"{_USE} + (1 | district)", adaptive("binomial"), BERNOULLI),
    Case(
        "mlmRev::Mmmec",
        "deaths ~ uvb + offset(log(expected)) + (1 | region)",
        adaptive("poisson"),
        POISSON,
    ),
    Case("glmmTMB::Salamanders", _SITES, adaptive("poisson"), POISSON),
    Case(
        "ordinal::wine",
        "rating ~ temp + contact + (1 | judge)",
        "clmm(formula, data = d, nAGQ = 25)",
        ORDINAL,
    ),
    Case(
        "ordinal::soup",
        "SURENESS ~ PROD + DAY + (1 | RESP)",
        'clmm(formula, data = d, link = "probit", nAGQ = 25)',
        ORDINAL | {"link": "probit"},
    ),
]
LAPLACE = [
    Case(
        "mlmRev::Contraception",
        f"{_USE} + (urban | district)",
        "glmer(formula, d, binomial)",
        BERNOULLI,
    ),
    Case(
        "lme4::VerbAgg",
        "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)",
        "glmer(formula, d, binomial)",
        BERNOULLI,
    ),
    Case(
        "mlmRev::guImmun",
        "immun ~ kid2p + rural + pcInd81 + (1 | comm/mom)",
        "glmer(formula, d, binomial)",
        BERNOULLI,
    ),
    Case(
        "glmmTMB::Salamanders",
        _SITES,
        tmb("nbinom2", ", ziformula = ~mined"),
        NEGATIVE_BINOMIAL | {"zero_inflation": "mined"},
    ),
    Case(
        "glmmTMB::Owls",
        _CALLS,
        tmb("poisson", ", ziformula = ~1"),
        POISSON | {"zero_inflation": "1"},
    ),
    Case(
        "glmmTMB::epil2",
        "y ~ Base * trt + Age + Visit + (Visit | subject)",
        tmb("nbinom2"),
        NEGATIVE_BINOMIAL,
    ),
    Case(
        "lme4::sleepstudy",
        "Reaction ~ Days + (Days | Subject)",
        tmb('Gamma("log")'),
        {"family": "gamma"},
    ),
    Case(
        "nlme::Orthodont",
        "distance ~ age * Sex + (1 | Subject)",
        tmb("t_family"),
        {"family": "student_t"},
    ),
    Case(
        "nlme::Orthodont",
        "distance ~ age * Sex + (1 | Subject)",
        tmb("gaussian", ", dispformula = ~Sex"),
        {"dispersion": "Sex"},
    ),
    Case(
        "mlmRev::Gcsemv",
        "share ~ gender + (1 | school)",
        tmb("beta_family"),
        {"family": "beta"},
        prepare="share <- written / 100",
    ),
]


def by_r(cases):
    asked = []
    for case in cases:
        package, data = case.source.split("::")
        own = {"package": package, "data": data, "columns": list(case.options.values())}
        asked.append(case._asdict() | own)
    with tempfile.TemporaryDirectory() as folder:
        question, reply = Path(folder, "question.json"), Path(folder, "reply.json")
        question.write_text(json.dumps(asked))
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), question, reply], check=True)
        return json.loads(reply.read_text())


def _plain(name):
    """A column's or a term's name, in a form that R's and formulaic's share."""
    return ":".join(sorted(re.sub(r"\[T\.|[] ()]", "", name).replace("**", "^").split(":")))


def fitted(case, theirs):
    data = pd.DataFrame(theirs["data"])
    for name, levels in dict(theirs["levels"]).items():
        data[name] = pd.Categorical(data[name], levels, ordered=True)
    started = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = nf.fit_mixed(case.formula, data, progress_bar=False, **case.options)
        table = fit.fixed_effects
    table = table.rename(_plain).loc[list(map(_plain, theirs["names"]))]
    return fit, table, time.perf_counter() - started


def furthest(ours, theirs, unit=None):
    """The largest difference, in these units or else relative."""
    gaps = (np.asarray(ours, float) - theirs) / np.asarray(theirs if unit is None else unit, float)
    return np.nanmax(abs(gaps), initial=0.0)


def normal_row(case, theirs):
    fit, table, seconds = fitted(case, theirs)
    spreads = fit.variance_components
    # R orders the terms by their number of levels, so these are matched by size.
    spreads = spreads.iloc[np.argsort(spreads.estimate)]
    estimates = max(
        furthest(table.estimate, theirs["estimates"], table.std_error),
        furthest(spreads.estimate, np.sort(np.array(theirs["spreads"], float)), spreads.std_error),
    )
    cells = [f"{estimates:.4f}", f"{furthest(table.std_error, theirs['errors']):.2%}"]
    freedom, tests, means = furthest(table.df, theirs["df"]), "", ""
    if "anova" in theirs:
        other = pd.DataFrame(theirs["anova"])
        own = fit.anova().rename(_plain).loc[other.term.map(_plain)]
        assert list(own.df) == list(other.NumDF)
        freedom = max(freedom, furthest(own.den_df, other.DenDF.to_numpy()))
        tests = f"{furthest(own.statistic, other['F.value'].to_numpy()):.2%}"
    if "means" in theirs:
        own, other = fit.means(case.means), pd.DataFrame(theirs["means"]).to_numpy().T
        freedom = max(freedom, furthest(own.df, other[2]))
        means = f"{furthest(own.estimate, other[0], other[1]):.4f}"
        means += f", {furthest(own.std_error, other[1]):.2%}"
    return fit, [*cells, tests, f"{freedom:.2%}", means], seconds


def other_row(case, theirs):
    fit, table, seconds = fitted(case, theirs)
    estimates = furthest(table.estimate, theirs["estimates"], table.std_error)
    errors = furthest(table.std_error, theirs["errors"])
    return fit, [f"{estimates:.3f}", f"{errors:.1%}", fit.fit.summary.integration], seconds


def show(cases, row, headings):
    print(f"\n| data | model | {headings} | log-likelihood, less R's | converged | seconds | R's |")
    for case, theirs in zip(cases, by_r(cases), strict=True):
        fit, cells, seconds = row(case, theirs)
        options = ", ".join(f"{name}={x}" for name, x in case.options.items())
        model = f"`{case.formula}` {options}".replace("|", r"\|")
        cells += [f"{fit.log_likelihood - theirs['log_likelihood']:+.3f}", str(fit.converged)]
        print(
            "|",
            " | ".join([case.source, model, *cells, f"{seconds:.1f}", f"{theirs['seconds']:.2f}"]),
            "|",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the data sets to run")
    pattern = parser.parse_args().only

    def chosen(cases):
        return [x for x in cases if re.search(pattern, x.source)]

    both = [
        x._replace(call=_LMER.format(str(reml).upper()), options={"reml": reml})
        for x in chosen(NORMAL)
        for reml in (False, True)
    ]
    show(both, normal_row, "estimates, in SEs | SEs | F | df | means, in SEs; their SEs")
    for cases in (QUADRATURE, LAPLACE):
        show(chosen(cases), other_row, "estimates, in SEs | SEs | integration")


if __name__ == "__main__":
    main()
