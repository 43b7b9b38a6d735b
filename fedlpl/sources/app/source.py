"""The trace of a user's own app, as a source of rounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.base import Attack
from fedlpl.attacks.property.knowledge import FOLDS
from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.federation.job import Job, Trained
from fedlpl.federation.scenario import Scenario
from fedlpl.federation.schedule import Draw, Recorded
from fedlpl.games.base import Findings, Game
from fedlpl.games.messages import granted
from fedlpl.games.recorded import RecordedHolders
from fedlpl.games.recorded_budget import Budget, budget
from fedlpl.metrics.leakage import MIN_TRIALS
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.network import Records
from fedlpl.results.simulation import AppAttack, CurvePoint, Data, OwnAttack, Result, Run
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView
from fedlpl.sources.app import caveats
from fedlpl.sources.app.data import OwnRows, own_rows
from fedlpl.sources.app.imitation import Imitation, imitate, usual_batch
from fedlpl.sources.app.model import open_model
from fedlpl.sources.app.run import AppRun, choose_run
from fedlpl.sources.app.scenario import app_scenario, for_records
from fedlpl.sources.app.truth import Truth, read_truth
from fedlpl.sources.base import Observe, Source, job_for
from fedlpl.storage.container import Header
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.recipe import Recipe
from fedlpl.training.surrogate import BATCH_SIZE, LocalTraining

_MIN_OF_A_KIND = 5  # auxiliary records with a property, and without, in each part
_SIZE_IF_UNKNOWN = 100
_CURVE_POINTS = 15
_STAND_INS = 16
_LABELS_TELL = 0.85  # an AUC
_PROBES = 100
_MOST_BATCHES = 500  # that a count of examples is suspected to be
_TOO_SCATTERED = 2.0  # times the real clients' variance
_ENOUGH_TRIALS = 20  # of real clients, for a verdict without probes
_FEWEST_SHOWN = 5  # records at a client, for its share to be no record's secret

Sizes = dict[tuple[int, int], int]  # the records behind each update, by round and client
Imitated = tuple[Sizes, Budget, Imitation]


class RecordedApp(Source):
    """Clients are numbered in the order of their names. The truth's rows follow the attacker's."""

    simulates = False

    def __init__(self, run: AppRun, settings: AttackSettings) -> None:
        own, rng = own_rows(settings), numpy_rng(settings.seed, "parts")
        parts = _parts(own, rng)
        model, rounds = open_model(settings, own, run)
        truth = read_truth(settings, own, run) if settings.truth else None
        if truth and truth.labels.max() >= model.labels:
            raise InputError(
                f"--truth has labels past the model's {model.labels} classes; check --task"
            )
        self._run, self._model, self._rounds, self._settings = run, model, rounds, settings
        self._own = own
        self._draws: dict[int, dict[int, Draw]] = {}
        sizes = {}
        for (number, client), reply in run.replies.items():
            rows = truth.rows_of(client, number) if truth else np.zeros(0, dtype=np.int64)
            if rows is not None:
                self._draws.setdefault(number, {})[client] = Draw([rows + len(own.records)], {})
                told = len(rows) or settings.client_records or reply.examples
                sizes[number, client] = max(told or _SIZE_IF_UNKNOWN, 1)
        known = own.records.subset(np.concatenate(parts[:FOLDS]))
        imitated = partial(self._imitated, known, truth, rng)
        sizes, spend, self.imitation = (
            imitated(sizes) if truth or settings.client_records else self._counted(imitated, sizes)
        )
        super().__init__(app_scenario(settings, run, model, own, truth, parts, spend.typical))
        self._game = self._holders(truth, sizes, spend)
        self._sizes: dict[int, int] = {}  # of each client's last update that was finite
        few = bool(truth) and min(sizes.values()) < _FEWEST_SHOWN
        self._hides_clients = few and not settings.examples
        if self._hides_clients:
            run.note(
                f"a client has under {_FEWEST_SHOWN} records, so its share would tell their "
                "secrets; the figures of single clients are left out, unless you add --examples"
            )

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> Source:
        if problems := settings.app_problems():
            raise InputError(problems)
        return cls(choose_run(folder, settings.run), settings)

    @property
    def game(self) -> Game:
        return self._game

    @property
    def trials(self) -> int:
        """A client that trains on the same records again is no new trial."""
        game = self._game
        if self._run.secure == "mean":
            return min(super().trials, len(self._draws))
        return min(super().trials, len({(n * game.by_round, c) for n, c in game.sizes}))

    @property
    def local_steps(self) -> int:
        return self.imitation.steps

    @property
    def doubts(self) -> Sequence[str]:
        return self._game.doubts

    def doing(self, spec: str) -> str:
        return "attacking the rounds"

    def job(self, spec: str, game: Game) -> Job:
        own = self.scenario if game is self._game else self._for_records
        job = job_for(own, spec, self.imitation.scale)
        surrogate = self.imitation.surrogate
        training = surrogate.training
        recipe = Recipe(training.optimizer if isinstance(training, LocalTraining) else None)
        senders = {number: list(draws) for number, draws in self._draws.items()}
        recorded = Recorded(senders, self._draws.__getitem__)
        job = job.with_clients(
            protocol=replace(job.protocol, surrogate=surrogate, recipe=recipe),
            schedule=replace(job.schedule, batching=Batching(BATCH_SIZE), recorded=recorded),
        )
        return replace(
            job, observer=Observer("aggregate" if self._run.secure == "mean" else "server")
        )

    def rounds(self, job: Job, observe: Observe) -> Trained:
        run, curve = self._run, dict[int, CurvePoint]()
        on_the_curve = set(run.numbers[:: math.ceil(len(run.numbers) / _CURVE_POINTS)])
        for sent in self._rounds:
            known = self._draws.get(sent.number, {})
            rows = [row for row, client in enumerate(sent.clients) if client in known]
            clients = tuple(sent.clients[row] for row in rows)
            self._sizes |= {client: self._game.sizes[sent.number, client] for client in clients}
            view = RoundView(sent.number, sent.weights, clients, sent.updates[rows], sent.weights)
            if sent.beside.shape[1]:
                view = replace(view, statistics=sent.statistics, moved_statistics=sent.beside[rows])
            observe(view)
            if sent.number in on_the_curve or not curve:
                curve[sent.number] = self._model.curve_point(sent, job.held_out)
        curve[sent.number] = self._model.curve_point(sent, job.held_out)
        return Trained(sent.weights, sent.statistics, [*curve.values()], [], run.updates_per_second)

    def threat_model(self, game: Game) -> Iterator[str]:
        yield from caveats.assumptions(self._run, self._model, self._rounds)
        if game is self._game:
            yield from game.threat_model(self.scenario)
        else:
            yield from caveats.on_records(game, self._for_records, self.imitation)

    def data(self) -> Data:
        scenario = self.scenario
        *learned_from, spare = map(len, scenario.attacker_folds)
        return Data(
            name=scenario.dataset.name,
            credit=scenario.dataset.credit,
            rows=len(scenario.dataset),
            attacker_rows=sum(learned_from),
            held_out_rows=spare,
            client_rows=[size for _, size in sorted(self._sizes.items())],
            sites=[] if self._hides_clients else [self._run.names[x] for x in sorted(self._sizes)],
            classes=list(scenario.labels.classes),
            notices=self._run.notices,
        )

    def result(self, game: Game, runs: list[Run], findings: list[Findings]) -> Result:
        settings, sought, model = self._settings, findings[0].sought, self._model
        study = {"share": "updates", "clients": len(self._run.names), "rounds": self.steps}
        study |= {"task": [settings.task or "label"], "seed": settings.seed}
        study |= {name: settings.shown()[name] for name in ("model", "data", "examples")}
        # The scale is fitted on stand-ins that use each of their records `stretch` times.
        rate = self.imitation.scale / self._game.budget.stretch
        run = runs[0].model_copy(update={"learning_rate": rate, "client_metrics": []})
        updates = sum(guess.updates for guess in sought[0].guesses)
        if self._hides_clients:
            run = _without_clients(run)
            sought = [each.model_copy(update={"guesses": []}) for each in sought]
        return Result(
            version=version("fedlpl"),
            command=settings.command(),
            study=study,
            data=self.data(),
            threat_model=list(self.threat_model(game)),
            runs=[run],
            attack=AppAttack(
                run=str(self._run.id),
                with_truth=self._game.with_truth,
                by_round=self._game.by_round,
                updates=updates,
                imitation=self.imitation.description,
                agreement=self.imitation.agreement,
                properties=sought,
                view={"mean": "sums", "plain": "before masking"}.get(
                    self._run.secure or "", "server"
                ),
                whole_model=not model.local[0] and self.imitation.of_predictions,
                assumptions=list(caveats.assumptions(self._run, model, self._rounds)),
                doubts=list(self._game.doubts),
            ),
        )

    @cached_property
    def _for_records(self) -> Scenario:
        return for_records(self.scenario, self._own.rows.columns, self._run)

    def _unmet(self, game: Game, attack: Attack) -> Iterator[str]:
        if game is self._game:
            return
        sums, sizes = self._run.secure == "mean", self._game.sizes
        first = [size for (number, _), size in sizes.items() if number == min(self._draws)]
        records = sum(first) if sums else max(first)
        yield from caveats.obstacles(game, self.scenario, self._own.rows, records)
        facts = granted(self._for_records) - ({"single messages"} if sums else set())
        # Their remedies are for a simulation.
        yield from (reason.partition(";")[0] for reason in attack.unmet(facts))

    def _imitated(
        self, known: Records, truth: Truth | None, rng: np.random.Generator, sizes: Sizes
    ) -> Imitated:
        model, own, modality = self._model, self._own, MODALITIES[self._own.rows.dataset.modality]
        weights = sum(parameter.numel() for parameter in model.raw.parameters())
        spend = budget([*sizes.values()], modality, weights, model.centers_unseen)
        stand_ins = _stand_ins(known, truth, sizes, spend, rng)
        found = imitate(self._settings, model, self._rounds, own, stand_ins, spend, self._run)
        return sizes, spend, found

    def _counted(self, imitated: Callable[[Sizes], Imitated], sizes: Sizes) -> Imitated:
        """Many apps count batches in num-examples, and so few records could not agree so well."""
        run, (_, spend, first) = self._run, (as_told := imitated(sizes))
        if not all(reply.examples for reply in run.replies.values()):
            run.note(
                f"replies without num-examples are taken to be of {_SIZE_IF_UNKNOWN} records; "
                "--client-records gives their number"
            )
        elif first.scatter > _TOO_SCATTERED and spend.records <= _MOST_BATCHES:
            batch = usual_batch(self._settings, run)
            other = imitated({key: size * batch for key, size in sizes.items()})
            if other[2].agreement > first.agreement:
                run.note(
                    f"the updates are too alike for clients of {spend.records:,} records, so "
                    f"num-examples is taken to count batches of {batch}; --client-records gives "
                    "the true number"
                )
                return other
        return as_told

    def _holders(self, truth: Truth | None, sizes: Sizes, spend: Budget) -> RecordedHolders:
        run, given, by_round = self._run, self._settings, bool(truth and truth.by_round)
        numbers, clients = sorted(self._draws), len({client for _, client in sizes})
        attendance = len(sizes) / len(numbers) / clients
        few = not truth or clients < _ENOUGH_TRIALS or _powerless(truth)
        return RecordedHolders(
            sizes=sizes,
            budget=spend,
            following=spend.following(
                numbers, self.imitation.steps, attendance, by_round, run.secure == "mean"
            ),
            with_truth=bool(truth),
            by_round=by_round,
            ids=[run.ids[node] for node in run.nodes],
            names=run.names,
            probes=_PROBES * few if given.probes is None else given.probes,
            doubts=list(caveats.doubts(given, run, self._model, self._rounds, self.imitation)),
            advice=caveats.advice(given, run, self._model, self.imitation),
        )


def _without_clients(run: Run) -> Run:
    """Return it with no figure of any one real client."""

    def scores(own: Run | OwnAttack) -> dict[str, object]:
        return {
            "leakage": [leak.model_copy(update={"by_trial": None}) for leak in own.leakage],
            "whole_run": [leak.model_copy(update={"shares": []}) for leak in own.whole_run],
        }

    theirs = run.own_attack and run.own_attack.model_copy(update=scores(run.own_attack))
    return run.model_copy(update=scores(run) | {"rankings": [], "own_attack": theirs})


def _powerless(truth: Truth) -> bool:
    """Say whether, for some property, few clients are on one side, or their labels show which."""
    held = [rows for (client, _), rows in truth.rows.items() if client >= 0]
    for holds in truth.holds:
        above = np.array([holds[rows].mean() for rows in held]) > holds.mean()
        if min(above.sum(), (~above).sum()) < MIN_TRIALS:
            return True
        rates = np.bincount(truth.labels, holds) / np.bincount(truth.labels).clip(min=1)
        by_labels = roc_auc_score(above, [rates[truth.labels[rows]].mean() for rows in held])
        if by_labels > _LABELS_TELL:
            return True
    return False


def _parts(own: OwnRows, rng: np.random.Generator) -> list[Ints]:
    rows = len(own.records)
    parts: list[Ints] = [*np.split(rng.permutation(rows), [rows * 3 // 8, rows * 3 // 4])]
    scarce = [
        f"--sensitive {about.rule}: --data has {about.holds.sum():,} records with it and "
        f"{(~about.holds).sum():,} without, too few to learn from and to check on; bring more"
        for about in own.properties
        if any(np.bincount(about.holds[p], minlength=2).min() < _MIN_OF_A_KIND for p in parts)
    ]
    if rows < 8 * _MIN_OF_A_KIND:
        scarce = [f"--data has only {rows} records, too few to learn from; bring a few thousand"]
    if scarce:
        raise InputError(scarce)
    return parts


def _stand_ins(
    known: Records,
    truth: Truth | None,
    sizes: Sizes,
    spend: Budget,
    rng: np.random.Generator,
) -> list[Records]:
    """Return clients of the attacker's records, like the first real ones in size and labels."""
    labels, updates, found = known.labels.numpy(), sorted(sizes), []
    first = [key for key in updates if key[0] == updates[0][0]]
    shrunk = dict(zip(sizes, spend.sizes, strict=True))
    for at in np.resize(rng.permutation(len(first)), _STAND_INS):
        (number, client), chances = first[at], np.ones(len(labels))
        if truth and (rows := truth.rows_of(client, number)) is not None:
            theirs = np.bincount(truth.labels[rows], minlength=labels.max() + 1)
            chances = (theirs[labels] + 1e-9) / np.bincount(labels)[labels]
        drawn = rng.choice(len(labels), shrunk[number, client], p=chances / chances.sum())
        found.append(known.subset(drawn))
    return found
