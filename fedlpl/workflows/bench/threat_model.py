"""What a benchmark's attacker sees and knows, in words."""

from collections.abc import Sequence

from fedlpl.federation.scenario import Scenario
from fedlpl.results.benchmark import Condition


def threat_model(
    conditions: Sequence[Condition], scenarios: Sequence[Scenario], of_the_run: bool = False
) -> list[str]:
    """Return its sentences. `of_the_run` says that some game was about the whole run."""
    lines = [
        "The attacker is the server. In each trial it gets one message that a Flower client sent "
        "after its defense, or under secure aggregation the sum of all the clients' messages.",
        "It knows the model, the encoding of its inputs, the batch size, the learning rate and the "
        "defense. It is not told the clients' noise, their private layers, or a batch's labels "
        "(but for the property attack, which is scored beyond them).",
    ]
    for scenario in scenarios:
        lines.append(
            f"Of {scenario.dataset.name} it has {len(scenario.split.attacker):,} records of its "
            "own, none of them a client's. The blind guesses have the same."
        )
    if any(condition.server == "malicious" for condition in conditions):
        lines.append(
            "A malicious server also chooses the weights (trap-weights) or adds a layer (imprint), "
            "and the client does not check. Those results are listed apart."
        )
    if of_the_run:
        lines.append("In a game about the whole run, it gets every round of an ordinary training.")
    return list(dict.fromkeys(lines))
