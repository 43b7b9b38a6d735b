"""The registry of games."""

from collections.abc import Iterable

from fedlpl.core import Game
from fedlpl.games.batches import Matched, Natural, Planted
from fedlpl.games.messages import LabelCounts, MembershipGame, Reconstruction
from fedlpl.games.person import PersonAttribute, PersonLabel
from fedlpl.games.records import Record
from fedlpl.games.run_membership import RunMembership
from fedlpl.games.run_records import RunReconstruction
from fedlpl.games.sites import AbsentValues, LabelRates
from fedlpl.games.whole_run import Holders, Probes

GAMES: dict[str, type[Game]] = {
    game.name: game
    for game in (
        *(Planted, Matched, Natural, Holders, Record, Probes),
        *(Reconstruction, LabelCounts, MembershipGame, RunMembership, RunReconstruction),
        *(PersonAttribute, PersonLabel, LabelRates, AbsentValues),
    )
}


def usages(games: Iterable[type[Game]]) -> str:
    """Return the ways in which `--game` names these games.

    >>> usages([Planted, Natural])
    'planted, planted:SHARE or natural'
    """
    *others, last = (usage for game in games for usage in game.usage)
    return f"{', '.join(others)} or {last}"


def game_played_by(goal: str) -> type[Game]:
    """Return the first of the games that ask what an attack finds."""
    return next(game for game in GAMES.values() if game.asks == goal)
