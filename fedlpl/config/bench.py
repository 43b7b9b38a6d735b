"""The settings of a benchmark: a study's, of which some take several values."""

import os
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from fedlpl.config.fields import Settings, Specs, Trait, Whole, flag, option
from fedlpl.config.parts import Share
from fedlpl.config.study import Study


def _numbers(value: object) -> object:
    if isinstance(value, str):
        return tuple(value.split(","))
    return value if isinstance(value, list | tuple) else (value,)


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _rows(value: object) -> object:
    """Also takes a range, or an array of NumPy's."""
    plain = getattr(value, "tolist", lambda: value)()
    return _numbers(tuple(plain) if isinstance(plain, range) else plain)


def _distinct(rows: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(rows)) < len(rows):
        raise ValueError("should name each row once")
    return rows


_CROSSED = Trait.CROSSED
_Several = BeforeValidator(_numbers), Field(min_length=1, max_length=100)
_Sizes = Annotated[tuple[Annotated[Whole, Field(ge=1, le=4096)], ...], *_Several]
_Stages = Annotated[tuple[Annotated[Whole, Field(ge=0, le=1_000_000)], ...], *_Several]
_Rows = Annotated[
    tuple[Annotated[Whole, Field(ge=0, le=10**9)], ...],
    BeforeValidator(_rows),
    Field(min_length=1, max_length=10_000),
    AfterValidator(_distinct),
]


class Bench(Study):
    """A study for `bench`. A setting given here holds in every part of the suite.

    So its command repeats even a default that was given.

    >>> Bench(attack=["dlg", "idlg"], batch_size="1,8", seed=0, no_examples=True).command()
    'fedlpl bench --batch-size 1,8 --seed 0 --attack dlg --attack idlg --no-examples'
    """

    COMMAND: ClassVar[str] = "bench"

    REFUSED: ClassVar[dict[str, str]] = {
        name: Study.declared(name).not_in_bench
        for name in Study.model_fields
        if Study.declared(name).not_in_bench
    }

    attack: Specs | None = option(
        None,
        "NAME, NAME:key=value or FILE.py:Class; repeat it. best, labels, analytic, dlg, "
        "idlg, inverting-gradients, cosine, tableak, tableak-plus, sme, unmix, sratta, "
        "decoder, membership, fedmia, property, imprint, trap-weights, tokens, dager, "
        "hidden-states, rare-holder, person-member, person-label, person-attribute, label-rate, "
        "absence, april, r-gap. Default: the quick suite.",
        Trait.SEVERAL,
    )
    suite: Annotated[str | None, BeforeValidator(_text)] = option(
        None, "quick, or a TOML file of what to cross.", Trait.WHOLE_SUITE
    )
    trials: Whole | None = option(
        None, "Messages to attack. Default: 20, or 5 for images and texts.", ge=1, le=10_000
    )
    rows: _Rows | None = option(
        None,
        "Rows to rebuild, from 0, with commas. They fill the messages in order, and set --trials.",
    )
    no_examples: bool = option(False, "Leave true and recovered records out.", Trait.WHOLE_SUITE)
    batch_size: _Sizes | None = option(  # type: ignore[assignment]
        None, "Records in a batch; several take commas. Default: 32, or 1 for images.", _CROSSED
    )
    rounds: _Stages | None = option(  # type: ignore[assignment]
        None,
        "Rounds of training first; several take commas. Default: 0, untrained; or a whole run, for "
        "fedmia and sratta.",
        _CROSSED,
    )
    share: Share = option(  # type: ignore[assignment]
        None, "gradients, updates or activations. Default: what the attack reads.", _CROSSED
    )
    defense: Specs | None = option(
        None,
        "NAME or NAME:key=value,key=value; repeat it. Default: none.",
        _CROSSED | Trait.SEVERAL,
    )
    game: str | None = option(
        None,
        "For --attack property: planted[:SHARE] (default), matched[:SHARE] or natural.",
        _CROSSED,
    )

    def refusals(self) -> list[str]:
        """Return a complaint for each setting given that a benchmark cannot use."""
        return [
            f"{flag(name)} cannot be used here: {self.REFUSED[name]}"
            for name, value in self.given().items()
            if name in self.REFUSED and value != Study.model_fields[name].default
        ]

    def _repeated(self) -> dict[str, Any]:
        return Settings._repeated(self)
