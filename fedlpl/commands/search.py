"""Searches for the most useful system that is proved to be within the user's limits.

It trains each candidate with nobody attacking, and scores it on the attacker's rows. From a few
starts it moves along one setting at a time, for as long as that helps and its budget lasts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from fedlpl.commands.usefulness import Scores, training_work
from fedlpl.config.study import Assess, Study
from fedlpl.defenses.proofs import FALSE_POSITIVES
from fedlpl.errors import InputError
from fedlpl.federation.bounds import Bounds
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.assessment import Search
from fedlpl.theory import gaussian

# What it may change, unless the user gave it. The last ones only decide which defenses apply.
_VARIED = ("model", "batch_size", "rounds", "learning_rate", "optimizer", "average")
_OF_THE_PROTOCOL = ("share", "local_steps", "local_epochs", "prox", "weighting")

_WORK = 2e11  # about 50 CPU seconds
_OPTIMIZER, _AVERAGE = "momentum:momentum=0.8", 0.5
_LINEAR = {"rounds": 40, "learning_rate": 0.4}
_LINEAR_CLIP, _RECORD_CLIP, _MESSAGE_CLIP = 3.0, 1.0, 0.1
_MAX_BATCH, _MIN_BATCH, _MIN_ROUNDS, _MAX_ROUNDS = 4096, 8, 5, 2000
_STEP, _MAX_PASSES = 2.5, 4
_LEAST_GAIN, _TRIES_TO_FIT = 1e-3, 4
# Shares of the lead over guessing: worth a move, worth half the leak, and worth the user's notice.
_WORTH_A_MOVE, _WORTH_LESS_LEAK, _WORTH_FREEING = 0.002, 0.005, 0.02

# Trains these studies. One that diverges has no scores.
Train = Callable[[Sequence[Study]], list[Scores | None]]
LayOut = Callable[[Study], PreparedStudy]


@dataclass(frozen=True)
class Candidate:
    """A defense at a strength, and the settings in which it differs from the study."""

    defense: str
    gain: float
    clip: float
    unit: str = ""
    changes: tuple[tuple[str, Any], ...] = ()

    @property
    def hides_sites(self) -> bool:
        """Whether its proof covers a site's make-up, and not people alone."""
        return self.defense == "distributed-dp"

    @property
    def spec(self) -> str:
        """What `--defense` takes."""
        return f"{self.defense}:gain={self.gain:g},clip={self.clip:g}{self.unit}"

    def changed(self, **changes: Any) -> "Candidate":
        """Return it with these further settings."""
        return replace(self, changes=tuple(sorted((dict(self.changes) | changes).items())))


def search(
    assess: Assess, study: Study, lay_out: LayOut, train: Train
) -> tuple[dict[str, Study], Search]:
    """Return the best system that bounds every risk, and the best of all if that is another.

    Args:
        assess: The limits, and what the user has fixed.
        study: The system as it was described, with no defense.
    """
    prepared = lay_out(study)
    fixed = [name for name in _VARIED if name in assess.given()]
    fixed += [x for x in _OF_THE_PROTOCOL if getattr(assess, x) != Study.model_fields[x].default]
    effort = assess.effort * _WORK
    within = _Searcher(
        assess, study, prepared, fixed, lay_out, train, effort / 2 if fixed else effort
    )
    finalists = within.finalists()
    freed, gain, searchers = {}, None, [within]
    if fixed:
        unfixed = Study(**{name: x for name, x in study.given().items() if name not in fixed})
        free = _Searcher(assess, unfixed, prepared, (), lay_out, train, effort / 2)
        searchers.append(free)
        if best := free.finalists()[-1:]:
            tuned, chosen = free.tried[best[0]], lay_out(free.study_of(best[0])).study
            assert tuned is not None
            gain = tuned.score - max(map(within.score, finalists), default=tuned.guessing)
            if gain > _WORTH_FREEING * abs(tuned.score - tuned.guessing):
                theirs = {name: getattr(chosen, name) for name in fixed}
                freed = {name: x for name, x in theirs.items() if x != getattr(study, name)}
    summary = Search(
        trainings=sum(len(each.tried) for each in searchers),
        exhausted=within.exhausted,
        changes={each.spec: dict(each.changes) for each in finalists},
        freed=freed,
        freed_gain=gain if freed else None,
    )
    return {each.spec: within.study_of(each) for each in finalists}, summary


class _Searcher:
    """One search, which leaves the `fixed` settings alone and may do so much `work`."""

    def __init__(
        self,
        limits: Assess,
        study: Study,
        described: PreparedStudy,
        fixed: Sequence[str],
        lay_out: LayOut,
        train: Train,
        work: float,
    ) -> None:
        self._limits, self._described, self._fixed = limits, described, fixed
        self._lay_out, self._train, self._work_left = lay_out, train, work
        # Left out, these would follow from each other.
        sizes = {"clients": described.plan.clients}
        self._study = Study(**sizes | study.given())
        self._full_batch = min(math.ceil(described.plan.rows / described.plan.clients), _MAX_BATCH)
        self.tried: dict[Candidate, Scores | None] = {}
        self.exhausted = False

    def study_of(self, candidate: Candidate) -> Study:
        """Return the whole study of a candidate."""
        changes = dict(candidate.changes) | {"defense": candidate.spec}
        return Study(**self._study.given() | changes)

    def _prepared(self, candidate: Candidate) -> PreparedStudy | None:
        """Return it laid out, or None if its settings do not go together."""
        try:
            return self._lay_out(self.study_of(candidate))
        except InputError:
            return None

    def score(self, candidate: Candidate) -> float:
        """Return its score on the tuning rows."""
        return found.score if (found := self.tried.get(candidate)) else -math.inf

    def finalists(self) -> list[Candidate]:
        """Return the best that hides sites, and then the best of all if that is another."""
        starts = [*filter(None, map(self._within_limits, self._starts()))]
        self._try(starts, whatever_it_costs=True)
        # A start's rate is the least sure of its settings, so no kind is dropped before that.
        starts = self._moved([x for x in starts if self.tried.get(x)], self._rates)
        kinds = ([x for x in starts if x.hides_sites == hides] for hides in (True, False))
        leaders = [max(kind, key=self.score) for kind in kinds if kind]
        if "make-up" in self._limits.accept:
            leaders = sorted(leaders, key=self.score)[-1:]
        axes = [self._clips, self._rates, self._rounds, self._batches]
        idle = 0
        for axis in islice(cycle(axes), _MAX_PASSES * len(axes)):
            before, leaders = leaders, self._moved(leaders, axis)
            if (idle := idle + 1 if leaders == before else 0) == len(axes):
                break
        leaders = [*filter(None, (self._within_limits(self._stronger(x)) for x in leaders))]
        self._try(leaders, whatever_it_costs=True)
        leaders = [x for x in leaders if self.tried.get(x)]
        return [x for x in leaders if x.hides_sites or x == max(leaders, key=self.score)]

    def _starts(self) -> Iterator[Candidate]:
        described, limits = self._described, self._limits
        plan, data = described.plan, described.data
        member = gaussian.separation_for_power(FALSE_POSITIVES, limits.max_membership)
        gain = _rounded_down(min(limits.bits, gaussian.gain_bound_bits(member)))
        unit = ",unit=person" if any(x.records > 1 for x in plan.holdings) else ""
        common: dict[str, Any] = {"average": _AVERAGE}
        if not self._study.sharing.local_steps:
            common["optimizer"] = _OPTIMIZER
        if "learning_rate" in self._fixed:  # the user's rate is for their own optimizer
            common.pop("optimizer", None)
        own = {"batch_size": plan.batch_size, "rounds": plan.rounds}
        if not data.modality.heavy:  # a larger batch averages the noise away
            larger = min(4 * plan.batch_size, self._full_batch)
            own = {"batch_size": larger, "rounds": max(plan.rounds // 4, _MIN_ROUNDS)}
        kinds: list[tuple[dict[str, Any], float]] = [(own, _RECORD_CLIP)]
        model = self._study.model or data.dataset.model
        if model == "linear" or (data.dataset.modality == "table" and "model" not in self._fixed):
            linear = {"model": "linear", "batch_size": self._full_batch} | _LINEAR
            if "optimizer" in self._fixed or "optimizer" not in common:
                del linear["learning_rate"]
            kinds = [*(kinds if model != "linear" else ()), (linear, _LINEAR_CLIP)]
        for settings, clip in kinds:
            free = {name: x for name, x in (common | settings).items() if name not in self._fixed}
            shared = Candidate("shared-dp-sgd", gain, clip, unit).changed(**free)
            free.pop("learning_rate", None)  # the automatic one suits so much more noise
            yield Candidate("distributed-dp", gain, _MESSAGE_CLIP).changed(**free)
            # Shared noise is never more than each site's own, where it applies.
            yield shared if self._prepared(shared) else replace(shared, defense="dp-sgd")

    def _within_limits(self, candidate: Candidate) -> Candidate | None:
        """Return it as strong as the limits need, or None if it proves too little at any.

        It needs more than its own `gain` says where a person or a site lies at several clients.
        """
        for _ in range(_TRIES_TO_FIT):
            if candidate.gain < _LEAST_GAIN or not (prepared := self._prepared(candidate)):
                return None
            bounds = Bounds(prepared.federation(candidate.spec))
            bits = [bounds.of_person(), *([bounds.of_site()] if candidate.hides_sites else ())]
            if (found := bounds.membership()) is None or None in bits:
                return None
            over = max(
                *(x / self._limits.bits for x in bits if x is not None),
                (found - FALSE_POSITIVES) / (self._limits.max_membership - FALSE_POSITIVES),
            )
            if over <= 1:
                return candidate
            candidate = replace(candidate, gain=_rounded_down(0.99 * candidate.gain / over))
        return None

    def _stronger(self, candidate: Candidate) -> Candidate:
        """Return it with half the gain, if that costs next to nothing."""
        stronger, found = replace(candidate, gain=candidate.gain / 2), self.tried[candidate]
        assert found is not None
        self._try([stronger])
        least = found.score - _WORTH_LESS_LEAK * (found.score - found.guessing)
        return stronger if self.score(stronger) >= least > found.guessing else candidate

    def _moved(
        self, leaders: Sequence[Candidate], axis: Callable[[Candidate], Iterator[Candidate]]
    ) -> list[Candidate]:
        """Return each leader, or its best neighbor along the axis if that is clearly better."""
        neighbors = [[*axis(leader)] for leader in leaders]
        self._try([each for own in neighbors for each in own])
        return [*map(self._best, leaders, neighbors)]

    def _best(self, leader: Candidate, neighbors: Sequence[Candidate]) -> Candidate:
        now, scored = self.tried[leader], {x: y for x in neighbors if (y := self.tried.get(x))}
        assert now is not None
        if not scored:
            return leader
        best = max(scored, key=lambda each: (scored[each].score, -scored[each].loss))
        gained = scored[best].score - now.score
        # Where all only guess, the loss still shows the way.
        is_better = gained > _WORTH_A_MOVE * abs(now.score - now.guessing)
        return best if is_better or (not gained and scored[best].loss < now.loss) else leader

    def _rates(self, candidate: Candidate) -> Iterator[Candidate]:
        yield from (self._scaled_rate(candidate, by) for by in (_STEP, 1 / _STEP))

    def _clips(self, candidate: Candidate) -> Iterator[Candidate]:
        """Where all is clipped, only the product of clip and rate counts, so that is kept too."""
        for by in (_STEP, 1 / _STEP):
            yield (clipped := replace(candidate, clip=_rounded(candidate.clip * by)))
            yield self._scaled_rate(clipped, 1 / by, candidate)

    def _rounds(self, candidate: Candidate) -> Iterator[Candidate]:
        if rounds := dict(candidate.changes).get("rounds"):
            others = (round(rounds * by) for by in (_STEP, 1 / _STEP))
            yield from (
                candidate.changed(rounds=x) for x in others if _MIN_ROUNDS <= x <= _MAX_ROUNDS
            )

    def _batches(self, candidate: Candidate) -> Iterator[Candidate]:
        if size := dict(candidate.changes).get("batch_size"):
            others = {min(4 * size, self._full_batch), size // 4} - {size}
            yield from (candidate.changed(batch_size=x) for x in sorted(others) if x >= _MIN_BATCH)

    def _scaled_rate(
        self, candidate: Candidate, by: float, like: Candidate | None = None
    ) -> Candidate:
        found = self.tried[like or candidate]
        assert found is not None
        if "learning_rate" in self._fixed:
            return candidate
        return candidate.changed(learning_rate=_rounded(found.rate * by))

    def _try(self, candidates: Sequence[Candidate], whatever_it_costs: bool = False) -> None:
        """Train those that are new, sound and affordable."""
        chosen = []
        for candidate in dict.fromkeys(x for x in candidates if x not in self.tried):
            if not (prepared := self._prepared(candidate)):
                continue
            if (work := training_work(prepared)) > self._work_left and not whatever_it_costs:
                self.exhausted = True
            else:
                self._work_left -= work
                chosen.append(candidate)
        self.tried |= zip(chosen, self._train([*map(self.study_of, chosen)]), strict=True)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _rounded_down(gain: float) -> float:
    return math.floor(gain * 1000 + 1e-9) / 1000
