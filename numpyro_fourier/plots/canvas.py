"""What every picture shares: the colours, the lazy import, and labels taken from users' data."""

from typing import Any

# From Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#BBBBBB"


def pyplot() -> Any:
    """Import Matplotlib, or say how to get it."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: run `pip install matplotlib`.") from error
    return plt


def plain(text: Any) -> str:
    """Users' text, with its dollar signs kept from starting mathtext."""
    return str(text).replace("$", r"\$")


def column_name(data: Any, default: str) -> str:
    """The name of a Series or of a frame's only column."""
    name = data.columns[0] if hasattr(data, "columns") else getattr(data, "name", None)
    return default if name is None else plain(name)
