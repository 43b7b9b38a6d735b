"""The trace of a user's own Flower app, as a source of rounds."""

import math
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedlpl.attacks.property.features import FOLDS
from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import Study
from fedlpl.data.encoding import Labels
from fedlpl.data.split import Split
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.errors import InputError
from fedlpl.federation.job import Job, Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Draw, Recorded
from fedlpl.games.base import Findings, Game
from fedlpl.games.recorded import RecordedHolders
from fedlpl.games.recorded_budget import budget
from fedlpl.modalities.registry import MODALITIES
from fedlpl.results.simulation import AppAttack, CurvePoint, Data, Result, Run
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.sharing.ways import Updates
from fedlpl.sources.app.data import OwnRows, Truth, own_rows, read_truth
from fedlpl.sources.app.model import CPU, fit, open_model
from fedlpl.sources.app.rounds import AppRun, Round, choose_run
from fedlpl.sources.base import Observe, Source, job_for
from fedlpl.storage.container import Header
from fedlpl.training.batching import Batching
from fedlpl.training.surrogate import BATCH_SIZE

_SPEC = "as recorded"
_MIN_OF_A_KIND = 5  # auxiliary records with a property, and without, in each part
_SIZE_IF_UNKNOWN = 100
_CURVE_POINTS = 15
_MAX_EVALUATED = 10_000


class RecordedApp(Source):
    """Clients go by the user's names for them. The truth's rows follow the attacker's own."""

    simulates = False

    def __init__(self, run: AppRun, settings: AttackSettings) -> None:
        own, rng = own_rows(settings), numpy_rng(settings.seed, "parts")
        parts = _parts(own, rng)
        model, first = open_model(str(settings.model), own.records, run)
        truth = read_truth(settings, own, run) if settings.truth else None
        if truth and truth.labels.max() >= model.classes:
            raise InputError(
                f"--truth has labels past the model's {model.classes} classes; check --task"
            )
        self._run, self._model, self._settings = run, model, settings
        self._draws: dict[int, dict[int, Draw]] = {}
        sizes = {}
        for (number, node), reply in run.replies.items():
            rows = truth.rows.get(truth.key(node, number)) if truth else np.zeros(0, dtype=np.int64)
            if rows is not None:
                client = run.names[node]
                self._draws.setdefault(number, {})[client] = Draw([rows + len(own.records)], {})
                sizes[number, client] = len(rows) or max(reply.examples or _SIZE_IF_UNKNOWN, 1)
        spend = budget([*sizes.values()], MODALITIES[own.dataset.modality], len(run.numbers))
        known = own.records.subset(np.concatenate(parts[:FOLDS]))
        self._fit = fit(model, settings.train, first, known, spend.typical, spend.stretch, rng)
        run.notices.extend(_notices(run, truth, model.raw, first))
        self._game = RecordedHolders(sizes, spend, bool(truth), bool(truth and truth.by_round))
        self._sizes: dict[int, int] = {}  # of each client's last update that was finite
        super().__init__(self._scenario(own, truth, parts, len(first.weights)))

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> Source:
        if problems := settings.app_problems():
            raise InputError(problems)
        return cls(choose_run(folder, settings.run), settings)

    @property
    def game(self) -> Game:
        return self._game

    def doing(self, spec: str) -> str:
        return "attacking the rounds"

    def job(self, spec: str, game: Game) -> Job:
        job = job_for(self.scenario, spec, self._fit.scale)
        senders = {number: list(draws) for number, draws in self._draws.items()}
        recorded = Recorded(senders, self._draws.__getitem__)
        return job.with_clients(
            protocol=replace(job.protocol, surrogate=self._fit.surrogate),
            schedule=replace(job.schedule, batching=Batching(BATCH_SIZE), recorded=recorded),
        )

    def rounds(self, job: Job, observe: Observe) -> Trained:
        run, curve = self._run, dict[int, CurvePoint]()
        on_the_curve = set(run.numbers[:: math.ceil(len(run.numbers) / _CURVE_POINTS)])
        for sent in run.rounds(self._model.raw):
            known = self._draws.get(sent.number, {})
            rows = {run.names[n]: row for row, n in enumerate(sent.nodes) if run.names[n] in known}
            self._sizes |= {client: self._game.sizes[sent.number, client] for client in rows}
            updates = sent.updates[list(rows.values())]
            observe(RoundView(sent.number, sent.weights, tuple(rows), updates, sent.weights))
            if sent.number in on_the_curve or not curve:
                curve[sent.number] = self._model.curve_point(sent, job.held_out)
        curve[sent.number] = self._model.curve_point(sent, job.held_out)
        return Trained(sent.weights, torch.zeros(0), [*curve.values()], [], run.updates_per_second)

    def result(self, game: Game, runs: list[Run], findings: list[Findings]) -> Result:
        scenario, settings, sought = self.scenario, self._settings, findings[0].sought
        *learned_from, spare = map(len, scenario.attacker_folds)
        study = {"share": "updates", "clients": scenario.plan.clients, "rounds": self.steps}
        study |= {"task": [settings.task or "label"], "seed": settings.seed}
        # The scale is fitted on stand-ins that use each of their records `stretch` times.
        rate = self._fit.scale / self._game.budget.stretch
        return Result(
            version=version("fedlpl"),
            command=settings.command(),
            study=study | {"model": settings.model, "data": settings.data},
            data=Data(
                name=scenario.dataset.name,
                credit=scenario.dataset.credit,
                rows=len(scenario.records),
                attacker_rows=sum(learned_from),
                held_out_rows=spare,
                client_rows=[size for _, size in sorted(self._sizes.items())],
                classes=list(scenario.labels.classes),
                notices=self._run.notices,
            ),
            threat_model=list(game.threat_model(scenario)),
            runs=[runs[0].model_copy(update={"learning_rate": rate})],
            attack=AppAttack(
                run=str(self._run.id),
                with_truth=self._game.with_truth,
                by_round=self._game.by_round,
                updates=sum(guess.updates for guess in sought[0].guesses),
                imitation=self._fit.description,
                agreement=self._fit.agreement,
                properties=sought,
            ),
        )

    def _scenario(
        self, own: OwnRows, truth: Truth | None, parts: list[Ints], size: int
    ) -> Scenario:
        count, model, seed = len(own.records), self._model, self._settings.seed
        labels = np.concatenate([own.records.labels.numpy(), *([truth.labels] if truth else [])])
        holds = np.hstack([own.holds, *([truth.holds] if truth else [])])
        # Drawn at random, since the user's rows may be sorted by label.
        evaluated = np.sort(numpy_rng(seed, "evaluated").permutation(count)[:_MAX_EVALUATED])
        clients, rounds, typical = (
            len(self._run.names),
            len(self._run.numbers),
            self._game.budget.typical,
        )
        return Scenario(
            study=Study(seed=seed, clients=clients),
            command=self._settings.command(),
            dataset=own.dataset,
            records=own.records,
            labels=Labels(labels, tuple(map(str, range(model.classes)))),
            inputs=own.inputs or tuple(own.dataset.table.columns),
            encoding=None,
            units=np.arange(len(labels)),
            split=Split(np.arange(count), evaluated, np.arange(count, len(labels))),
            partitions=[rows + count for rows in truth.rows.values()] if truth else [],
            iid=False,
            attacker_folds=parts,
            properties=[
                replace(p, codes=1 * x) for p, x in zip(own.properties, holds, strict=True)
            ],
            unscored=[],
            window=None,
            model=model.readable,
            cut=len(model.readable) - 1,
            defenses={_SPEC: Chain()},
            plan=Plan(Updates(), clients, rounds, 1, typical, typical, size),
            device=CPU,
        )


def _parts(own: OwnRows, rng: np.random.Generator) -> list[Ints]:
    rows = len(own.records)
    parts: list[Ints] = [*np.split(rng.permutation(rows), [rows * 3 // 8, rows * 3 // 4])]
    scarce = [
        f"--sensitive {about.rule}: --data has {about.holds.sum():,} records with it and "
        f"{(~about.holds).sum():,} without, too few to learn from and to check on; bring more"
        for about in own.properties
        if any(np.bincount(about.holds[p], minlength=2).min() < _MIN_OF_A_KIND for p in parts)
    ]
    if scarce:
        raise InputError(scarce)
    return parts


def _notices(run: AppRun, truth: Truth | None, model: nn.Module, first: Round) -> Iterator[str]:
    if truth is None and not all(reply.examples for reply in run.replies.values()):
        yield f"replies without num-examples are taken to be of {_SIZE_IF_UNKNOWN} records"
    if any(b.is_floating_point() and name in first.state for name, b in model.named_buffers()):
        yield (
            "the clients also send buffers, such as BatchNorm's running means. This attacker does "
            "not read them, and a better one could learn more from them"
        )
