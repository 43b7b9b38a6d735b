"""The trainings behind an assessment: those that search, are attacked, or only score a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from fedlpl.commands import usefulness
from fedlpl.commands.assess_risks import Assessed, assessed
from fedlpl.commands.runner import Outcome, Progress, Runner, within
from fedlpl.commands.search import search
from fedlpl.commands.usefulness import Scores, SitesAlone, Subject, laid_out
from fedlpl.common.words import counted
from fedlpl.config.study import Assess, Study
from fedlpl.errors import RunError
from fedlpl.preparation import deployment, fingerprints
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.assessment import SiteAlone
from fedlpl.runtime.tasks import Tasks
from fedlpl.sources.live import Simulation

_OTHER_SEEDS, _CHEAP = 3, 3e10  # a costlier training is repeated so often only if it is noisy
_SEARCH_SHARE, _ATTACK_SHARE, _USUAL_TRAININGS = 0.3, 0.55, 50  # for the progress bar
_BEFORE_THE_SEEDS = 0.9

T = TypeVar("T", bound=BaseModel)


@dataclass(frozen=True)
class Examined:
    """Each defense's evidence and its system, and the further `fields` of the result."""

    outcomes: dict[str, Outcome[Assessed]]
    fields: dict[str, Any] = field(default_factory=dict)
    systems: dict[str, tuple[Study, PreparedStudy]] = field(default_factory=dict)


class Trainings:
    """An assessment's trainings, each a cached task.

    The `study` is the system as it is described, `prepared` lays it out, and the `key` tells apart
    whatever else the trainings depend on.
    """

    def __init__(
        self,
        subject: Subject,
        study: Study,
        prepared: PreparedStudy,
        tasks: Tasks,
        progress: Progress,
        key: str = "",
    ) -> None:
        self._lay_out, self._study, self._prepared = partial(laid_out, subject), study, prepared
        keys = fingerprints.TaskKeys(prepared)
        self._key: Callable[..., str] = lambda study, *parts: keys.of(study, key, *parts)
        self._of_training: Callable[..., str] = lambda x, *parts: keys.of_training(x, key, *parts)
        self._progress, self._tuned, self._seeded = progress, 0, _BEFORE_THE_SEEDS
        self.runner = Runner(tasks, prepared.study.timeout)

    def examined(self, settings: Assess, defenses: Sequence[str]) -> Examined:
        """Attack these defenses, and a search's finalists if none was named. Score their models."""
        studies = {x: self._study.model_copy(update={"defense": (x,)}) for x in defenses}
        # No proof covers both the training and the activations, and their task is fitted anew.
        trains, fields = not self._prepared.plan.sharing.activations, dict[str, Any]()
        if trains and settings.defense is None:
            finalists, fields["search"] = search(
                settings, self._study, self._lay_out, self._tuned_on
            )
            studies |= finalists
        outcomes = dict(zip(studies, self._attacked([*studies.values()]), strict=True))
        finished = {spec: outcome.run for spec, outcome in outcomes.items() if outcome.run}
        systems = {spec: (studies[spec], self._lay_out(studies[spec])) for spec in finished}
        if trains and finished:
            fields |= {"alone": self._alone(), "usefulness": []}
            for spec, evidence in finished.items():
                run = evidence.run
                others = self._repeated(*systems[spec], noisy=bool(run.guarantees))
                # Noise alone can point a model the right way, but not on seed after seed.
                leads = [each.score - each.guessing if each else 0.0 for each in others]
                run = run.model_copy(update={"other_leads": leads if run.guarantees else []})
                outcomes[spec] = Outcome(run=evidence.model_copy(update={"run": run}))
                if trained := [*filter(None, others)]:
                    fields["usefulness"].append(usefulness.pooled(spec, run.merit(), trained))
        terms = {spec: deployment.terms(prepared, spec) for spec, (_, prepared) in systems.items()}
        fields["terms"] = {spec: own for spec, own in terms.items() if own}
        return Examined(outcomes, fields, systems)

    def _tuned_on(self, studies: Sequence[Study]) -> list[Scores | None]:
        """Return each one's scores on the tuning rows."""
        before, self._tuned = self._tuned, self._tuned + len(studies)
        start, end = (_SEARCH_SHARE * x / (x + _USUAL_TRAININGS / 3) for x in (before, self._tuned))
        stage = "searching for a useful system within the limits", start, end
        jobs = [(self._of_training(study, "tuned"), study) for study in studies]
        return self._unattacked(usefulness.on_tuning_rows, Outcome[Scores], jobs, *stage)

    def _attacked(self, studies: Sequence[Study]) -> list[Outcome[Assessed]]:
        """Return the evidence on each."""
        doing = f"training and attacking under {counted(len(studies), 'configuration')}"
        report = within(self._progress, doing, _SEARCH_SHARE, _ATTACK_SHARE / len(studies))
        jobs = [(self._key(study, "assess"), study) for study in studies]
        return self.runner.outcomes(_of_a_study, Outcome[Assessed], jobs, report)

    def _alone(self) -> list[SiteAlone]:
        """Return what each site trains by itself, with the study's model or a linear one."""
        stage = "training each site alone", _SEARCH_SHARE + _ATTACK_SHARE, _BEFORE_THE_SEEDS
        plan, study = self._prepared.plan, self._study
        plain = study.given() | {"defense": "none", "keep_local": ()}
        kinds = [Study(**plain)]
        if self._prepared.data.dataset.modality == "table" and study.model != "linear":
            sizes = {"clients": plan.clients, "batch_size": plan.batch_size}
            kinds.append(Study(**plain | sizes | {"model": "linear", "layer": None}))
        sites = usefulness.sites_to_train(self._prepared)
        jobs = [
            (self._of_training(kind, "alone", str(some)), (kind, some))
            for kind in kinds
            for some in (sites[::2], sites[1::2])
        ]
        found = self._unattacked(usefulness.alone, Outcome[SitesAlone], jobs, *stage)
        return usefulness.best_alone([*filter(None, found)])

    def _repeated(self, study: Study, prepared: PreparedStudy, noisy: bool) -> list[Scores | None]:
        """Return its scores on the held-out rows, with other seeds."""
        start, self._seeded = self._seeded, (self._seeded + 1) / 2
        stage = "training again on other seeds", start, self._seeded
        count = _OTHER_SEEDS if noisy or usefulness.training_work(prepared) < _CHEAP else 1
        seeds = range(study.seed + 1, study.seed + 1 + count)
        jobs = [(self._key(study, "repeated", str(seed)), (study, seed)) for seed in seeds]
        return self._unattacked(usefulness.on_held_out_rows, Outcome[Scores], jobs, *stage)

    def _unattacked(
        self,
        work: Callable[[Any, Any], T],
        kind: type[Outcome[T]],
        jobs: Sequence[tuple[str, Any]],
        doing: str,
        start: float,
        end: float,
    ) -> list[T | None]:
        """A divergence is an answer. Any other failure would bend the advice, so it is raised."""
        report = within(self._progress, doing, start, (end - start) / max(len(jobs), 1))
        outcomes = self.runner.outcomes(work, kind, jobs, report)
        if failed := next((each for each in outcomes if not each.lasts), None):
            raise RunError(f"a training with no attacker failed: {failed.failure}")
        return [outcome.run for outcome in outcomes]


def _of_a_study(subject: Subject, study: Study) -> Assessed:
    return assessed(Simulation(laid_out(subject, study).on_the_whole_run()))
