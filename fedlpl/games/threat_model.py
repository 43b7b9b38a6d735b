"""The threat model, in words that are stored with the result."""

from collections.abc import Iterator

from fedlpl.attacks.property.priors import Holders, Planted, Record
from fedlpl.federation.scenario import Scenario


def threat_model(scenario: Scenario) -> list[str]:
    if not scenario.properties:
        return [_traffic(scenario), "No attack was run."]
    parts = _observer(scenario), _secret(scenario), _knowledge(scenario)
    return [_traffic(scenario), *(line for part in parts for line in part)]


def _traffic(scenario: Scenario) -> str:
    plan, layer = scenario.plan, scenario.study.layer
    batch = f"{plan.batch_size} records"
    if plan.split:
        sent = (
            f"the labels of {batch} and their activations at layer {layer}. It gets the gradient "
            "at that layer back, and sends the gradient of its own layers"
        )
    elif plan.share == "updates":
        sent = f"its weights after {plan.steps} local steps on batches of {batch}"
    else:
        sent = f"the gradient of one batch of {batch}"
    training = f"In each of {plan.rounds:,} rounds, each of {plan.clients:,} clients sends {sent}."
    if plan.mean_senders not in (None, plan.clients):
        training = f"{_attendance(scenario)} Each that takes part sends {sent}."
    if scenario.releases is None:
        return training
    released = f"activation at layer {layer}" if plan.share == "activations" else "own gradient"
    return f"{training} After training, they send each new record's {released}, once."


def _attendance(scenario: Scenario) -> str:
    plan, study = scenario.plan, scenario.study
    sampled = study.clients_per_round or plan.clients
    dropping = f", and each drops out with chance {study.drop_out:g}" if study.drop_out else ""
    return (
        f"In each of {plan.rounds:,} rounds, {sampled:,} of {plan.clients:,} clients are "
        f"asked{dropping}: {plan.mean_senders:,.1f} took part on average, and none in more than "
        f"{plan.turns:,} rounds."
    )


def _observer(scenario: Scenario) -> Iterator[str]:
    study = scenario.study
    if study.observer == "participant":
        yield "The attacker is client 0. It sees only the global model, round after round."
    else:
        yield "The attacker is the server, which follows the protocol but studies what it gets."
        if any(defense.hides_single_messages for defense in scenario.defenses.values()):
            yield "Under secure aggregation it gets only the sum of the clients' messages."
    if study.active is not None:
        yield (
            f"The attacker is active: client 0 spends {study.active:.0%} of its loss on teaching "
            "the shared model the secrets, and sends its messages undefended."
        )


def _secret(scenario: Scenario) -> Iterator[str]:
    game, study = scenario.game, scenario.study
    if isinstance(game, Record):
        yield "The secret is one record's attribute, to be guessed from that record's own message."
    elif isinstance(game, Holders):
        yield "The secret is whether a client holds more of the property than the population does."
    elif isinstance(game, Planted):
        yield (
            f"The secret is whether a batch was staged to hold {game.planted(study.batch_size)} "
            "records with the property, or none. A fair coin decides, and the attacker is told "
            "which property is in play."
        )
    else:
        yield "The secret is whether an ordinary batch holds more of the property than is usual."
    if study.span > 1:
        yield f"A secret lasts for {study.span} rounds, and the attacker combines their evidence."
    if window := scenario.window:
        yield f"One client has the property in rounds {window[0]} to {window[-1]}, and no others."


def _knowledge(scenario: Scenario) -> Iterator[str]:
    overlap = "none of them a client's"
    if scenario.dataset.person is not None:
        by_row = not scenario.by_person
        overlap = "other records of the clients' people" if by_row else "of other people"
        overlap = f"which may be {overlap}" if by_row else f"all {overlap}"
    yield (
        "The attacker knows the model, the encoding of its inputs and the defense, but not the "
        f"clients' noise. It has {len(scenario.split.attacker):,} records of its own from the same "
        f"population, {overlap}."
    )
    each = "record's task label" if isinstance(scenario.game, Record) else "batch's task labels"
    where = "the population" if scenario.pools_clients else "each client's data"
    yield (
        f"It is also told each {each}, and how labels and secrets go together in {where}. The "
        "label-only attacker makes the best guess from that alone; a leak is only what the "
        "message adds."
    )
