"""LEACE (Belrose et al.): the smallest affine edit that leaves no linear trace of an attribute."""

from collections.abc import Iterator

from fedlpl.defenses.base import Hiding, Role
from fedlpl.defenses.plan import Plan

_WIDEST = 4096  # the second moments of as many numbers take 134 MB


class Leace(Hiding):
    """An eraser of an attribute's linear trace.

    Fitted after training, on moments that the clients send; applied to every activation.
    """

    role = Role.ERASING

    def problems(self, plan: Plan) -> Iterator[str]:
        if not plan.sharing.activations or plan.sharing.split:
            yield (
                "leace is fitted after training, and does nothing for what is sent before; "
                "use --share activations with --setting inference, or censor with maxent"
            )
        elif plan.message_size > _WIDEST:
            yield (
                f"leace needs the covariance of the layer's {plan.message_size:,} numbers, and "
                f"takes at most {_WIDEST:,}; choose a narrower --layer"
            )
