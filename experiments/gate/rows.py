"""The gate's rows, as rows.toml lists them, and the judging of their figures."""

import json
import math
import os
import statistics
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from figures import figures_of
from measure import Run

KNOWN_WITHIN = 0.02  # an accountant rounds up, by less than this share


@dataclass(frozen=True)
class Limit:
    """What a figure must keep to.

    Attributes:
        at_least, at_most: Limits on its mean over the seeds.
        known: A value from outside fedlpl, which every seed must give.
        leaks: Whether most seeds must have the verdict `leaks`.
    """

    at_least: float = -math.inf
    at_most: float = math.inf
    known: float | None = None
    leaks: bool = False

    def is_kept_by(self, figures):
        values = [figure.value for figure in figures]
        if self.known is not None:
            return all(math.isclose(value, self.known, rel_tol=KNOWN_WITHIN) for value in values)
        if self.leaks and 2 * sum(figure.verdict == "leaks" for figure in figures) <= len(figures):
            return False
        return self.at_least <= statistics.fmean(values) <= self.at_most


@dataclass(frozen=True)
class Check:
    """A figure at each seed, or None where a result lacks it, beside its limit."""

    case: str
    name: str
    limit: Limit
    figures: list

    @property
    def is_measured(self):
        return all(figure is not None and figure.value is not None for figure in self.figures)

    @property
    def passed(self):
        return self.is_measured and self.limit.is_kept_by(self.figures)


@dataclass(frozen=True)
class Row:
    """A command, and the limits on its figures.

    Attributes:
        limits: By case and then by figure. A case is one of the command's defenses; or, where
            `command` or `makes` holds the word CASE, what takes that word's place.
        cases: The heading of the cases' column.
        makes: The function of inputs.py that writes the command's input, and its arguments.
        needs: A path under $FEDLPL_DATA_DIR without which it cannot run.
        in_manual: Whether docs/measurements.md shows it, since a user needs its figures.
    """

    name: str
    title: str
    about: str
    command: str
    limits: dict = field(repr=False)
    cases: str = "defense"
    makes: str = ""
    needs: str = ""
    seeds: int = 3
    in_manual: bool = False

    @property
    def lacks_data(self):
        folder = os.environ.get("FEDLPL_DATA_DIR")
        return bool(self.needs) and not (folder and Path(folder, self.needs).exists())

    def runs_of(self, case):
        command, makes = (text.replace("CASE", case) for text in (self.command, self.makes))
        return [Run(" ".join(command.split()), makes, seed) for seed in range(self.seeds)]

    def runs(self):
        return list(dict.fromkeys(run for case in self.limits for run in self.runs_of(case)))

    def checks(self):
        for case, limits in self.limits.items():
            by_seed = [self._figures(run, case) for run in self.runs_of(case)]
            for name, limit in limits.items():
                yield Check(case, name, Limit(**limit), [each.get(name) for each in by_seed])

    def _figures(self, run, case):
        if not run.file.exists():
            return {}
        own_run = "CASE" in self.command + self.makes
        figures = figures_of(json.loads(run.file.read_text()))
        return {name: x for (defense, name), x in figures.items() if own_run or defense == case}


def all_rows():
    listed = tomllib.loads(Path(__file__).with_name("rows.toml").read_text())
    return {name: Row(name, **settings) for name, settings in listed.items()}
