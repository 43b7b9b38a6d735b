"""Central DP: the server clips and noises what it has already seen. Here for comparison."""

import math
from collections.abc import Iterator, Sequence

from fedlpl.defenses.base import Delta, Epsilon, Norm, ServerDefense, ServerNoise, unequal_weights
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.proofs import Privacy, guarantee, proof_of_sums
from fedlpl.defenses.turn import State
from fedlpl.theory import gaussian


class CentralDp(ServerDefense):
    """Flower's server-side fixed clipping; `epsilon` is for one client over the whole run."""

    usual_strengths = "epsilon=32/8/2"
    gaussian = True

    epsilon: Epsilon = 8.0
    delta: Delta = 1e-5
    clip: Norm = 0.1

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.sharing.activations:
            yield "it noises an average, and activations are not averaged; use ldp instead"
        yield from unequal_weights(plan)

    def server_noise(self, plan: Plan) -> ServerNoise:
        # Who takes part is public, so a neighbor has other data in one client's place. That moves
        # the sum by up to twice the clipping norm, in each of that client's rounds.
        each_round = gaussian.separation_for(self.epsilon, self.delta) / math.sqrt(plan.turns)
        return ServerNoise(self.clip, multiplier=2 / each_round, clients=plan.clients)

    def privacy(self, plan: Plan, states: Sequence[State]) -> Privacy:
        stated = guarantee("client", self.epsilon, self.delta, binds_server=False)
        proof = proof_of_sums(stated, each_round=2 / self.server_noise(plan).multiplier)
        return Privacy([proof], [f"each client's raw {plan.sharing.share}"])
