"""Tables as CSV and LaTeX, in which users' text stays text."""

from typing import Any

import pandas as pd

from fedlpl.report.text import printable

_STARTS_A_FORMULA = ("=", "+", "-", "@")
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a row's end would take them for its options
)


def csv(table: pd.DataFrame) -> str:
    r"""A spreadsheet would run a cell that starts like a formula, so those get a quote first.

    >>> csv(pd.DataFrame({"site": ["=1+1"], "gain": [-0.5]}))
    "site,gain\n'=1+1,-0.5\n"
    """

    def as_text(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(_STARTS_A_FORMULA) + printable(cell)

    return table.map(as_text).to_csv(index=False, lineterminator="\n")


def latex(table: pd.DataFrame) -> str:
    """Return a `tabular`, which needs the package booktabs."""

    def line(cells: tuple[Any, ...]) -> str:
        texts = (
            "" if pd.isna(x) else f"{x:z.3f}" if isinstance(x, float) else printable(str(x))
            for x in cells
        )
        return " & ".join(text.translate(_LATEX) for text in texts) + r" \\"

    sides = "".join("r" if pd.api.types.is_numeric_dtype(x) else "l" for x in table.dtypes)
    head = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(tuple(table.columns)), r"\midrule"]
    rows = map(line, table.itertuples(index=False, name=None))
    return "\n".join([*head, *rows, r"\bottomrule", r"\end{tabular}", ""])
