"""Turns a finished training and its attack into a run of the result."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedlpl.data.split import positions_by_part
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.evaluation import held_out_outputs
from fedlpl.federation.job import Job, Trained
from fedlpl.games.base import Challenger, Findings
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.illustrations import POINTS, in_two_dimensions
from fedlpl.metrics.leakage import GainBound, References
from fedlpl.metrics.refutation import check_gains
from fedlpl.metrics.utility import by_guessing, chance_deviation, utilities
from fedlpl.results.simulation import Embedding, Naive, Run, Unscored
from fedlpl.runtime.randomness import integer_seed, numpy_rng, torch_rng


@dataclass(frozen=True)
class Played:
    job: Job
    trained: Trained
    challenger: Challenger
    naive: Challenger

    @property
    def family(self) -> int:
        """How many tests are made under one defense. Listing another changes no verdict."""
        scenario = self.job.scenario
        secrets = len(scenario.properties) + len(scenario.probed)
        return TESTS_PER_ATTRIBUTE * secrets

    def score(self) -> tuple[Run, Findings]:
        scenario, protocol, trained = self.job.scenario, self.job.protocol, self.trained
        held_out = scenario.labels.codes[scenario.split.held_out]
        metrics = self._metrics()
        accuracy = metrics["metrics"]["accuracy"]
        majority, utility = majority_and_utility(accuracy, held_out)
        bounds = Bounds(self.job, trained.states)
        against = self._references(bounds, utility)
        found = self._with_bounds(self.challenger.score(against), against)
        own = found.own_attack or Findings()
        check_gains([*found.leakage, *found.whole_run, *own.leakage, *own.whole_run])
        # An activation is made from the input alone, so what bounds any secret bounds the label.
        caps_utility = None
        if protocol.sharing.activations:
            caps_utility = bounds.of_messages(len(scenario.labels.classes), 1)
        run = Run(
            defense=self.job.spec,
            settings=protocol.defense.settings,
            learning_rate=protocol.learning_rate,
            optimizer=scenario.study.optimizer or "sgd",
            accuracy=accuracy,
            majority_accuracy=majority,
            utility_bits=utility,
            utility_bound_bits=caps_utility,
            model_sha256=hashlib.sha256(trained.weights.cpu().numpy().tobytes()).hexdigest(),
            updates_per_second=trained.updates_per_second,
            guarantees=bounds.guarantees(),
            unprotected=self._unprotected(bounds),
            bound_covers=bounds.secrets_covered,
            learning_curve=trained.curve,
            membership_bound=bounds.membership(),
            abandoned_rounds=len(scenario.empty_rounds()) if scenario.fewest else 0,
            **metrics,
            **{name: value for name, value in found if name in Run.model_fields},
        )
        return scenario.redacted(run), found

    def with_extras(self, run: Run) -> Run:
        """Add the naive attacker's scores and a picture of the representation."""
        leakage = self.naive.score(References(utility_bits=run.utility_bits)).leakage or run.leakage
        naive = [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leakage]
        embedding = self._embedding() if self.job.scenario.shows_records else None
        return run.model_copy(update={"embedding": embedding, "naive": naive})

    def _references(self, bounds: Bounds, utility: float) -> References:
        def of_site(values: int, messages: int) -> float | None:
            return bounds.of_site(values)

        plan = self.job.plan
        about_sites = plan.by_sender and not plan.per_record
        of_game: GainBound = of_site if about_sites else bounds.of_messages
        return References(self.family, utility, of_game, of_site)

    def _metrics(self) -> dict[str, Any]:
        """Return the fields that say how well the server can do the task."""
        job, scenario, trained = self.job, self.job.scenario, self.trained
        rows, records = scenario.split.held_out, job.held_out
        if predicted := self.challenger.predictions():
            rows, records = predicted[1], scenario.records.subset(predicted[1])
            outputs = records.loss.outputs(torch.from_numpy(predicted[0]))
        else:
            network = job.protocol.network(scenario.device)
            network.load(trained.weights, trained.statistics)
            outputs = held_out_outputs(job, network, trained.curve[-1].round, trained.states)
        owners = np.zeros(len(scenario.units), dtype=np.int64)
        owners[scenario.split.held_out] = scenario.held_out_owners
        parts = positions_by_part(owners[rows], len(scenario.partitions))
        metric = scenario.study.metric or records.loss.metrics[0]
        rng = numpy_rng(scenario.study.seed, "chance")
        return {
            "metric": metric,
            "chance_deviation": chance_deviation(
                metric, outputs, records, scenario.units[rows], rng
            ),
            "metrics": utilities(outputs, records),
            "guessing_metrics": by_guessing(job.held_out, len(scenario.labels.classes)),
            "client_metrics": [utilities(outputs[x], records.subset(x)) for x in parts],
        }

    def _with_bounds(self, found: Findings, against: References) -> Findings:
        """A proof holds for a secret that could not be scored, too."""
        plan, study = self.job.plan, self.job.scenario.study
        values = {about.rule: about.values for about in self.job.scenario.properties}

        def bounded(
            entries: list[Unscored], bound: GainBound | None, messages: int
        ) -> list[Unscored]:
            bits = (bound and bound(values.get(x.property, 2), messages) for x in entries)
            return [
                x.model_copy(update={"gain_bound_bits": b})
                for x, b in zip(entries, bits, strict=True)
            ]

        lists = {
            "unscored": bounded(found.unscored, against.gain_bound, study.span),
            "whole_run_unscored": [
                entry.model_copy(update={"risk": "make-up"})
                for entry in bounded(found.whole_run_unscored, against.run_bound, plan.turns)
            ],
        }
        return found.model_copy(update=lists)

    def _unprotected(self, bounds: Bounds) -> list[str]:
        """Return what this study sends that no proof covers."""
        plan, defense, sharing = self.job.plan, self.job.protocol.defense, self.job.plan.sharing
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
        local = self.job.protocol.recipe.local
        if len(self.trained.statistics) > (len(local.statistics) if local else 0):
            unprotected.append("BatchNorm statistics")
        if plan.by_size:
            unprotected.append("each client's number of records")
        return unprotected

    def _embedding(self) -> Embedding | None:
        """Picture what was sent; or, where that is gradients, the trained model's own features."""
        scenario, seed = self.job.scenario, self.job.scenario.study.seed
        if not scenario.properties:
            return None
        if (sent := self.challenger.representation()) is None:
            rows = scenario.at_most_records(scenario.split.held_out)[:POINTS]
            network = self.job.protocol.network(scenario.device)
            network.load(self.trained.weights, self.trained.statistics)
            network.draw_from(torch_rng(seed, "embedding", device=scenario.device))
            with network.predicting():
                features = network.encode(scenario.records.take(rows, scenario.device))[0]
            sent = features.flatten(1).cpu().numpy(), rows
        about = scenario.properties[0]
        return Embedding(
            points=in_two_dimensions(sent[0], integer_seed(seed, "embedding")),
            labels=scenario.labels.codes[sent[1]].tolist(),
            property=about.rule,
            secrets=about.codes[sent[1]].tolist(),
        )
