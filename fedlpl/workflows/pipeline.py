"""The one way through: a source's rounds go by a game's challenger to an attack, and are scored."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, TypeVar

from fedlpl.attacks.base import Attack
from fedlpl.attacks.registry import attack_for, own_attacker
from fedlpl.config.study import Study
from fedlpl.defenses.chain import Chain
from fedlpl.errors import DivergenceError, RefutedError, RunError
from fedlpl.federation.job import Job
from fedlpl.games.base import Beside, Challenger, Findings, Game, Together
from fedlpl.games.control import control_of
from fedlpl.games.whole_run import WholeRunGame
from fedlpl.metrics.gate import gate
from fedlpl.metrics.judge import CONTROL_AUC, judge
from fedlpl.metrics.leakage import References
from fedlpl.models.random_layers import RandomLayer
from fedlpl.results.simulation import Failure, Leakage, OwnAttack, Result, Run
from fedlpl.runtime.devices import device_memory
from fedlpl.runtime.hangs import watched
from fedlpl.runtime.threads import Background, background, single_threaded
from fedlpl.sharing.view import RoundView, View
from fedlpl.sources.base import Source
from fedlpl.sources.live import Live
from fedlpl.sources.writer import recorded_rounds
from fedlpl.storage.traces import TraceFiles
from fedlpl.training.step import Protocol
from fedlpl.workflows.checkpoints import CheckpointManager
from fedlpl.workflows.scoring import Played

_BACKLOG_VALUES = 2**24  # of messages waiting for the attacker: 64 MB

T = TypeVar("T")
A = TypeVar("A", Run, OwnAttack)

# Called with what is being done, and how much of the work is over.
Progress = Callable[[str, float], None]
Scored = tuple[Run, Findings]


class Elsewhere:
    """Other processes, which may take some of the defenses. This one has none."""

    def tend(self) -> None:
        """Keep them busy. It is called after every round."""

    def scored(self, spec: str) -> Scored | None:
        """Wait for this defense's run if one of them has begun it. If not, none of them will."""
        return None


@dataclass(frozen=True)
class Pipeline:
    """`with_naive` also plays an attacker that does not know the defense.

    `beside` is the same pipeline with the user's own attacker, who is shown the same rounds.
    """

    source: Source
    game: Game
    attack: Attack
    trace: TraceFiles | None = None
    with_naive: bool = False
    beside: "Pipeline | None" = None
    _controls: dict[bool, float] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, source: Source, trace: TraceFiles | None = None) -> Self:
        """Return it with the game and the attack that the source's study names."""
        game, named = source.game, source.scenario.study.attacker
        beside = cls(source, game, own) if (own := own_attacker(named)) else None
        return cls(source, game, attack_for(game.asks, named), trace, beside=beside)

    def measure(
        self,
        progress: Progress = lambda doing, done: None,
        checkpoints: Mapping[str, CheckpointManager] | None = None,
        elsewhere: Elsewhere | None = None,
    ) -> Result:
        """Attack and score the run under each defense. One that diverges leaves the others."""
        source, rounds = self.source, self.source.scenario.plan.rounds
        specs, elsewhere = list(source.scenario.defenses), elsewhere or Elsewhere()
        scored, errors = dict[str, Scored](), dict[str, RunError]()

        def round_done(spec: str, number: int) -> None:
            progress(source.doing(spec), specs.index(spec) * rounds + min(number, rounds))
            elsewhere.tend()

        def measured(spec: str, manager: CheckpointManager | None) -> Scored:
            if manager and manager.finished:
                return source.scenario.redacted(manager.finished), Findings()
            round_done(spec, 0)
            if theirs := elsewhere.scored(spec):
                return theirs
            finish, report = partial(_kept_score, manager), partial(round_done, spec)
            with background(source.waits and source.scenario.modality.heavy) as attacker:
                return self._start(spec, finish, attacker, report, manager).result()

        with watched(source.scenario.study.timeout), device_memory(), single_threaded():
            for spec in specs:
                try:
                    scored[spec] = measured(spec, (checkpoints or {}).get(spec))
                except (DivergenceError, RefutedError) as error:
                    errors[spec] = error
                except RunError as error:  # it may not happen again, and --resume loses nothing
                    raise _under(spec, error) from error
            progress("scoring", len(specs) * rounds)
        if not scored:
            raise _under(specs[0], errors[specs[0]]) from errors[specs[0]]
        runs, findings = zip(*scored.values(), strict=True)
        result = source.result(self.game, [self.controlled(run) for run in runs], list(findings))
        return _with_failures(result, errors, source.scenario.study) if errors else result

    def play(
        self,
        finish: Callable[[Played], T],
        spec: str | None = None,
        round_done: Callable[[int], None] = lambda number: None,
    ) -> T:
        """Attack the run under this or the only defense, and return what `finish` makes of it."""
        (spec,) = [spec] if spec else self.source.scenario.defenses
        watch = watched(self.source.scenario.study.timeout)
        with watch, single_threaded(), background() as attacker:
            return self._start(spec, finish, attacker, round_done).result()

    def score(self, spec: str, manager: CheckpointManager | None) -> Scored:
        """Do one defense's part of `measure`, for another process."""
        finish, watch = partial(_kept_score, manager), watched(self.source.scenario.study.timeout)
        with watch, single_threaded(), background() as attacker:
            return self._start(spec, finish, attacker, lambda number: None, manager).result()

    def controlled(self, run: A) -> A:
        """Mark as inconclusive whatever was not shown by an attacker that fails its control."""

        def checked(leak: Leakage) -> Leakage:
            if leak.verdict != "not shown" or not self.source.simulates:
                return leak
            auc = self._control(
                lasting=leak.messages_per_trial > 1 or leak.game == WholeRunGame.name
            )
            why = (
                f"with the defense off, the attacker reached only AUC {auc:.2f} on a planted input "
                "column, so it may be blind here; try --observer server, fewer --local-steps, or "
                "another --model"
            )
            return leak if auc >= CONTROL_AUC else judge(leak, why)

        lists: dict[str, object] = {
            "leakage": [*map(checked, run.leakage)],
            "whole_run": [*map(checked, run.whole_run)],
        }
        if self.beside and isinstance(run, Run) and run.own_attack:
            lists["own_attack"] = self.beside.controlled(run.own_attack)
        return run.model_copy(update=lists)

    def _control(self, lasting: bool) -> float:
        """Return its AUC. It is run when first needed, and serves every defense."""
        if lasting not in self._controls:
            scenario, game = control_of(self.source.scenario, self.game, lasting)
            attack = self._attack_for(game)
            found = Findings()
            with suppress(DivergenceError):
                found = Pipeline(Live(scenario), game, attack).play(
                    lambda played: played.challenger.score(References())
                )
            self._controls[lasting] = next((x.auc for x in (*found.leakage, *found.whole_run)), 0.5)
        return self._controls[lasting]

    def _attack_for(self, game: Game) -> Attack:
        return self.attack if self.attack.finds == game.asks else attack_for(game.asks, "stack")

    def _challenger(self, job: Job) -> Challenger:
        """Return the game's, with that of the whole run if there are secrets for it."""
        challenger, scenario = self.game.challenger(job, self.attack), job.scenario
        if not (scenario.probed or scenario.unprobed):
            return challenger
        whole: Game = WholeRunGame(staged_beside=self.game.stages and bool(scenario.properties))
        return Together(challenger, whole.challenger(job, self._attack_for(whole)))

    def _start(
        self,
        spec: str,
        finish: Callable[[Played], T],
        attacker: Background,
        round_done: Callable[[int], None],
        manager: CheckpointManager | None = None,
    ) -> Future[T]:
        """Return when the rounds are over; the attacker may still be at work."""
        job = self.source.job(spec, self.game)
        challenger, naive = self._challenger(job), Challenger()
        if self.beside:
            named = job.scenario.study.attacker
            challenger = Together(challenger, Beside(named, self.beside._challenger(job)))
        if self.with_naive and _changes_shadows(job.protocol):
            _, plain = job.scenario.under(Chain(), job.protocol.learning_rate)
            naive = self.game.challenger(job.with_clients(protocol=plain), self.attack)
        backlog = max(1, _BACKLOG_VALUES // (int(job.plan.senders) * job.plan.message_size))
        later = partial(attacker.submit, backlog=backlog)

        def observe(view: View) -> None:
            for each in (challenger, naive):
                if each.wants(view):
                    later(partial(each.observe, view))
            if isinstance(view, RoundView):
                round_done(view.number)
            if not self.source.waits:
                attacker.catch_up()

        keeping = manager.checkpointing(challenger, job.clients.device, later) if manager else None
        job = replace(job, checkpointing=keeping, meanwhile=attacker.catch_up)
        if self.trace:
            trained = recorded_rounds(self.trace, self.source, job, observe)
        else:
            trained = self.source.rounds(job, observe)
        finished = attacker.submit(
            partial(finish, Played(job, trained, challenger, naive)), backlog
        )
        attacker.catch_up()
        return finished


def _under(spec: str, error: RunError) -> RunError:
    return type(error)(f"under --defense {spec}, {error}")


def _with_failures(result: Result, errors: Mapping[str, RunError], study: Study) -> Result:
    failures = [
        Failure(defense=x, seed=study.seed, cause=str(error)) for x, error in errors.items()
    ]
    held = result.gate and gate(result.runs, study.max_gain, study.max_run_gain, failures)
    return result.model_copy(update={"failures": failures, "gate": held})


def _kept_score(manager: CheckpointManager | None, played: Played) -> Scored:
    run, findings = played.score()
    if manager:
        manager.finish(run)
    return run, findings


def _changes_shadows(protocol: Protocol) -> bool:
    """Otherwise the defense lies wholly in the shared weights, which any attacker has."""
    defense = protocol.defense
    draws = any(isinstance(layer, RandomLayer) for layer in protocol.model.modules())
    in_the_gradient = defense.on_gradient and not protocol.sharing.activations
    in_the_rows = defense.on_message or protocol.erased
    return bool(draws or in_the_gradient or in_the_rows or protocol.state_shapes_messages)
