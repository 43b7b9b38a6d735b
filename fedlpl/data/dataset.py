"""What every data set looks like once loaded."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedlpl.errors import InputError
from fedlpl.validation import choices


@dataclass(frozen=True)
class Dataset:
    """One row a record. Columns are numeric or categorical, and NaN means missing.

    `images` are [row, color, height, width]. `person` names the categorical column that says
    whose record a row is. `notices` are what the user should hear of, though the run can go on.
    """

    name: str
    table: pd.DataFrame
    credit: str
    task: str
    sensitive: tuple[str, ...]
    images: NDArray[np.uint8] | None = None
    person: str | None = None
    model: str = "mlp"
    notices: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str, asked_by: str) -> pd.Series:
        if name not in self.table.columns:
            raise InputError(
                f"{asked_by}: {self.name} has no column {name!r}; "
                f"{choices(name, self.table.columns)}"
            )
        return self.table[name]


def is_numeric(column: pd.Series) -> bool:
    return not isinstance(column.dtype, pd.CategoricalDtype)
