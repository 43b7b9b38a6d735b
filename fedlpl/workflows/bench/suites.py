"""A suite is a TOML file of parts. Each crosses its attacks, defenses, batch sizes and rounds."""

from pathlib import Path
from typing import Any

from fedlpl.config.bench import Bench
from fedlpl.config.fields import Trait, flag
from fedlpl.config.study import read_settings
from fedlpl.errors import InputError

QUICK = Path(__file__).with_name("quick.toml")
QUICK_FOR_TEXTS = QUICK.with_name("quick_text.toml")
# On other data, a part keeps to these modalities.
QUICK_DATA = {"adult": ("table",), "lfwa": ("image", "signal")}

_MAX_PARTS = 100


def is_quick(bench: Bench) -> bool:
    return bench.suite == "quick" or not (bench.suite or bench.attack)


def parts_of(bench: Bench) -> list[Bench]:
    """Flags win over a part's settings, and those over the settings at the top of the file."""
    if not (bench.suite or is_quick(bench)):
        return [bench]
    path = (QUICK_FOR_TEXTS if bench.text else QUICK) if is_quick(bench) else Path(str(bench.suite))
    common = read_settings(path)
    parts = common.pop("part", [{}])
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        raise InputError(f"--suite {path}: start each part with a line [[part]]")
    if len(parts) > _MAX_PARTS:
        raise InputError(f"--suite {path} has over {_MAX_PARTS} parts; split it")
    found, faults = [], []
    for number, part in enumerate(parts, start=1):
        try:
            found.append(_part(common, part, bench))
        except InputError as error:
            faults += [f"--suite {path}, part {number}: {fault}" for fault in error.problems]
    if faults:
        raise InputError(faults)
    return found


def _part(common: dict[str, Any], part: dict[str, Any], bench: Bench) -> Bench:
    own = {key.replace("-", "_"): value for key, value in part.items()}
    if len(own) < len(part):
        raise InputError("it sets one thing in two spellings; keep one")
    suites = Bench(**common | own)
    faults = suites.refusals()
    faults += [
        f"{flag(name)} is for the whole run; give it as a flag"
        for name in Bench.having(Trait.WHOLE_SUITE)
        if name in suites.model_fields_set
    ]
    if not (suites.attack or bench.attack):
        faults.append('it names no attack; add a line such as: attack = ["analytic"]')
    if faults:
        raise InputError(faults)
    stored, given = suites.given(), bench.given()
    # The quick suite keeps its data, which says whether a part is for tables or for images.
    if is_quick(bench) and given.pop("data", suites.data) != suites.data:
        stored.pop("sensitive", None)  # other data has other columns
    return Bench(**stored | given)
