"""Reads a study's game and its secrets, and sorts out those that the data is too scarce for."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

from fedlpl.config.study import Study
from fedlpl.core import Game, Truth
from fedlpl.data.dataset import Dataset
from fedlpl.data.properties import Property
from fedlpl.errors import GameError
from fedlpl.games.batches import Matched, Planted
from fedlpl.games.registry import GAMES, usages
from fedlpl.games.whole_run import Probes
from fedlpl.preparation.prepared import PreparedStudy, read_column
from fedlpl.preparation.problems import Problems
from fedlpl.results.finding import Topic
from fedlpl.results.simulation import Unscored

_VERY_FEW_ROWS = 300

G = TypeVar("G", bound=Game)


def game_spec(study: Study) -> str:
    """Return the study's game. Over a span, the labels alone would give a planted secret away."""
    lasting = study.span > 1 and study.sharing.game == Planted.name
    return study.game or (Matched.name if lasting else study.sharing.game)


def kind_of(study: Study) -> type[Game]:
    """Return the class of the study's game. For an unknown one, `parse_game` has the message."""
    kind = GAMES.get(game_spec(study).partition(":")[0], Game)
    return kind if kind.usage else Game


def parse_game(study: Study) -> Game:
    """Return the game that the study names, as yet with no secrets."""
    spec, kind = game_spec(study), kind_of(study)
    _, colon, argument = spec.partition(":")
    size = None if study.sensitive in ((), ("none",)) else study.batch_size
    if kind.usage and (game := kind.parse(argument if colon else None, size)):
        return game
    raise GameError(f"--game is {spec!r}; choose {usages(GAMES.values())}")


def read_secrets(study: Study, dataset: Dataset, game: Game, problems: Problems) -> list[Property]:
    """Return the secrets in `--sensitive`, as this game reads them."""
    parsed = problems.each(partial(game.read_secrets, dataset=dataset), study.sensitive)
    problems.add(
        f"--sensitive {spec} is the task's label, which leaks are measured beyond; "
        "choose another attribute"
        for spec, secrets in parsed.items()
        if set(secrets[0].columns) <= set(study.task or ())
    )
    return list({secret.rule: secret for each in parsed.values() for secret in each}.values())


def with_game(
    prepared: PreparedStudy, secrets: list[Property], window: range | None, problems: Problems
) -> PreparedStudy:
    """Give the game that `--game` names its settings and its secrets."""
    study, dataset, truth = prepared.study, prepared.data.dataset, prepared.truth
    columns = partial(read_column, dataset)
    similar = (
        each for defense in prepared.defenses.values() for each in defense.groupings(columns)
    )
    settings: dict[str, Any] = {
        "span": study.span,
        "window": window,
        "active": study.active,
        "witness": study.witness == "search",
        "groupings": list({(each.rule, each.name): each for each in similar}.values()),
    }
    taken = {
        each.name: settings[each.name] for each in fields(prepared.game) if each.name in settings
    }
    game = _playing_for(replace(prepared.game, **taken), secrets, truth, "secret")
    if study.window and not (game.secrets or game.unscored):
        problems.add(["--window needs a client for each property; change --clients or --sensitive"])
    problems.add(game.problems(truth, prepared.plan, prepared.observer))
    return replace(prepared, game=game)


def with_probes(
    prepared: PreparedStudy, secrets: list[Property], problems: Problems
) -> PreparedStudy:
    """Add the game on the whole run. It is a fault if neither game can play for any secret."""
    study, game, rows = prepared.study, prepared.game, len(prepared.data.dataset)
    probes = Probes(probes=study.probes)
    if study.probes:
        probes = _playing_for(probes, secrets, prepared.truth, "make-up")
    if not game.secrets and (not probes.secrets or study.active or study.window):
        few = f", or add rows: {rows} are very few" if rows < _VERY_FEW_ROWS else ""
        faults = (f"--sensitive {entry.property}: {entry.reason}{few}" for entry in game.unscored)
        problems.add(faults, GameError)
    return replace(prepared, probes=probes)


def secret_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Warn, before any training, of what will not be scored."""
    game = prepared.game
    for entry in game.unscored:
        yield f"{entry.property} will not be scored in the {game.name} game: {entry.reason}"
    for entry in prepared.probes.unscored:
        yield f"{entry.property} will not be scored for the whole run: {entry.reason}"
    if game.secrets:
        yield from game.notices(prepared.truth, prepared.plan, prepared.observer)


def _playing_for(game: G, secrets: Sequence[Property], truth: Truth, risk: Topic) -> G:
    unscored = [
        Unscored(risk=risk, attribute=about.attribute, about=about.rule, inconclusive_reason=reason)
        for about in secrets
        if about.values == 2 and (reason := game.shortage(truth, about.holds))
    ]
    scarce = {entry.property for entry in unscored}
    playable = [about for about in secrets if about.rule not in scarce]
    return replace(game, secrets=playable, unscored=unscored)
