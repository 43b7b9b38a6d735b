"""What a researcher takes from a result: tables, figures, and its look in a notebook."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from fedlpl.results.base import StoredResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

By = Literal["secret", "seed", "trial", "risk"]


class Exported(StoredResult):
    def to_frame(self, by: By = "secret") -> "pd.DataFrame":
        """Return a row for each secret under each defense; or for each seed, trial or risk."""
        return cast("pd.DataFrame", _report("frames:frame")(self, by))

    def to_csv(self, path: str | Path | None = None, by: By = "secret") -> str:
        """Return `to_frame` as CSV that a spreadsheet runs nothing of, and write it to any path."""
        return _written(_report("export:csv")(self.to_frame(by)), path)

    def to_latex(self, path: str | Path | None = None, by: By = "secret") -> str:
        """Do the same for its main columns, as a booktabs `tabular`."""
        return _written(_report("export:latex")(_report("frames:for_a_paper")(self, by)), path)

    def figures(self) -> "dict[str, Figure]":
        """Return the report's figures by name, drawn anew."""
        return dict(_report("delivery:figures")(self))

    def _repr_html_(self) -> str:
        return str(_report("delivery:in_a_notebook")(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.to_frame().to_string(max_rows=60, max_cols=10))


def _report(name: str) -> Any:
    """Found when it is used, since reports build on results, and are slow to import."""
    return pkgutil.resolve_name(f"fedlpl.report.{name}")


def _written(text: str, path: str | Path | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text
