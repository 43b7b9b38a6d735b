"""Turns a finished training and its attack into a run of the result."""

import hashlib
from dataclasses import dataclass, replace

from fedlpl.defenses.base import Privacy
from fedlpl.federation.job import Job, Trained
from fedlpl.games.base import Challenger, Findings
from fedlpl.metrics.embedding import POINTS, in_two_dimensions
from fedlpl.metrics.gain import TESTS_PER_ATTRIBUTE, majority_and_utility
from fedlpl.metrics.leakage import References
from fedlpl.results.simulation import Embedding, Naive, Run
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
        return TESTS_PER_ATTRIBUTE * len(scenario.properties) * len(scenario.defenses)

    def score(self) -> tuple[Run, Findings]:
        scenario, protocol, trained = self.job.scenario, self.job.protocol, self.trained
        held_out = scenario.labels.codes[scenario.split.held_out]
        accuracy = self.challenger.accuracy(trained.curve[-1].accuracy)
        majority, utility = majority_and_utility(accuracy, held_out)
        privacy = self._privacy()
        found = self.challenger.score(References(self.family, utility, privacy.gain_bound))
        # An activation is made from the input alone, so what bounds any secret bounds the label.
        caps_utility = privacy.gain_bound if protocol.sharing.activations else None
        return Run(
            defense=self.job.spec,
            settings=protocol.defense.settings,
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
            learning_curve=trained.curve,
            **{name: value for name, value in found if name in Run.model_fields},
        ), found

    def with_extras(self, run: Run) -> Run:
        """Add the naive attacker's scores and a picture of the representation."""
        leakage = self.naive.score(References(1, run.utility_bits)).leakage or run.leakage
        naive = [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leakage]
        return run.model_copy(update={"embedding": self._embedding(), "naive": naive})

    def _privacy(self) -> Privacy:
        """Return the defense's own account, with all else that this kind of study sends."""
        plan, defense, releases = (
            self.job.plan,
            self.job.protocol.defense,
            self.job.clients.releases,
        )
        sharing = plan.sharing
        if sharing.split:
            plan = replace(plan, counted_releases=self.job.schedule.most_uses(plan.rounds))
        elif releases:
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
        return replace(privacy, unprotected=unprotected)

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
