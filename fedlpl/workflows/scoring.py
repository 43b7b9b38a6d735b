"""Turns a finished training and its attack into a run of the result."""

import hashlib
from dataclasses import dataclass, replace

from fedlpl.defenses.base import GainBound, Privacy
from fedlpl.federation.job import Job, Trained
from fedlpl.games.base import Challenger, Findings
from fedlpl.metrics.embedding import POINTS, in_two_dimensions
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.leakage import References
from fedlpl.results.simulation import Embedding, Naive, Run, Unscored
from fedlpl.runtime.randomness import integer_seed, torch_rng


@dataclass(frozen=True)
class Played:
    job: Job
    trained: Trained
    challenger: Challenger
    naive: Challenger

    @property
    def family(self) -> int:
        """How many tests the whole study makes."""
        scenario = self.job.scenario
        secrets = len(scenario.properties) + len(scenario.probed)
        return TESTS_PER_ATTRIBUTE * secrets * len(scenario.defenses)

    def score(self) -> tuple[Run, Findings]:
        scenario, protocol, trained = self.job.scenario, self.job.protocol, self.trained
        held_out = scenario.labels.codes[scenario.split.held_out]
        accuracy = self.challenger.accuracy(trained.curve[-1].accuracy)
        majority, utility = majority_and_utility(accuracy, held_out)
        privacy, caps_utility = self._privacy()
        # With activations, the gradients of the training pass by a defense on the message.
        run_bound = None if protocol.sharing.activations else privacy.gain_bound
        if self.job.observer.server_noise:
            run_bound = run_bound or privacy.model_gain_bound
        against = References(self.family, utility, privacy.gain_bound, run_bound)
        found = self._with_bounds(self.challenger.score(against), against)
        return Run(
            defense=self.job.spec,
            settings=protocol.defense.settings,
            learning_rate=protocol.learning_rate,
            accuracy=accuracy,
            majority_accuracy=majority,
            utility_bits=utility,
            utility_bound_bits=caps_utility,
            model_sha256=hashlib.sha256(trained.weights.cpu().numpy().tobytes()).hexdigest(),
            updates_per_second=trained.updates_per_second,
            guarantees=list(privacy.guarantees),
            unprotected=list(privacy.unprotected),
            bound_covers=privacy.bound_covers,
            learning_curve=trained.curve,
            **{name: value for name, value in found if name in Run.model_fields},
        ), found

    def with_extras(self, run: Run) -> Run:
        """Add the naive attacker's scores and a picture of the representation."""
        leakage = self.naive.score(References(1, run.utility_bits)).leakage or run.leakage
        naive = [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leakage]
        return run.model_copy(update={"embedding": self._embedding(), "naive": naive})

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

        messages = plan.turns if plan.by_sender and not plan.per_record else study.span
        lists = {
            "unscored": bounded(found.unscored, against.gain_bound, messages),
            "whole_run_unscored": bounded(found.whole_run_unscored, against.run_bound, plan.turns),
        }
        return found.model_copy(update=lists)

    def _privacy(self) -> tuple[Privacy, float | None]:
        """Return what is proved given all that this study sends, and any cap on the utility."""
        plan, defense, releases = (
            self.job.plan,
            self.job.protocol.defense,
            self.job.clients.releases,
        )
        sharing = plan.sharing
        if releases:
            sent = 1 if sharing.activations else plan.turns + max(map(len, releases.rows))
            plan = replace(plan, counted_releases=sent)
        privacy = defense.privacy(plan, self.trained.states)
        unprotected = list(privacy.unprotected)
        if plan.per_record and privacy.gain_bound is None:
            unprotected.append("activations" if sharing.activations else "single-record gradients")
        unprotected += sharing.unprotected
        if sharing.activations and not defense.on_gradient:
            unprotected.append("encoder weights and gradients")
        if erased := " and ".join(defense.erased):
            unprotected.append(f"each client's moments of its activations, by {erased}")
        if len(self.trained.statistics):
            unprotected.append("BatchNorm statistics")
        # An activation is made from the input alone, so what bounds any secret bounds the label.
        bound = privacy.gain_bound if sharing.activations else None
        cap = bound(len(self.job.scenario.labels.classes), 1) if bound else None
        # In split learning, the encoder's gradients rebuild the very records whose activations go.
        return replace(Privacy() if sharing.split else privacy, unprotected=unprotected), cap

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
