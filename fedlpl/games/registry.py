"""The registry of games, and the reader of `--game`."""

from collections.abc import Iterable

from fedlpl.config.study import Study
from fedlpl.errors import GameError
from fedlpl.games.base import Game
from fedlpl.games.batches import Holders, Matched, Natural, Planted
from fedlpl.games.labels import LabelCounts
from fedlpl.games.membership import MembershipGame
from fedlpl.games.over_rounds import RunMembership, RunReconstruction
from fedlpl.games.reconstruction import Reconstruction
from fedlpl.games.recorded import RecordedHolders
from fedlpl.games.records import Record
from fedlpl.games.whole_run import WholeRunGame

GAMES: dict[str, type[Game]] = {
    game.name: game
    for game in (
        *(Planted, Matched, Natural, Holders, Record, WholeRunGame),
        *(Reconstruction, LabelCounts, MembershipGame, RecordedHolders),
        *(RunMembership, RunReconstruction),
    )
}


def game_spec(study: Study) -> str:
    """Return the study's game. Over a span, the labels alone would give a planted secret away."""
    lasting = study.span > 1 and study.sharing.game == Planted.name
    return study.game or (Matched.name if lasting else study.sharing.game)


def kind_of(study: Study) -> type[Game]:
    """Return the class of the study's game. For an unknown one, `parse_game` has the message."""
    kind = GAMES.get(game_spec(study).partition(":")[0], Game)
    return kind if kind.usage else Game


def parse_game(study: Study) -> Game:
    spec, kind = game_spec(study), kind_of(study)
    _, colon, argument = spec.partition(":")
    size = None if study.sensitive in ((), ("none",)) else study.batch_size
    if kind.usage and (game := kind.parse(argument if colon else None, size)):
        return game
    raise GameError(f"--game is {spec!r}; choose {usages(GAMES.values())}")


def usages(games: Iterable[type[Game]]) -> str:
    """
    >>> usages([Planted, Natural])
    'planted, planted:SHARE or natural'
    """
    *others, last = (usage for game in games for usage in game.usage)
    return f"{', '.join(others)} or {last}"


def game_played_by(goal: str) -> type[Game]:
    """Return the first of the games that ask what an attack finds."""
    return next(game for game in GAMES.values() if game.asks == goal)
