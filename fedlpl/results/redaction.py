"""Takes out of a run all that tells of single rows of the user's own data."""

from typing import TypeVar

from fedlpl.results.simulation import Leakage, Run, WholeRun, Witness

L = TypeVar("L", bound=Leakage)

# Their truth is a row's own secret or a batch's, and the seed says which rows those were.
_GAMES_ON_ROWS = ("record", "natural")


def without_records(run: Run, clients_are_people: bool) -> Run:
    """Where a client is one person or a few, what is said of a client is said of them."""
    games = (*_GAMES_ON_ROWS, "holders") if clients_are_people else _GAMES_ON_ROWS

    def cleared(leak: L) -> L:
        if isinstance(leak, WholeRun) and clients_are_people:
            return leak.model_copy(update={"shares": []})
        return leak.model_copy(update={"by_trial": None}) if leak.game in games else leak

    def lists(leakage: list[Leakage], whole_run: list[WholeRun]) -> dict[str, object]:
        return {"leakage": [*map(cleared, leakage)], "whole_run": [*map(cleared, whole_run)]}

    changes = lists(run.leakage, run.whole_run) | {"embedding": None}
    if own := run.own_attack:
        changes["own_attack"] = own.model_copy(update=lists(own.leakage, own.whole_run))
    if run.witness:
        changes["witness"] = _without_values(run.witness)
    if clients_are_people:
        changes |= {"rankings": [], "client_metrics": []}
    return run.model_copy(update=changes)


def _without_values(witness: Witness) -> Witness:
    """Its rule compares columns that nobody asked about with values from the rows."""
    if (leak := witness.leakage) is None:
        return witness
    named = {"about": f"a rule on {leak.attribute}", "by_trial": None}
    return witness.model_copy(update={"leakage": leak.model_copy(update=named)})
