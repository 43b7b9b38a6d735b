"""The settings of a benchmark: a study's, of which some take several values."""

import os
import shlex
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fedlpl.config.study import NOT_REPEATED, Specs, Study, Whole, flag


def _numbers(value: object) -> object:
    if isinstance(value, str):
        return tuple(value.split(","))
    return value if isinstance(value, list | tuple) else (value,)


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Several = BeforeValidator(_numbers), Field(min_length=1, max_length=100)
_Sizes = Annotated[tuple[Annotated[Whole, Field(ge=1, le=4096)], ...], *_Several]
_Stages = Annotated[tuple[Annotated[Whole, Field(ge=0, le=1_000_000)], ...], *_Several]

_ONE_MESSAGE = "bench attacks single messages at fixed weights; use fedlpl simulate"
_EVERY_CLIENT = "bench asks the clients that it attacks; use fedlpl simulate"


class Bench(Study):
    """A study for `bench`. A setting given here holds in every part of the suite."""

    _COMMAND: ClassVar[str] = "bench"

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("observer", "attacker", "witness", "active"), _ONE_MESSAGE),
        **dict.fromkeys(("span", "window"), _ONE_MESSAGE),
        **dict.fromkeys(("clients_per_round", "drop_out"), _EVERY_CLIENT),
        "max_gain": "bench measures no gain in bits to limit; use fedlpl simulate or compare",
        "keep_trace": "bench keeps no trace; use fedlpl simulate",
        "reuse_model": "bench caches its trials unasked; leave it out",
    }

    attack: Specs | None = Field(
        None,
        description="NAME, NAME:key=value or FILE.py:Class; repeat it. labels, analytic, dlg, "
        "idlg, inverting-gradients, cosine, tableak, tableak-plus, decoder, membership, property, "
        "imprint, trap-weights. Default: the quick suite.",
    )
    suite: Annotated[str | None, BeforeValidator(_text)] = Field(
        None, description="quick, or a TOML file of what to cross."
    )
    trials: Whole | None = Field(
        None, ge=1, le=10_000, description="Messages to attack. Default: 20, or 5 for images."
    )
    no_examples: bool = Field(False, description="Leave true and recovered records out.")
    batch_size: _Sizes | None = Field(  # type: ignore[assignment]
        None, description="Records in a batch; several take commas. Default: 32, or 1 for images."
    )
    rounds: _Stages | None = Field(  # type: ignore[assignment]
        None, description="Rounds of training first; several take commas. Default: 0, untrained."
    )
    share: Literal["gradients", "updates", "activations"] | None = Field(  # type: ignore[assignment]
        None, description="gradients, updates or activations. Default: what the attack reads."
    )
    defense: Specs | None = Field(
        None, description="NAME or NAME:key=value,key=value; repeat it. Default: none."
    )
    game: str | None = Field(
        None, description="For --attack property: planted (default), planted:SHARE or natural."
    )

    def given(self) -> dict[str, object]:
        chosen = {name: getattr(self, name) for name in type(self).model_fields}
        return {n: v for n, v in chosen.items() if n in self.model_fields_set and v is not None}

    def command(self) -> str:
        """A default that was given is repeated, since it overrides the suite.

        >>> Bench(attack=["dlg", "idlg"], batch_size="1,8", seed=0, no_examples=True).command()
        'fedlpl bench --batch-size 1,8 --seed 0 --attack dlg --attack idlg --no-examples'
        """
        words = ["fedlpl", self._COMMAND]
        for name, value in self.given().items():
            if name in NOT_REPEATED or value is False or value == ():
                continue
            if value is True:
                words.append(flag(name))
            elif isinstance(value, tuple) and name in ("attack", "defense"):
                words += [word for spec in value for word in (flag(name), spec)]
            else:
                several = value if isinstance(value, tuple) else (value,)
                words += [flag(name), ",".join(map(str, several))]
        return shlex.join(words)

    def refusals(self) -> list[str]:
        fields = type(self).model_fields
        return [
            f"{flag(name)} cannot be used here: {self.REFUSED[name]}"
            for name, value in self.given().items()
            if name in self.REFUSED and value != fields[name].default
        ]
