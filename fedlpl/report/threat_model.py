"""The threat model, in words that are stored with the result."""

from fedlpl.data.games import Planted
from fedlpl.scenario import Scenario


def threat_model(scenario: Scenario) -> list[str]:
    plan, game = scenario.plan, scenario.game
    sent = (
        f"the gradient of one batch of {plan.batch_size} records"
        if plan.share == "gradients"
        else f"its weights after {plan.steps} local steps on batches of {plan.batch_size} records"
    )
    lines = [
        f"The server follows the protocol but studies what it gets. In each of {plan.rounds:,} "
        f"rounds, each of {plan.clients:,} clients sends it {sent}."
    ]
    if not scenario.properties:
        return [*lines, "No attack was run."]
    secret = (
        f"whether a batch was staged to hold {game.planted(plan.batch_size)} records with the "
        "property, or none. A fair coin decides, and the attacker is told which property is in play"
        if isinstance(game, Planted)
        else "whether an ordinary batch holds more of the property than the population does"
    )
    where = "the population" if scenario.iid else "each client's data"
    return [
        *lines,
        f"The secret is {secret}.",
        f"The server knows the model, the encoding of its inputs and the defense, but not the "
        f"clients' noise. It has {len(scenario.split.attacker):,} records of its own from the same "
        "population, none of them a client's.",
        f"It is also told the task labels in each batch, and how labels and properties go "
        f"together in {where}. The label-only attacker makes the best guess from that alone; a "
        "leak is only what the message adds.",
    ]
