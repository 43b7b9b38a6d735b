"""A column as its distinct texts, so that each is examined only once."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedlpl.common.arrays import Bools
from fedlpl.common.words import counted
from fedlpl.data.dataset import Reading
from fedlpl.data.readers import values
from fedlpl.data.readers.grid import Grid
from fedlpl.data.readers.options import Options, parse_options
from fedlpl.data.readers.values import Texts
from fedlpl.errors import InputError

MAX_SHOWN = 4
SEE_IT = "`fedlpl data show` prints it"
_BUILT_IN = parse_options((), examples=True)
_SAMPLE = 200
# Words for "missing" that are answers where the file declares them as categories.
_ANSWERS = frozenset({"none", "nil", "na"})
YES_OR_NO = frozenset({"yes", "no", "y", "n", "true", "false", "t", "f"})
_NONE = ("none", "nil")


class Spellings:
    """A column as its distinct `texts`, which are not missing, and each row's place among them.

    Of joined files each has its own texts, and `files` says whose each text is.
    """

    def __init__(self, grid: Grid, name: str, options: Options = _BUILT_IN) -> None:
        self.grid, self.name, self.options = grid, name, options
        self.declared = grid.declared.get(name)
        cells = grid.columns[name]
        stored = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        self.stored_as_numbers = pa.types.is_floating(stored) or pa.types.is_decimal(stored)
        texts = pc.fill_null(cells.cast(pa.string()), "")
        starts = [*([part[0] for part in grid.parts] or [0]), len(texts)]
        coded = [
            texts[start:end].dictionary_encode().combine_chunks()
            for start, end in itertools.pairwise(starts)
        ]
        sizes = [len(each.dictionary) for each in coded]
        offsets = itertools.accumulate(sizes, initial=0)
        self.texts = values.tidy(pa.concat_arrays([each.dictionary for each in coded]))
        self.codes = np.concatenate([each.indices.to_numpy() + next(offsets) for each in coded])
        self.files = np.repeat(np.arange(len(sizes)), sizes)
        self.missing_words: list[str] = []
        signs = {"-"} if self.texts.index("+").as_py() >= 0 else set()
        usual = values.MISSING - signs - (_ANSWERS if self.declared == "category" else set())
        missing = (usual | {*options.missing}) - {*options.not_missing}
        self.forget(self.among(frozenset({""}) if self.declared == "name" else missing))

    def among(self, words: frozenset[str]) -> Bools:
        """Mark the texts that are one of these lower-case words."""
        listed = pc.is_in(pc.utf8_lower(self.texts), pa.array(sorted(words), pa.string()))
        marks: Bools = listed.to_numpy(zero_copy_only=False)
        return marks

    def means_missing(self, numbers: values.Doubles) -> Bools:
        """Mark the numbers that `--read missing` names.

        By value, since a file may write the user's -999 as -999.0.
        """
        said = values.numbers(pa.array(self.options.missing, pa.string()))
        return np.isin(numbers, said.values[~said.doubtful])

    def forget(self, missing: Bools) -> None:
        """Take the marked texts for missing cells from now on."""
        self.missing_words += filter(None, self.texts.filter(missing)[:MAX_SHOWN].to_pylist())
        places = np.append(np.where(missing, -1, np.cumsum(~missing) - 1), -1)
        self.texts, self.codes = self.texts.filter(~missing), places[self.codes]
        self.files = self.files[~missing]
        self.counts = np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    @cached_property
    def distinct(self) -> Texts:
        """The texts, each only once even if several joined files have it."""
        return pc.unique(self.texts)

    @cached_property
    def sample(self) -> Texts:
        """The first few texts, in lower case."""
        return pc.utf8_lower((self.distinct if self.grid.parts else self.texts)[:_SAMPLE])

    def count(self, which: Bools) -> int:
        """Count these texts, and only once one that several joined files have."""
        return len(pc.unique(self.texts.filter(which))) if self.grid.parts else int(which.sum())

    def fault(self, which: Bools, reason: str) -> InputError:
        """Return an error about the first row with a marked text. Only --examples quotes it."""
        row = int(np.append(which, False)[self.codes].argmax())
        where = f"{self.grid.place(row)}: {self.name}"
        if not self.options.examples:
            return InputError(f"{where} has an odd cell ({SEE_IT}), {reason}")
        return InputError(f"{where} is {self.texts[self.codes[row]].as_py()[:40]!r}, {reason}")

    def refuse(self, which: Bools, reason: str) -> None:
        """Raise `fault` if any text is marked."""
        if which.any():
            raise self.fault(which, reason)

    def refuse_missing(self, remedy: str) -> None:
        """Raise InputError at the first missing cell, if there is one."""
        if (absent := self.codes < 0).any():
            place = self.grid.place(int(absent.argmax()))
            raise InputError(f"{place}: {self.name} is missing; {remedy}")

    def numbers(self) -> values.Doubles:
        """Return each row's number, for a column that may hold nothing else."""
        parsed = values.numbers(self.texts)
        self.refuse(np.isnan(parsed.values), "which is no number; write a plain one, as 1234.5")
        self.refuse(parsed.doubtful, "whose mark could be for decimals or thousands; remove it")
        numbers: values.Doubles = np.append(parsed.values, np.nan)[self.codes]
        return numbers

    def spread(self, names: Sequence[str]) -> pd.Series:
        """Return each row's name, given one for each of `texts`."""
        return pd.Series(pd.array(names, "str").take(self.codes, allow_fill=True), name=self.name)

    def reading(self, cells: pd.Series, kind: str, examples: str | None) -> Reading:
        """Describe the cells by these `examples` of them where that is allowed, else by a count."""
        shown = examples if self.options.examples else None
        detail = shown or f"{counted(cells.nunique(), 'different value')}, not shown"
        if missing := int(cells.isna().sum()):
            detail += f"; {missing:,} missing"
            if shown and self.missing_words:
                detail += f" ({', '.join(list(dict.fromkeys(self.missing_words))[:MAX_SHOWN])})"
        return Reading(self.name, kind, detail)


def with_none_as_a_class(spellings: Spellings) -> Spellings:
    """Beside Insomnia and Apnea, None is an answer. Beside numbers, or yes and no, it is a gap."""
    options = spellings.options
    if not {word.lower() for word in spellings.missing_words} & ({*_NONE} - {*options.missing}):
        return spellings
    if spellings.among(YES_OR_NO).all() or not values.matches(spellings.texts, r"^\pL").all():
        return spellings
    options = options.model_copy(update={"not_missing": (*options.not_missing, *_NONE)})
    return Spellings(spellings.grid, spellings.name, options)
