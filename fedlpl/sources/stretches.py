"""Stretches of rounds, for each of which made-up clients answer only once.

A probe holds a few hundred records, so some dozens of batches show all that it has. What its other
messages add is that their noise averages out. So it answers a stretch with one batch, and with the
mean of as many draws of the noise as the stretch has rounds. That is what the server would have if
it sent that batch at the same weights in each of them, so any proof about its messages covers it.
"""

from fedlpl.attacks.threat_model import Knowledge

# The rounds that went before a stretch are so many times its length, up to a share of the run.
_GROWTH, _FEWEST = 4, 24


def can_stretch(known: Knowledge, stacked: bool) -> bool:
    """Say whether a client's turns differ only in their batches, and in noise that comes last."""
    protocol, plan, defense = known.protocol, known.plan, known.protocol.defense
    if not known.skips or known.observer.sees_sums:  # the others in a sum change with the round
        return False
    if protocol.state_shapes_messages or not defense.is_built_in:
        return False
    if defense.on_loss or (plan.sharing.split and defense.on_message):  # noise within a step
        return False
    if not known.is_noised(activations=False):
        return True
    one_step = plan.steps == 1 and not (plan.epochs or protocol.recipe.optimizer)
    one_link = len(defense.on_message) + bool(defense.on_gradient) == 1
    return stacked and one_step and one_link and not plan.sharing.activations


def last_rounds(rounds: int, turns: int, effort: float) -> list[int]:
    """Return each stretch's last round, for clients that have so many turns in so many rounds.

    They grow as the model settles, and are single rounds where clients have few turns.

    >>> last_rounds(100, 100, 1)[:14], len(last_rounds(100, 100, 1))
    ([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 18, 22, 26], 33)
    >>> last_rounds(100, 30, 1) == list(range(1, 101))
    True
    """
    ends = [1]
    while ends[-1] < rounds:
        length = min(ends[-1] / rounds / _GROWTH, 1 / _FEWEST) * turns / effort
        ends.append(min(ends[-1] + max(int(length + 1e-9), 1), rounds))
    return ends
