"""Turns a finished training and its attack into a run of the result."""

import hashlib
from dataclasses import replace

from fedlpl.attacks.property.priors import Record
from fedlpl.defenses.base import Privacy
from fedlpl.federation.client import Clients
from fedlpl.federation.rounds import Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger
from fedlpl.metrics.embedding import POINTS, in_two_dimensions
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.leakage import References
from fedlpl.results.simulation import Embedding, Naive, Run
from fedlpl.runtime.randomness import integer_seed, torch_rng
from fedlpl.training.step import Protocol


def score(
    scenario: Scenario, spec: str, clients: Clients, trained: Trained, scan: Challenger
) -> Run:
    protocol = clients.protocol
    held_out = scenario.labels.codes[scenario.split.held_out]
    accuracy = scan.accuracy(trained.curve[-1].accuracy)
    majority, utility = majority_and_utility(accuracy, held_out)
    privacy = _privacy(scenario, clients, trained)
    family = TESTS_PER_ATTRIBUTE * len(scenario.properties) * len(scenario.defenses)
    found = scan.score(References(family, utility, privacy.gain_bound))
    # An activation is made from the input alone, so what bounds any secret bounds the label too.
    caps_utility = privacy.gain_bound if protocol.share == "activations" else None
    return Run(
        defense=spec,
        settings=protocol.defense.model_dump(mode="json"),
        learning_rate=protocol.learning_rate,
        accuracy=accuracy,
        majority_accuracy=majority,
        utility_bits=utility,
        utility_bound_bits=caps_utility(len(scenario.labels.classes)) if caps_utility else None,
        model_sha256=hashlib.sha256(trained.weights.cpu().numpy().tobytes()).hexdigest(),
        updates_per_second=trained.updates_per_second,
        guarantees=list(privacy.guarantees),
        unprotected=list(privacy.unprotected),
        bound_covers=privacy.bound_covers,
        leakage=found.leakage,
        unscored=[*scenario.unscored, *found.unscored],
        witness=found.witness,
        timelines=found.timelines,
        rankings=found.rankings,
        learning_curve=trained.curve,
    )


def _privacy(scenario: Scenario, clients: Clients, trained: Trained) -> Privacy:
    """The defense's own account, with all else that this kind of study sends."""
    plan, releases = scenario.plan, clients.releases
    activations = plan.share == "activations"
    if plan.split:
        plan = replace(plan, counted_releases=clients.schedule.most_uses(plan.rounds))
    elif releases:
        sent = 1 if activations else plan.turns + max(map(len, releases.rows))
        plan = replace(plan, counted_releases=sent)
    privacy = clients.protocol.defense.privacy(plan, trained.states)
    unprotected = list(privacy.unprotected)
    if isinstance(scenario.game, Record) and privacy.gain_bound is None:
        unprotected.append("activations" if activations else "single-record gradients")
    if activations:
        unprotected.append("labels")
        if not any(guarantee.neighbors == "add-remove" for guarantee in privacy.guarantees):
            unprotected.append("encoder weights and gradients")
    if erased := clients.protocol.defense.erased:
        unprotected.append(f"each client's moments of its activations, by {' and '.join(erased)}")
    if len(trained.statistics):
        unprotected.append("BatchNorm statistics")
    return replace(privacy, unprotected=unprotected)


def with_extras(
    run: Run,
    scenario: Scenario,
    protocol: Protocol,
    trained: Trained,
    scan: Challenger,
    naive: Challenger,
) -> Run:
    picture = _embedding(scenario, protocol, trained, scan)
    return run.model_copy(update={"naive": _naive(run, naive), "embedding": picture})


def _naive(run: Run, scan: Challenger) -> list[Naive]:
    leakage = scan.score(References(1, run.utility_bits, None)).leakage or run.leakage
    return [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leakage]


def _embedding(
    scenario: Scenario, protocol: Protocol, trained: Trained, scan: Challenger
) -> Embedding | None:
    """Of what was sent; or, where that is gradients, of the trained model's own features."""
    if not scenario.properties:
        return None
    if (sent := scan.representation()) is None:
        rows = scenario.at_most_records(scenario.split.held_out)[:POINTS]
        network = protocol.network(scenario.device)
        network.load(trained.weights, trained.statistics)
        network.draw_from(torch_rng(scenario.study.seed, "embedding", device=scenario.device))
        with network.predicting():
            features = network.encode(scenario.records.take(rows, scenario.device))[0]
        sent = features.flatten(1).cpu().numpy(), rows
    about = scenario.properties[0]
    return Embedding(
        points=in_two_dimensions(sent[0], integer_seed(scenario.study.seed, "embedding")),
        labels=scenario.labels.codes[sent[1]].tolist(),
        property=about.rule,
        secrets=about.codes[sent[1]].tolist(),
    )
