"""Turns a measurement into a run of the result: the model's merit, the leaks and the proofs."""

import hashlib
from typing import Any

import numpy as np

from fedlpl.core import Answer, Source
from fedlpl.data.split import positions_by_part
from fedlpl.federation.evaluation import HeldOut
from fedlpl.measure import Measurement
from fedlpl.metrics.utility import by_guessing, chance_deviation, utilities
from fedlpl.results.simulation import (
    Leakage,
    Measured,
    OwnAttack,
    Ranking,
    Run,
    Sought,
    Timeline,
    Unscored,
    WholeRun,
    Witness,
)
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sources.base import System


def scored(system: System, measurement: Measurement) -> Measured:
    """Return the run of one of the system's sources, as it may be passed around."""
    source, settings = measurement.source, system.settings
    protocol, trained, bounds = source.federation.protocol, source.trained, source.bounds
    ours, theirs = _by_attacker(measurement, False), _by_attacker(measurement, True)
    own_attack = None
    if any(question.attack.beside_ours for question in measurement.questions):
        leaks = {"leakage": theirs.of(Leakage), "whole_run": theirs.of(WholeRun)}
        own_attack = OwnAttack(attacker=str(settings.attacker), **leaks)
    majority, utility = measurement.majority_and_utility
    schedule, rounds = source.truth.schedule, source.knowledge.plan.rounds
    # An activation is made from the input alone, so what bounds any secret bounds the label.
    caps_utility = None
    if protocol.sharing.activations:
        caps_utility = bounds.of_messages(source.knowledge.classes, 1)
    run = Run(
        defense=source.defense,
        settings=protocol.defense.settings,
        learning_rate=protocol.learning_rate,
        optimizer=settings.optimizer or protocol.defense.optimizer or "sgd",
        accuracy=measurement.metrics["accuracy"],
        majority_accuracy=majority,
        utility_bits=utility,
        utility_bound_bits=caps_utility,
        **_task_metrics(measurement, system),
        model_sha256=hashlib.sha256(trained.weights.cpu().numpy().tobytes()).hexdigest(),
        updates_per_second=trained.updates_per_second,
        learning_curve=trained.curve,
        abandoned_rounds=len(schedule.empty_rounds(rounds)) if schedule.attendance.fewest else 0,
        stayed_out=list(source.truth.data.stayed_out),
        assumptions=protocol.defense.assumptions,
        guarantees=bounds.guarantees(),
        unprotected=_unprotected(source),
        bound_covers=bounds.secrets_covered,
        membership_bound=bounds.membership(),
        reconstruction_bound=bounds.reconstruction(),
        leakage=ours.of(Leakage),
        unscored=[entry for entry in ours.of(Unscored) if entry.risk != "make-up"],
        whole_run=ours.of(WholeRun),
        whole_run_unscored=[entry for entry in ours.of(Unscored) if entry.risk == "make-up"],
        timelines=ours.of(Timeline),
        rankings=ours.of(Ranking),
        witness=next(iter(ours.of(Witness)), None),
        own_attack=own_attack,
    )
    return system.redacted(Measured(run=run, sought=ours.of(Sought)))


def _by_attacker(measurement: Measurement, users_own: bool) -> Answer:
    """Join the answers of our attackers, or of the user's own."""
    asked = zip(measurement.questions, measurement.answers, strict=True)
    answers = [answer for question, answer in asked if question.attack.beside_ours == users_own]
    findings = [finding for answer in answers for finding in answer.findings]
    return Answer(findings, [exhibit for answer in answers for exhibit in answer.exhibits])


def _task_metrics(measurement: Measurement, system: System) -> dict[str, Any]:
    """Return the fields that say how well the server can do the task."""
    source, (outputs, records, rows) = measurement.source, measurement.predictions
    # The system's data, since the model also serves a site that stayed out of the training.
    data, seed = system.data, source.knowledge.seed
    metric = system.settings.metric or records.loss.metrics[0]
    owners = np.zeros(len(data.units), dtype=np.int64)
    owners[data.split.held_out] = data.held_out_owners(seed)
    parts = positions_by_part(owners[rows], len(data.partitions))
    rng = numpy_rng(seed, "chance")
    return {
        "metric": metric,
        "chance_deviation": chance_deviation(metric, outputs, records, data.units[rows], rng),
        "metrics": measurement.metrics,
        "guessing_metrics": by_guessing(HeldOut(source.federation).records, data.classes),
        "client_metrics": [utilities(outputs[part], records.subset(part)) for part in parts],
    }


def _unprotected(source: Source) -> list[str]:
    """Return what this study sends that no proof covers."""
    plan, protocol, bounds = source.knowledge.plan, source.federation.protocol, source.bounds
    defense, sharing, local = protocol.defense, plan.sharing, protocol.recipe.local
    unprotected = list(bounds.privacy.unprotected)
    if plan.per_record and not bounds.covers_releases:
        unprotected.append("activations" if sharing.activations else "single-record gradients")
    unprotected += sharing.unprotected
    if plan.per_record and "labels" not in unprotected:
        unprotected.append("labels")
    if sharing.activations and not defense.on_gradient:
        unprotected.append("encoder weights and gradients")
    if erased := " and ".join(defense.erased):
        unprotected.append(f"each client's moments of its activations, by {erased}")
    if len(source.trained.statistics) > (len(local.statistics) if local else 0):
        unprotected.append("BatchNorm statistics")
    if plan.by_size:
        unprotected.append("each client's number of records")
    return unprotected
