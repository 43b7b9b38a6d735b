"""Chooses, by their forecasts, the configurations of a comparison that are worth measuring."""

from collections.abc import Mapping

from fedlpl.results.simulation import Forecast, ForecastLeak

_NEAR = 0.05  # bits; forecasts share their shadows' batches, so differences are this good
_ROOM = 0.1  # bits, by which a forecast may overstate a leak


def leaks_as_much(one: ForecastLeak, other: ForecastLeak) -> bool:
    """Say whether the one hides no secret clearly better than the other, in a single message."""
    return all(gain > other.gain_bits[rule] - _NEAR for rule, gain in one.gain_bits.items())


def beaten(forecasts: Mapping[str, Forecast], chance: float) -> dict[str, str]:
    """Return those that are not near the frontier, each with one that is and that beats it.

    It has a model as good, to within `chance`, and leaks no more. The undefended baseline is
    always kept.
    """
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
    # A whole run passes only by a proof or by its computed leak, which is for a worse case than
    # the one that is forecast. And no yes-or-no secret can gain more than a bit.
    run = forecast.run_gain_bits, forecast.run_gain_bound_bits, 1.0
    return all(
        most is None or any(bits is not None and bits <= most for bits in figures)
        for most, figures in ((limit, message), (run_limit, run))
    )
