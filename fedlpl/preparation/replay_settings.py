"""A replay's settings, from those that a trace stores. Code is run only if the user names it."""

import re
from pathlib import Path
from typing import Any

from fedlpl.attacks.registry import ATTACKS
from fedlpl.config.attack import AttackSettings
from fedlpl.config.fields import SettingsError, Trait, flag
from fedlpl.config.study import Study
from fedlpl.defenses.registry import DEFENSES, joined
from fedlpl.errors import InputError
from fedlpl.models.catalog import MODELS
from fedlpl.models.pretrained import is_pretrained

# They change no round, so `fedlpl attack` may be given others than the run had.
CHOSEN_ANEW = {"effort", "probes", "metric", "max_gain", "max_run_gain"}
_PLUS_OUTSIDE_A_NUMBER = re.compile(r"(?<![\d.][eE])\+|\+(?!\d)")
_NAMES_CODE = re.compile(r"\.py\s*(:|$)")
_NEVER_RUN = "A trace never runs the code that it names; if you trust it, add"


def study_of(file: Path, settings: dict[str, Any], given: AttackSettings) -> Study:
    """Return the study that `file` stores these `settings` of, with what the user gives anew."""
    unstored = Study.having(Trait.UNSTORED)
    settings = {name: value for name, value in settings.items() if name not in unstored}
    stored = _study(file, settings)
    anew = {
        "model": _model(stored, given),
        "defense": _defenses(stored, given),
        "attacker": given.attacker or (stored.attacker if stored.attacker in ATTACKS else "stack"),
        **given.model_dump(include=CHOSEN_ANEW, exclude_none=True),
        "timeout": given.timeout,
        "examples": given.examples,
        "device": "cpu" if (stored.device, given.device) == ("cpu", "auto") else given.device,
        "engine": "local",  # nothing is trained, so the model need not suit Ray
    }
    for name, value in (settings | anew).items():
        names_code = isinstance(value, str) and _NAMES_CODE.search(value)
        if names_code and not getattr(given, name, None):
            raise InputError(f"{file} names code in {flag(name)}, and a trace never runs any")
    return _study(file, settings | anew)


def _study(file: Path, settings: dict[str, Any]) -> Study:
    try:
        return Study(**settings)
    except SettingsError as error:
        raise InputError(
            f"{file} is damaged, or is from a newer fedlpl: {error.problems[0]}"
        ) from None


def _model(stored: Study, given: AttackSettings) -> str | None:
    if stored.model in MODELS:
        if given.model not in (None, stored.model):
            raise InputError(f"--model: the trace is of {stored.model}; leave the flag out")
        return stored.model
    if given.model is None and is_pretrained(stored.model):
        raise InputError(
            f"a trace never opens or downloads the model that it names; add --model {stored.model}"
        )
    if given.model is None:
        named = "FILE.py:function" if str(stored.model).startswith("<") else stored.model
        raise InputError(f"the trace is of a model of your own. {_NEVER_RUN} --model {named}")
    return given.model


def _defenses(stored: Study, given: AttackSettings) -> list[str]:
    """Those that plug in are given again in their order, from wherever their files are now."""
    specs, named = stored.defense or (), joined(given.defense)
    own = [spec for spec in dict.fromkeys(specs) if not is_built_in(spec)]
    if named and not own:
        raise InputError("--defense: the trace already says what its defenses were; leave it out")
    if len(named) != len(own):
        flags = " ".join(f"--defense {spec}" for spec in own)
        raise InputError(f"the trace is under a defense of your own. {_NEVER_RUN} {flags}")
    again = dict(zip(own, named, strict=True))
    return [again.get(spec, spec) for spec in specs]


def is_built_in(spec: str) -> bool:
    """Say whether every link of a defense is ours, so that reading it runs no other code.

    >>> [is_built_in(s) for s in ("topk+ldp:clip=1e+2", "topk+mine", "ldp:clip=1e+a.py:B")]
    [True, False, False]
    """
    names = (link.partition(":")[0].strip() for link in _PLUS_OUTSIDE_A_NUMBER.split(spec))
    return all(name in DEFENSES for name in names) and not _NAMES_CODE.search(spec)
