"""The parts of a real site's make-up that need no secret to be named: its labels, and its gaps."""

from collections.abc import Iterator

import numpy as np

from fedlpl.attacks.base import RunAttack
from fedlpl.attacks.zeros import RareValues
from fedlpl.common.arrays import Bools, Floats
from fedlpl.common.words import counted, listed
from fedlpl.core import Answer, Challenger, Source
from fedlpl.data.encoding import Category, Encoding
from fedlpl.games.over_rounds import Following, RunGame
from fedlpl.metrics.counts import share_interval
from fedlpl.metrics.judge import judge
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Trial, TrialLog
from fedlpl.results.benchmark import Score
from fedlpl.results.finding import Finding

_ALIKE = 0.02  # sites whose label rates are so near the usual have nothing to tell
_SURPRISING, _CERTAIN = 3.0, 7.0  # holders that were to be expected; none comes once in a thousand
_MAX_NAMED = 3


class LabelRates(RunGame):
    """A trial is one client: how near the attacker comes to the share of each label there."""

    name, asks = "label rates", "label rates"
    risk, metric = "make-up", "label_rate"

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _RateChallenger(source, attack, None)


class _RateChallenger(Following):
    """Scores the rates beside the attacker's own, and beside the one guess that suits all sites."""

    def answer(self, against: References) -> Answer:
        data, metric = self._data, LabelRates.metric
        clients = [client for client in sorted(self._heard) if len(data.partitions[client])]
        groups = [*(data.held[client] for client in clients), data.split.attacker]
        counts = np.array([np.bincount(data.labels.codes[x], None, data.classes) for x in groups])
        *true, usual = counts / counts.sum(axis=1, keepdims=True)
        middle = np.median(true or [usual], axis=0) + 1e-12
        blind = {"the usual rates": usual, "the sites' median": middle / middle.sum()}

        def overlap(rates: Floats, guessed: Floats) -> dict[str, float]:
            return {metric: float(np.minimum(rates, guessed).sum())}

        guessed = self._followers[0].guess().values.cpu().numpy()[clients]
        trials = [
            Trial(scores=overlap(rates, ours), blind={x: overlap(rates, blind[x]) for x in blind})
            for rates, ours in zip(true, guessed, strict=True)
        ]
        alike = all(overlap(rates, middle)[metric] > 1 - _ALIKE for rates in true)
        void = "all the sites have about the same label rates; try a --partition" if alike else None
        log = TrialLog(risk="make-up", trials=trials, void=void)
        return Answer(log.scores(), trials=log)


class AbsentValues(RunGame):
    """A trial is one claim that nobody at a site has a value which several there should have."""

    name, asks = "absent values", "absent values"
    risk, metric = "make-up", "absent_values"

    def start(self, source: Source, attack: RunAttack) -> Challenger:
        return _AbsenceChallenger(source, attack, None)


class _AbsenceChallenger(Following):
    """Checks the claims where the clients' inputs are known. The certain ones need no check."""

    def answer(self, against: References) -> Answer:
        data, clients = self._data, sorted(self._heard)
        expected = self._followers[0].guess().values.cpu().numpy()[clients]
        claimed = expected >= _SURPRISING
        certain = (expected >= _CERTAIN) & (expected == 0).any(axis=0)
        score = Score(risk="make-up", metric=AbsentValues.metric, trials=claimed.sum())
        if not claimed.any():
            return Answer([judge(score, "no value's weights stood still where it was expected")])
        doubt: str | None = "the clients' inputs are not known, and no claim is certain"
        if len(data.split.training) and len(data.records) == len(data.units):
            absent, usual = self._truth(clients)
            score, doubt, certain = _checked(score, claimed, absent, usual), None, certain & absent
            claimed = claimed & absent
        else:
            claimed = certain
        names = list(self._named(np.where(claimed, expected, 0.0), clients))
        notice = (
            f"under {self._source.defense}, weights that never moved show "
            f"{counted(len(names), 'value')} that nobody at a site has: {listed(names, _MAX_NAMED)}"
        )
        proof = judge(Finding(excess_interval=(1.0, 1.0) if certain.any() else None))
        score = score.model_copy(update={"about": names[0] if names else None})
        return Answer([judge(score, doubt, parts=[proof])], notices=[notice] if names else [])

    def _truth(self, clients: list[int]) -> tuple[Bools, Floats]:
        """Return [client, value]: where nobody has it, and how many usually would."""
        data, values = self._data, self._known.once(RareValues)
        held = [data.records.take(data.held[x], self._known.device).inputs for x in clients]
        absent = np.array([~values.held_by(own).any(dim=0).cpu().numpy() for own in held])
        return absent, np.outer([*map(len, held)], values.shares.cpu().numpy())

    def _named(self, expected: Floats, clients: list[int]) -> Iterator[str]:
        """Name each claim, the most surprising first. A category is a cell of the data."""
        data, values = self._data, self._known.once(RareValues)
        assert isinstance(data.encoding, Encoding)
        for place in np.argsort(-expected, axis=None)[: (expected > 0).sum()]:
            site, value = divmod(int(place), expected.shape[1])
            feature = int(values.features[value])
            column = data.encoding.columns[int(values.space.column_of[feature])]
            said = f"an unusual {column.name}"
            if isinstance(column, Category):
                category = column.categories[feature - column.features.start]
                said = f"{column.name}={category or '(missing)'}"
                said = said if data.shows_records else f"one value of {column.name}"
            yield f"{said} at site {self._source.truth.names[clients[site]][1]}"


def _checked(score: Score, claimed: Bools, absent: Bools, usual: Floats) -> Score:
    """Score the claims beside as many blind ones: of the rarest values, or of any."""
    count, right = int(claimed.sum()), int((claimed & absent).sum())
    open_to = claimed | (usual >= _SURPRISING)
    rarest = absent[open_to][np.argsort(usual[open_to], kind="stable")[:count]]
    baseline, (low, high) = max(rarest.mean(), absent[open_to].mean()), share_interval(right, count)
    figures = {"score": right / count, "interval": (low, high), "baseline": float(baseline)}
    excess = float(low - baseline), float(high - baseline)
    blind = {"baseline_name": "the rarest values", "excess_interval": excess}
    return score.model_copy(update=figures | blind)
