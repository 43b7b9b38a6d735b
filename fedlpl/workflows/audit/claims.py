"""What a defense claims for one release."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from fedlpl.defenses.base import Defense
from fedlpl.defenses.central_dp import CentralDp
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.ldp import GaussianLdp
from fedlpl.errors import InputError
from fedlpl.federation.flower_dp import FlowerLdp
from fedlpl.theory import gaussian

_DEFAULT_DELTA = 1e-5
_GAUSSIAN = (GaussianLdp, DpSgd, CentralDp, FlowerLdp)


@dataclass(frozen=True)
class Claim:
    """`separation` is set where the claim is a whole Gaussian curve, not only one point.

    Only if the noise is `known_gaussian` does a lower bound on the separation give one on epsilon.
    """

    epsilon: float
    delta: float
    separation: float | None
    known_gaussian: bool


def claim_of(defense: Defense, epsilon: float | None, delta: float | None) -> Claim:
    """The defense's own, except for whichever of `epsilon` and `delta` is given."""
    if isinstance(defense, Chain):
        claiming = [link for link in defense.links if hasattr(link, "epsilon")]
        if len(claiming) > 1:
            raise InputError("several of its links claim an epsilon; audit each of them alone")
        if claiming:  # the other links keep its claim, but not the shape of its noise
            return replace(claim_of(claiming[0], epsilon, delta), known_gaussian=False)
    own_delta = _number(defense, "delta", below=1)
    if delta is None:
        delta = _DEFAULT_DELTA if own_delta is None else own_delta
    if epsilon is None:
        epsilon = _number(defense, "epsilon", below=math.inf)
    if epsilon is None and isinstance(defense, DpSgd):
        epsilon = gaussian.epsilon_at(defense.delta, 1 / defense.noise)
    if epsilon is None:
        raise InputError("it claims no epsilon; add --claim EPSILON to say what to test")
    has_curve = delta > 0 and (
        isinstance(defense, _GAUSSIAN) or getattr(defense, "gaussian", False)
    )
    separation = gaussian.separation_for(epsilon, delta) if has_curve else None
    # A subclass inherits the claim, but may have replaced the noise.
    return Claim(epsilon, delta, separation, bool(has_curve) and type(defense) in _GAUSSIAN)


def _number(defense: Defense, name: str, below: float) -> float | None:
    value = getattr(defense, name, None)
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise InputError(f"its {name} is {value!r}; make it a number from 0 to below {below}")
    return float(value)
