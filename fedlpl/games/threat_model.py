"""The threat model, in words that are stored with the result."""

from collections.abc import Iterator

from fedlpl.common.words import counted
from fedlpl.config.fields import flag
from fedlpl.config.parts import RecipeSettings
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Game


def threat_model(scenario: Scenario, game: Game, whole_run: Game) -> list[str]:
    if not (scenario.properties or scenario.probed):
        return [_traffic(scenario), *_recipe(scenario), "No attack was run."]
    one = (
        game.threat_model(scenario)
        if scenario.properties
        else knowledge_in_words(scenario, "batch's task labels", True)
    )
    training = _traffic(scenario), *_recipe(scenario)
    return [*training, *_observer(scenario), *whole_run.threat_model(scenario), *one]


def any_hides_messages(scenario: Scenario) -> bool:
    return any(each.at_server.hides_single_messages for each in scenario.defenses.values())


def _traffic(scenario: Scenario) -> str:
    plan, layer = scenario.plan, scenario.study.layer
    steps = counted(plan.epochs, "local epoch") if plan.epochs else f"{plan.steps} local steps"
    sent = plan.sharing.traffic(plan.batch_size, steps, layer)
    training = f"In each of {plan.rounds:,} rounds, each of {plan.clients:,} clients sends {sent}."
    if plan.mean_senders not in (None, plan.clients):
        training = f"{_attendance(scenario)} Each that takes part sends {sent}."
    if scenario.releases is None:
        return training
    released = f"activation at layer {layer}" if plan.sharing.activations else "own gradient"
    return f"{training} After training, they send each new record's {released}, once."


def _recipe(scenario: Scenario) -> Iterator[str]:
    study, plan = scenario.study, scenario.plan
    chosen = study.model_dump(
        mode="json", include=set(RecipeSettings.model_fields), exclude_defaults=True
    )
    if chosen := {name: value for name, value in chosen.items() if name != "metric"}:
        flags = " ".join(
            f"{flag(name)} {','.join(value) if isinstance(value, list) else value}"
            for name, value in chosen.items()
        )
        yield f"The training follows {flags}. The attacker knows that, and imitates it."
    if study.keep_local:
        yield "It never sees a client's local layers, and trains its own in their place."
    for spec, defense in scenario.defenses.items():
        if defense.optimizer and not study.optimizer:
            yield f"Under {spec}, the optimizer is {defense.optimizer}."
        for words in dict.fromkeys(each for link in defense.links for each in link.in_words()):
            yield f"Under {spec}, {words}."
        if rules := defense.calibrated(plan).at_server.turn_rules():
            yield (
                f"Under {spec}, clients take turns, so that none has more than {rules.most:,}, and "
                f"a round with under {rules.fewest:,} honest clients is abandoned."
            )


def _attendance(scenario: Scenario) -> str:
    plan, study = scenario.plan, scenario.study
    dropping = f", and each drops out with chance {study.drop_out:g}" if study.drop_out else ""
    return (
        f"In each of {plan.rounds:,} rounds, {study.sampled:,} of {plan.clients:,} clients are "
        f"asked{dropping}: {plan.mean_senders:,.1f} took part on average, and none in more than "
        f"{plan.turns:,} rounds."
    )


def _observer(scenario: Scenario) -> Iterator[str]:
    study = scenario.study
    if study.observer == "participant":
        yield "The attacker is client 0. It sees only the global model, round after round."
    else:
        yield "The attacker is the server, which follows the protocol but studies what it gets."
        if any_hides_messages(scenario):
            yield "Under secure aggregation it gets only the sum of the clients' messages."
    if study.active is not None:
        yield (
            f"The attacker is active: client 0 spends {study.active:.0%} of its loss on teaching "
            "the shared model the secrets, and sends its messages undefended."
        )


def knowledge_in_words(scenario: Scenario, each: str, pooled: bool) -> Iterator[str]:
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
    where = "the population" if pooled else "each client's data"
    yield (
        f"It is also told each {each}, and how labels and secrets go together in {where}. The "
        "label-only attacker makes the best guess from that alone; a leak is only what the "
        "message adds."
    )
