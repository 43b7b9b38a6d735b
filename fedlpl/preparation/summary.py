"""What a result says was studied: the settings, the data, the threat model and who took part."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from fedlpl.data.bins import classes_of
from fedlpl.data.dataset import FEW, Reading, is_numeric
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Game
from fedlpl.games.threat_model import threat_model
from fedlpl.games.whole_run import WholeRunGame
from fedlpl.preparation.sites import site_names
from fedlpl.results.simulation import ColumnReading, Data, Participation


def description(scenario: Scenario, game: Game) -> dict[str, Any]:
    """Return those fields of a result."""
    plan = scenario.plan
    asked = scenario.study.sampled * plan.rounds
    sent = round((plan.mean_senders or plan.clients) * plan.rounds)
    return {
        "version": version("fedlpl"),
        "command": scenario.command,
        "study": scenario.study.shown(),
        "data": data_summary(scenario),
        "threat_model": threat_model(scenario, game, WholeRunGame()),
        "participation": Participation(
            asked=asked, dropped_out=asked - sent, most_rounds=plan.turns
        ),
    }


def data_summary(scenario: Scenario) -> Data:
    dataset = scenario.dataset
    return Data(
        name=dataset.name,
        credit=dataset.credit,
        rows=len(dataset),
        attacker_rows=len(scenario.split.attacker),
        held_out_rows=len(scenario.split.held_out),
        client_rows=[len(rows) for rows in scenario.partitions],
        sites=list(site_names(scenario)),
        classes=list(scenario.labels.classes),
        notices=list(dataset.notices),
        columns=[
            ColumnReading(name=r.name, kind=r.kind, role=_role(r, scenario), detail=r.detail)
            for r in dataset.readings
        ],
        bins=dict(_bins(scenario)),
    )


def _role(reading: Reading, scenario: Scenario) -> str:
    name = reading.name
    if reading.dropped:
        return "input" if reading.is_the_input else "dropped"
    roles = {
        "task": name in scenario.dataset.sources(scenario.study.task or ()),
        "group": name == scenario.dataset.person,
        "input": name in scenario.inputs,
        "secret": any(name in about.columns for about in (*scenario.properties, *scenario.probed)),
    }
    return ", ".join(role for role, holds in roles.items() if holds) or "withheld"


def _bins(scenario: Scenario) -> Iterator[tuple[str, list[str]]]:
    """A yes-or-no secret shows its cut in its rule."""
    dataset = scenario.dataset
    many_valued = (about.rule for about in scenario.properties if about.values > 2)
    for name in (*(scenario.study.task or ()), *many_valued):
        column, cuts = dataset.table[name], dataset.bins.get(name, ())
        if is_numeric(column) and (cuts or column.nunique() > FEW):
            yield name, [*classes_of(column, cuts).cat.categories, *["missing"] * column.hasnans]
