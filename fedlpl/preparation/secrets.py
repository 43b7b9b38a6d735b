"""Reads a study's secrets, and sorts out those that its data is too scarce to play for."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property
from fedlpl.errors import GameError
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Game
from fedlpl.games.whole_run import WholeRunGame
from fedlpl.preparation.problems import Problems
from fedlpl.results.simulation import Unscored

_VERY_FEW_ROWS = 300


def read_secrets(study: Study, dataset: Dataset, game: Game, problems: Problems) -> list[Property]:
    parsed = problems.each(partial(game.secrets, dataset=dataset), study.sensitive)
    problems.add(
        f"--sensitive {spec} is the task's label, which leaks are measured beyond; "
        "choose another attribute"
        for spec, secrets in parsed.items()
        if set(secrets[0].columns) <= set(study.task or ())
    )
    return list({secret.rule: secret for each in parsed.values() for secret in each}.values())


def playable(scenario: Scenario, game: Game, problems: Problems) -> Scenario:
    """Return the scenario with the secrets of both games. It is a fault if neither has any."""
    study, whole = scenario.study, WholeRunGame()
    properties, unscored = _sorted(scenario, game, scenario.properties)
    wanted = read_secrets(study, scenario.dataset, whole, Problems()) if study.probes else []
    probed, unprobed = _sorted(scenario, whole, wanted)
    if not properties and (not probed or study.active or study.window):
        rows = len(scenario.dataset)
        few = f", or add rows: {rows} are very few" * (rows < _VERY_FEW_ROWS)
        problems.add((f"--sensitive {x.property}: {x.reason}{few}" for x in unscored), GameError)
    return replace(
        scenario, properties=properties, unscored=unscored, probed=probed, unprobed=unprobed
    )


def secret_notices(scenario: Scenario, game: Game) -> Iterator[str]:
    """Warn, before any training, of what will not be scored."""
    for entry in scenario.unscored:
        yield f"{entry.property} will not be scored in the {game.name} game: {entry.reason}"
    for entry in scenario.unprobed:
        yield f"{entry.property} will not be scored for the whole run: {entry.reason}"
    if scenario.properties:
        yield from game.notices(scenario)


def _sorted(
    scenario: Scenario, game: Game, secrets: list[Property]
) -> tuple[list[Property], list[Unscored]]:
    unscored = [
        Unscored(attribute=about.attribute, about=about.rule, inconclusive_reason=reason)
        for about in secrets
        if about.values == 2 and (reason := game.shortage(scenario, about.holds))
    ]
    scarce = {entry.property for entry in unscored}
    return [about for about in secrets if about.rule not in scarce], unscored
