"""The reconstruction game: rebuild the records behind a message, better than a blind guess."""

from collections.abc import Iterator
from functools import cached_property

from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.attacks.reconstruction.blind import blind_guesses
from fedlpl.data.properties import parse_property
from fedlpl.federation.job import Job
from fedlpl.federation.scenario import Scenario
from fedlpl.games.base import Challenger, Findings
from fedlpl.games.messages import (
    MessageChallenger,
    MessageGame,
    Sent,
    is_noised,
    records_in_a_message,
)
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial
from fedlpl.modalities.base import Paired, paired
from fedlpl.results.benchmark import Pairs
from fedlpl.runtime.randomness import torch_rng

MAX_RECORDS = 1024  # to recover from one message


class Reconstruction(MessageGame):
    name, asks = "reconstruction", "records"
    risk = "reconstruction"

    def problems(self, scenario: Scenario) -> Iterator[str]:
        if (records := records_in_a_message(scenario)) > MAX_RECORDS:
            yield (
                f"a message holds {records:,} records, over the limit of {MAX_RECORDS:,} to "
                "recover; lower --batch-size"
            )
        yield from super().problems(scenario)

    def challenger(self, job: Job, attack: MessageAttack) -> Challenger:
        return _RecoveryChallenger(job, attack, self.trials)

    def headline(self, scenario: Scenario) -> str:
        return scenario.modality.headline


class _RecoveryChallenger(MessageChallenger):
    _example: Pairs | None = None

    def score(self, against: References) -> Findings:
        notices = [
            f"{name} is not an input of the model, so no recovered record holds it"
            for name in self._secrets
            if name not in self._scenario.inputs
        ]
        return Findings(
            trials=self._scored,
            rounds=self._rounds,
            pairs=self._example,
            noiseless=not is_noised(self._job, "activations" in self._attack.needs),
            notices=notices,
            doubt=self._doubt,
        )

    @cached_property
    def _secrets(self) -> list[str]:
        """A column can be recovered even if it is too rare to play a game for."""
        scenario = self._scenario
        rare = [parse_property(each.property, scenario.dataset) for each in scenario.unscored]
        return list(dict.fromkeys(c for x in (*scenario.properties, *rare) for c in x.columns))

    def _shape(self) -> tuple[int, ...]:
        return self._known.records, *self._known.space.shape

    def _judge(self, sent: Sent, guess: Guess) -> None:
        known, scenario, modality = self._known, self._scenario, self._scenario.modality
        true = scenario.records.take(sent.rows, known.device).inputs
        columns = {x: scenario.inputs.index(x) for x in self._secrets if x in scenario.inputs}

        def scores(pairs: Paired) -> dict[str, float]:
            found = modality.recovery(known.space, pairs, columns)
            return {metric: float(values.double().mean()) for metric, values in found.items()}

        def partners(each: Guess) -> Paired:
            if guess.pooled:
                return Paired(true, known.space.nearest(each.values), None, pooled=True)
            return paired(known.space, true, each.values, each.confidence)

        blind = blind_guesses(
            known, torch_rng(known.seed, "blind", sent.trial, device=known.device)
        )
        theirs = {name: scores(partners(each)) for name, each in blind.items()}
        self._scored.append(Trial(scores=scores(ours := partners(guess)), blind=theirs))
        self._doubt = self._doubt or guess.doubt
        if self._example is None and self._trials.start == 0 and scenario.shows_records:
            self._example = modality.example(known.space, scenario.encoding, ours)
