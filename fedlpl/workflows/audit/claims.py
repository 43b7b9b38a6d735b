"""What a defense claims for one release."""

import math
from dataclasses import dataclass
from numbers import Real

from fedlpl.defenses.chain import Chain
from fedlpl.errors import InputError
from fedlpl.theory import gaussian

_DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class Claim:
    """The privacy that an audit tests.

    `separation` is set where the claim is a whole Gaussian curve, not only one point.

    Only if the noise is `known_gaussian` does a lower bound on the separation give one on epsilon.
    """

    epsilon: float
    delta: float
    separation: float | None
    known_gaussian: bool


def claim_of(chain: Chain, epsilon: float | None, delta: float | None) -> Claim:
    """Return the defense's own claim, except for whichever of `epsilon` and `delta` is given."""
    claiming = [link for link in chain.links if hasattr(link, "epsilon")]
    if len(claiming) > 1:
        raise InputError("several of its links claim an epsilon; audit each of them alone")
    defense = claiming[0] if claiming else chain.links[0]
    own_delta = _number("delta", getattr(defense, "delta", None), below=1)
    if delta is None:
        delta = _DEFAULT_DELTA if own_delta is None else own_delta
    if epsilon is None:
        epsilon = _number("epsilon", defense.claimed_epsilon, below=math.inf)
    if epsilon is None:
        raise InputError("it claims no epsilon; add --claim EPSILON to say what to test")
    has_curve = delta > 0 and bool(defense.gaussian)
    separation = gaussian.separation_for(epsilon, delta) if has_curve else None
    # Other links, or a user's subclass, keep the claim but perhaps not the shape of the noise.
    ours = len(chain.links) == 1 and defense.is_built_in
    return Claim(epsilon, delta, separation, has_curve and ours)


def _number(name: str, value: object, below: float) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        raise InputError(f"its {name} is {value!r}; make it a number from 0 to below {below}")
    return float(value)
