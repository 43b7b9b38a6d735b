"""What a researcher takes from a result: tables, figures, and its look in a notebook."""

import pkgutil
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from fedlpl.common.words import check_type
from fedlpl.results.base import StoredResult
from fedlpl.results.guarantees import Attacker

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

By = Literal["secret", "seed", "trial", "risk"]


class Exported(StoredResult):
    """The result of a study.

    Attributes:
        command: The command that repeats it.
        study: The settings, with the defaults filled in.
    """

    command: str
    study: dict[str, Any]

    def attacker(self) -> Attacker:
        return "participant" if self.study.get("observer") == "participant" else "server"

    def to_frame(self, by: By = "secret") -> "pd.DataFrame":
        """Return a row for each secret under each defense; or for each seed, trial or risk."""
        check_type(by, str, "by takes a name, such as 'trial'")
        return cast("pd.DataFrame", _report("export:frame")(self, by))

    def to_csv(self, path: str | Path | None = None, by: By = "secret") -> str:
        """Return `to_frame` as CSV that a spreadsheet runs nothing of, and write it to any path."""
        return self._written(_report("export:csv")(self.to_frame(by)), path)

    def to_latex(self, path: str | Path | None = None, by: By = "secret") -> str:
        """Do the same for its main columns, as a booktabs `tabular`."""
        check_type(by, str, "by takes a name, such as 'trial'")
        table = _report("export:for_a_paper")(self, by)
        return self._written(_report("export:latex")(table), path)

    def figures(self) -> "dict[str, Figure]":
        """Return the report's figures by name, drawn anew."""
        return dict(_report("delivery:figures")(self))

    def _written(self, text: str, path: str | Path | None) -> str:
        if path is not None:
            check_type(path, str | PathLike, "a table is written to a path")
            _report("export:write")(self, text, Path(path))
        return text

    def _repr_html_(self) -> str:
        return str(_report("delivery:in_a_notebook")(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.to_frame().to_string(max_rows=60, max_cols=10))


def _report(name: str) -> Any:
    """Found when it is used, since reports build on results, and are slow to import."""
    return pkgutil.resolve_name(f"fedlpl.report.{name}")
