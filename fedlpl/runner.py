"""One defense's run: train the federation, let the attacker watch, and score it."""

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedlpl.attacks.active import PropertyHead
from fedlpl.data.games import Record
from fedlpl.defenses.base import Defense, NoDefense, Privacy
from fedlpl.federation.client import Clients, Rogue
from fedlpl.federation.rounds import Trained, train
from fedlpl.measure.embedding import POINTS, in_two_dimensions
from fedlpl.measure.gain import TESTS_PER_ATTRIBUTE
from fedlpl.measure.leakage import Yardsticks
from fedlpl.models.catalog import MODELS, cut_width
from fedlpl.models.network import seeded
from fedlpl.models.random_layers import RandomLayer
from fedlpl.randomness import integer_seed, torch_rng
from fedlpl.result import Embedding, Naive, Run
from fedlpl.scans.base import Scan
from fedlpl.scans.batches import BatchScan
from fedlpl.scans.records import RecordScan
from fedlpl.scenario import Scenario, own_client
from fedlpl.scheduling import Background, Workers
from fedlpl.step import Protocol
from fedlpl.trace.observers import Observer
from fedlpl.trace.truth import Schedule
from fedlpl.trace.view import RoundView, View

_BACKLOG_VALUES = 2**24  # of messages waiting for the attacker: 64 MB
_TOLERATED_DRIFT = 0.15  # how far noise alone may move each weight over the whole run
_TOLERATED_RELATIVE_NOISE = 2.0  # its length in the clients' average, over the gradient's


@dataclass(frozen=True)
class Engine:
    """Clients run on the `workers`, while the `attacker` keeps up in the background."""

    workers: Workers
    attacker: Background


def start_run(
    scenario: Scenario,
    spec: str,
    engine: Engine,
    round_done: Callable[[int], None],
    extras: bool = False,
) -> Future[Run]:
    """Returns when training ends; the attacker may still be at work.

    `extras` adds the naive attacker's scores and a picture of the representation.
    """
    plan = scenario.plan
    defense = scenario.defenses[spec].calibrated(plan)
    rate = learning_rate(scenario, defense)
    scenario, protocol = scenario.under(defense, rate)
    observer = _observer(scenario, defense)
    schedule = scenario.schedule(defense.poisson_batches, one_victim=observer.sees_sums)
    scan = _scan(scenario, protocol, schedule, observer)
    naive = Scan()
    if extras and _changes_shadows(protocol):
        _, plain = scenario.under(NoDefense(), rate)
        naive = _scan(scenario, plain, schedule, observer)
    backlog = max(1, _BACKLOG_VALUES // (plan.clients * plan.message_size))

    def observe(view: View) -> None:
        for each in (scan, naive):
            if each.wants(view):
                engine.attacker.submit(partial(each.observe, view), backlog)
        if isinstance(view, RoundView):
            round_done(view.number)

    rogue = _rogue(scenario, protocol, schedule)
    clients = Clients(
        protocol, scenario.records, schedule, scenario.device, scenario.releases, rogue
    )
    held_out = scenario.records.subset(scenario.split.held_out)
    noise = defense.server_noise(plan)
    trained = train(clients, plan.rounds, held_out, engine.workers, observe, noise)

    def finish() -> Run:
        run = _score(scenario, spec, clients, trained, scan)
        if not extras:
            return run
        picture = _embedding(scenario, protocol, trained, scan)
        return run.model_copy(update={"naive": _naive(run, naive), "embedding": picture})

    return engine.attacker.submit(finish, backlog)


def learning_rate(scenario: Scenario, defense: Defense) -> float:
    """A step that suits plain gradients lets heavy noise wreck the model, which flatters no one."""
    if scenario.study.learning_rate is not None:
        return scenario.study.learning_rate
    plan, usual = scenario.plan, MODELS[str(scenario.study.model)]
    if plan.share != "activations":
        # Noise that grows with the gradient feeds on itself, and ends in divergence.
        relative = math.sqrt(defense.relative_variance(plan) / plan.clients)
        usual /= max(1.0, relative / _TOLERATED_RELATIVE_NOISE)
    drift = defense.gradient_noise(plan) * math.sqrt(plan.rounds / plan.clients)
    if noise := defense.server_noise(plan):
        drift += noise.multiplier * noise.clip / plan.clients * math.sqrt(plan.rounds)
    return min(usual, _TOLERATED_DRIFT / drift) if drift else usual


def _observer(scenario: Scenario, defense: Defense) -> Observer:
    own = own_client(scenario.study)
    if scenario.study.observer == "participant":
        return Observer("participant", own, defense.server_noise(scenario.plan))
    return Observer("aggregate" if defense.hides_single_messages else "server", own)


def _scan(scenario: Scenario, protocol: Protocol, schedule: Schedule, observer: Observer) -> Scan:
    if isinstance(scenario.game, Record):
        return RecordScan(scenario, protocol, schedule)
    return BatchScan(scenario, protocol, schedule, observer) if scenario.properties else Scan()


def _rogue(scenario: Scenario, protocol: Protocol, schedule: Schedule) -> Rogue | None:
    if (weight := scenario.study.active) is None:
        return None
    width = cut_width(scenario.model, scenario.cut, scenario.records.inputs.shape[1:])
    build = partial(PropertyHead, width, len(schedule.holds), weight)
    head = seeded(build, integer_seed(scenario.study.seed, "property head"))
    return Rogue(
        replace(protocol, defense=NoDefense(), objective=head), torch.from_numpy(schedule.holds.T)
    )


def _score(scenario: Scenario, spec: str, clients: Clients, trained: Trained, scan: Scan) -> Run:
    protocol = clients.protocol
    held_out = scenario.labels.codes[scenario.split.held_out]
    majority = int(np.bincount(held_out).max()) / len(held_out)
    accuracy = scan.accuracy(trained.curve[-1].accuracy)
    utility = math.log2(max(accuracy, 0.5 / len(held_out)) / majority)
    privacy = _privacy(scenario, clients, trained)
    family = TESTS_PER_ATTRIBUTE * len(scenario.properties) * len(scenario.defenses)
    found = scan.score(Yardsticks(family, utility, privacy.gain_bound))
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
        sent = 1 if activations else plan.rounds + max(map(len, releases.rows))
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


def _changes_shadows(protocol: Protocol) -> bool:
    """Otherwise the defense lies wholly in the shared weights, which any attacker has."""
    defense = protocol.defense
    draws = any(isinstance(layer, RandomLayer) for layer in protocol.model.modules())
    in_the_gradient = defense.poisson_batches and protocol.share != "activations"
    in_the_rows = defense.alters_rows or bool(protocol.erased)
    return draws or in_the_gradient or in_the_rows or protocol.heads_shape_messages


def _naive(run: Run, scan: Scan) -> list[Naive]:
    leakage = scan.score(Yardsticks(1, run.utility_bits, None)).leakage or run.leakage
    return [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leakage]


def _embedding(
    scenario: Scenario, protocol: Protocol, trained: Trained, scan: Scan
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
