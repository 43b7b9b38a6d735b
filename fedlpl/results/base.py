"""What every command's `result.json` shares, and the one loader of them all."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedlpl.common.files import read_text
from fedlpl.common.words import check_type
from fedlpl.errors import InputError

FORMAT = 2
RESULT = "result.json"

Interval = tuple[float, float]


class Part(BaseModel):
    """A piece of a result. It cannot change, and holds no NaN or infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class StoredResult(Part):
    """What every result has. Every later release must still open it.

    Attributes:
        format: The layout's number. It is 2, and 1 in results of the first release.
        version: The release that wrote it.
    """

    MARK: ClassVar[str]
    OTHERS: ClassVar[dict[str, str]] = {}  # what to say of a file with another kind's mark

    format: int = FORMAT
    version: str

    def to_json(self) -> str:
        """Return the text of `result.json`."""
        # A list of numbers goes on one line, or the trials would make it long.
        return re.sub(r"\n +(?=-?\d)", "", self.model_dump_json(indent=1))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a `result.json`, or the folder that holds one."""
        check_type(path, str | PathLike, "load takes the path of a result")
        file = Path(path) / RESULT if Path(path).is_dir() else Path(path)
        try:
            fields = json.loads(read_text(file))
            if fields["format"] > FORMAT:
                raise InputError(
                    f"{file} has format {fields['format']}, and this fedlpl reads up to {FORMAT}; "
                    "upgrade fedlpl"
                )
            if marks := cls.OTHERS.keys() & fields:
                raise InputError(f"{file} {cls.OTHERS[min(marks)]}")
            kind = next((each for each in cls.__subclasses__() if each.MARK in fields), cls)
            return kind.model_validate(fields | {"format": FORMAT})
        except (json.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise InputError(
                f"{file} is damaged, or is not a fedlpl result; run the study again"
            ) from None
