"""Studies that an earlier release stored, in a trace or a checkpoint, go on as they began."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedlpl.config.study import Study
from fedlpl.data import catalog
from fedlpl.data.dataset import Dataset
from fedlpl.data.readers.base import EARLIER_RULES, FORMAT_1_READING
from fedlpl.models.catalog import learning_rate_of

OLD_READING = (
    "this run began under an earlier fedlpl, so its data is read as it was then: "
    f"--read {','.join(FORMAT_1_READING)}"
)
_FEWEST_NAMES = 8  # in a column that either list can take for names
# Censoring then had a small adversary that stepped with the encoder, and trained by plain SGD.
_OLD_CENSORING = {
    "width": 0,
    "label": False,
    "depth": 1,
    "units": 64,
    "rate": 0.01,
    "steps": 1,
    "memory": 0,
    "warmup": 0,
}
# A link ends at a plus that is not in a number.
_CENSORING_LINK = re.compile(
    r"(?:^|(?<=\+))\s*(?:grad|ml-arl|maxent|focal)\s*:(?:[^+]|(?:(?<=[\d.][eE])|(?<==))\+(?=[\d.]))*"
)


def is_early(stored: Mapping[str, Any]) -> bool:
    """Say whether it is from before the whole-run game, and so from the first release."""
    return "probes" not in stored


def as_it_began(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return its settings, with those that it predates as they then were in effect."""
    if "examples" in stored:  # a setting that no earlier release had
        return dict(stored)
    reading = old_readings(stored.get("read", ()))[is_early(stored)]
    began = {**stored, "read": reading, "examples": False}
    if not is_early(stored):
        return began | ({"code_stretch": 1.0} if _has_unstretched_code(stored) else {})
    began["probes"] = 0
    defenses = stored.get("defense")
    if isinstance(defenses, list) and any(_CENSORING_LINK.search(str(x)) for x in defenses):
        began |= {"defense": with_old_censoring(map(str, defenses)), "optimizer": "sgd"}
    if _kept_the_models_rate(stored):
        began["learning_rate"] = learning_rate_of(str(stored["model"]))
    return began


def old_readings(read: Sequence[str]) -> list[list[str]]:
    """Return these settings of `--read` as the last release meant them, and as the first did."""
    return [[EARLIER_RULES, *read], [EARLIER_RULES, *FORMAT_1_READING, *read]]


def dataset_of(study: Study) -> Dataset:
    """Load a study's data, with the meaning that it had when the study began."""
    return catalog.for_study(study)


def other_readings(study: Study, dataset: Dataset) -> Iterator[Study]:
    """Yield the study with one column read the other way, for each that might hold names.

    Earlier releases told people's names by another list of given names.
    """
    for reading in dataset.readings if study.is_earlier else ():
        if reading.dropped and reading.detail.startswith("people's names"):
            kind = "category"
        elif reading.kind == "category" and dataset.table[reading.name].nunique() >= _FEWEST_NAMES:
            kind = "skip"
        else:
            continue
        yield study.model_copy(update={"kinds": (*study.kinds, f"{reading.name}={kind}")})


def with_old_censoring(specs: Iterable[str]) -> list[str]:
    """Write the old recipe's settings out in each censoring link that lacks them.

    >>> with_old_censoring(["none", "grad:hide=sex+topk"])[1]
    'grad:hide=sex,width=0,label=false,depth=1,units=64,rate=0.01,steps=1,memory=0,warmup=0+topk'
    """
    recipe = ",".join(f"{key}={value}".lower() for key, value in _OLD_CENSORING.items())

    def written_out(link: re.Match[str]) -> str:
        return link[0] if recipe in link[0] else f"{link[0].rstrip(' ,')},{recipe}"

    return [_CENSORING_LINK.sub(written_out, spec) for spec in specs]


def with_old_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Do the same to the settings that a trace stores of a defense."""
    if "links" in settings:
        return {"links": [with_old_settings(link) for link in settings["links"]]}
    if settings.keys() == {"epsilon", "noise", "delta", "clip"}:
        return {**settings, "unit": "record", "records": None}
    censors = settings.keys() - {"similar", "group"} == {"hide", "weight"}
    return {**settings, **(_OLD_CENSORING if censors else {})}


def _has_unstretched_code(stored: Mapping[str, Any]) -> bool:
    specs = map(str, stored.get("defense") or ())
    coded = any("narrow" in spec or _CENSORING_LINK.search(spec) for spec in specs)
    return coded and "code_stretch" not in stored and stored.get("model") != "mlp"


def _kept_the_models_rate(stored: Mapping[str, Any]) -> bool:
    """In split learning, only noise at the server lowered it then."""
    automatic = stored.get("setting") == "split" and stored.get("learning_rate") is None
    return automatic and "central-dp" not in str(stored.get("defense"))
