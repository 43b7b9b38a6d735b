"""Tables as CSV and LaTeX, in which users' text stays text."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedlpl.errors import InputError
from fedlpl.report.text import printable
from fedlpl.results.assessment import Assessment
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result
from fedlpl_record.files import write_whole

_STARTS_A_FORMULA = ("=", "+", "-", "@")
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a row's end would take them for its options
)


def has_examples(result: Result | Benchmark) -> bool:
    """Say whether it holds records, or was allowed to. Only its owner may then read its files."""
    if result.study.get("examples"):
        return True
    if isinstance(result, Assessment):
        return any(risk.example for risk in result.risks)
    return isinstance(result, Benchmark) and bool(result.examples)


def write(result: Result | Benchmark, text: str, path: Path) -> None:
    """Write one of the result's tables."""
    try:
        if has_examples(result) and (path.is_file() or not path.exists()):  # not /dev/stdout
            write_whole(path.resolve(), text, private=True)
        else:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None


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
