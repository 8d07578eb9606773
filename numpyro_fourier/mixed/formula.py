"""Splitting the bars, offsets and ``cbind`` off a formula. The rest is formulaic's to read."""

import keyword
import re
from typing import NamedTuple

import formulaic

_QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""
_NAME = re.compile(
    rf"""Q\(\s*["'](.*?)["']\s*\)|`([^`]*)`|{_QUOTED}"""
    r"|(?<![\w.])([^\W\d][\w.]*+)(?!\s*(?:\(|=[^=]))"
)
# What may stand bare in a call such as C(x, contr.sum) without being a column.
_LIBRARY = re.compile(r"(np|contr)\..*|Treatment|Sum|Poly|Helmert|Diff|int|float|str|pi|TRUE|FALSE")


class Bar(NamedTuple):
    effects: str
    columns: tuple[str, ...]  # whose combinations are the groups
    correlated: bool


class Terms(NamedTuple):
    """The right side of a formula."""

    fixed: str
    offsets: list[str]
    bars: list[Bar]

    @property
    def covariates(self) -> list[str]:
        return [self.fixed, *self.offsets]

    @property
    def slopes(self) -> list[str]:
        return [bar.effects for bar in self.bars]

    @property
    def groups(self) -> list[str]:
        return [f"`{name}`" for bar in self.bars for name in bar.columns]


def names_in(texts: list[str], columns: list[str]) -> list[str]:
    """The names that these texts take for columns, whether or not they are among those."""
    found = ("".join(match) for text in texts for match in _NAME.findall(text))
    kept = (x for x in found if x in columns or not (keyword.iskeyword(x) or _LIBRARY.fullmatch(x)))
    return list(dict.fromkeys(filter(None, kept)))


def _split(text: str, *separators: str) -> list[str]:
    """The pieces outside any brackets and quotes, in turn with the separators between them."""
    pieces, depth = [""], 0
    for token in re.findall(rf"(?s){_QUOTED}|\|\||.", text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth == 0 and token in separators:
            pieces += [token, ""]
        else:
            # R's power would be Python's exclusive or inside a call, silently so for integers.
            pieces[-1] += "**" if token == "^" else token
        if depth < 0:
            break
    if depth:
        raise ValueError(f"The brackets in {text!r} do not match.")
    return [piece.strip() for piece in pieces]


def _inside(text: str, function: str = "") -> str | None:
    """The arguments, if the text is one call of that function."""
    match = re.fullmatch(rf"(?s){function}\s*\((.*)\)", text)
    return match[1] if match and len(_split(text, "*", ":", "/", "+", "-")) == 1 else None


def _bars(effects: str, bar: str, groups: str) -> list[Bar]:
    terms = list(formulaic.Formula(f"0 + {groups}", _ordering="none"))  # type: ignore[call-overload]
    if not terms or any(x.eval_method.value != "lookup" for term in terms for x in term.factors):
        raise ValueError(
            f"After a bar come the columns that name the groups, as in g, a:b or a/b, not "
            f"{groups!r}. Put anything else in a column of its own first."
        )
    return [Bar(effects, tuple(x.expr for x in term.factors), bar == "|") for term in terms]


def right_side(text: str) -> Terms:
    fixed: list[str] = []
    offsets, bars = [], []
    pieces = ["+", *_split(text, "+", "-")]
    for sign, piece in zip(pieces[::2], pieces[1::2], strict=True):
        parts = _split(_inside(piece) or "", "|", "||")
        if sign == "+" and len(parts) == 3 and all(parts):
            bars += _bars(*parts)
        elif sign == "+" and (offset := _inside(piece, "offset")):
            offsets.append(offset)
        elif sign == "+" and parts[0] and not parts[1:] and (inner := right_side(parts[0])).bars:
            # As lme4 prints a term that has two bars.
            fixed, offsets, bars = (
                [*fixed, inner.fixed[1:]],
                offsets + inner.offsets,
                bars + inner.bars,
            )
        elif _inside(piece, "offset"):
            raise ValueError(f"An offset cannot be subtracted. Put the sign inside {piece}.")
        elif piece == ".":
            raise ValueError("A formula cannot have '.' for all other columns. Name them.")
        elif len(parts) > 1 or len(_split(piece, "|", "||", "~")) > 1:
            raise ValueError(
                f"{piece!r} is not a term. Add each random term in its own brackets, as in "
                "y ~ x + (1 + x | g)."
            )
        elif piece:
            fixed += [sign, piece]
    return Terms(" ".join(["1", *fixed]), offsets, bars)


def parse(formula: str) -> tuple[list[str], Terms]:
    """The response, or the two columns of a ``cbind``, and the right side."""
    sides = _split(formula, "~") if isinstance(formula, str) else []
    if len(sides) != 3 or not all(sides):
        raise ValueError(f'`formula` is {formula!r}. Give text such as "y ~ x + (1 | g)".')
    pair = _inside(sides[0], "cbind")
    response = [sides[0]] if pair is None else _split(pair, ",")[::2]
    if pair is not None and len(response) != 2:
        raise ValueError(f"{sides[0]} needs two columns: cbind(successes, failures).")
    if sides[0] in _split(sides[2], "+", "*", ":"):
        raise ValueError(
            f"The response {sides[0]} is on both sides of the formula. Drop that term."
        )
    response = [_inside(x, "(?:factor|ordered)") or x for x in response]
    return response, right_side(sides[2])


def one_sided(text: str, argument: str) -> Terms:
    if not isinstance(text, str) or not text.strip(" ~"):
        raise ValueError(f'`{argument}` is {text!r}. Give a formula such as "1" or "~ x".')
    return right_side(text.strip().removeprefix("~"))
