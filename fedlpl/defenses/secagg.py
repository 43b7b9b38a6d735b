"""Secure aggregation, as an ideal functionality: the server gets the sum and nothing else."""

from collections.abc import Iterator

from fedlpl.defenses.base import ServerDefense
from fedlpl.defenses.plan import Plan


class SecureAggregation(ServerDefense):
    """The server sees only the sum of the clients' messages."""

    hides_single_messages = True

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.per_record:
            yield (
                f"--game {plan.game} needs to tell one sender's message from another's, which a "
                "sum cannot; share gradients or updates, with --game planted or natural"
            )
        elif plan.by_sender and plan.senders == plan.clients:
            yield (
                f"--game {plan.game} needs to tell one sender's message from another's, which sums "
                "of the same clients cannot; add --clients-per-round, or use --game planted"
            )
        if plan.senders < 2:
            flag = "--clients" if plan.clients < 2 else "--clients-per-round"
            yield f"the sum of one client is its message; raise {flag}"
