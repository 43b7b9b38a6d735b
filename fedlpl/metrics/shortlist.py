"""Chooses, by their forecasts, the configurations of a comparison that are worth measuring."""

from collections.abc import Iterable, Mapping

from fedlpl.results.simulation import Forecast

_NEAR = 0.05  # bits; forecasts share their shadows' batches, so differences are this good
_ROOM = 0.1  # bits, by which a forecast may overstate a leak


def leaks_as_much(one: Forecast, other: Forecast) -> bool:
    """Say whether the one hides nothing clearly better, in a message or over the whole run."""
    in_one = (gain > other.gain_bits[rule] - _NEAR for rule, gain in one.gain_bits.items())
    return all(in_one) and _of_the_run(one) > _of_the_run(other) - _NEAR


def _of_the_run(forecast: Forecast) -> float:
    """Where nothing is computed or proved, a whole run is taken to give its one bit away."""
    return min(
        x for x in (forecast.run_gain_bits, forecast.run_gain_bound_bits, 1) if x is not None
    )


def tell_apart(forecasts: Iterable[Forecast]) -> bool:
    """Say whether any shows a clear leak. If none does, their being alike means nothing."""
    return any(max(each.gain_bits.values()) > _NEAR + _ROOM for each in forecasts)


def beaten(forecasts: Mapping[str, Forecast], chance: float) -> dict[str, str]:
    """Return those that are not near the frontier, each with one that is and that beats it.

    It has a model as good, to within `chance`, and leaks no more. The undefended baseline is
    always kept.
    """
    if not tell_apart(forecasts.values()):
        return {}
    kept: list[Forecast] = []
    losers = {}
    for one in sorted(forecasts.values(), key=lambda x: (x.defense != "none", -x.merit)):
        rivals = (x for x in kept if x.merit >= one.merit - chance and leaks_as_much(one, x))
        if rival := next(rivals, None):
            losers[one.defense] = rival.defense
        else:
            kept.append(one)
    return losers


def may_pass(forecast: Forecast, limit: float | None, run_limit: float | None) -> bool:
    """Say whether a measurement might show it to be within these limits."""
    message = max(forecast.gain_bits.values()) - _ROOM, forecast.gain_bound_bits
    # A whole run passes only by a proof, or by a computed leak that is above the one forecast.
    within = limit is None or any(bits is not None and bits <= limit for bits in message)
    return within and (run_limit is None or _of_the_run(forecast) <= run_limit)
