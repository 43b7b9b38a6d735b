"""The trace of a user's own app: the system, and its one source of rounds."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from fedlpl.attacks.property.budget import ProbeBudget, ShadowPlan
from fedlpl.attacks.property.clients import GradedClients
from fedlpl.attacks.property.shadows import Family
from fedlpl.attacks.registry import own_attacker
from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.core import Game, Question, Source
from fedlpl.data.encoding import Encoding
from fedlpl.errors import InputError
from fedlpl.federation.base import Trained
from fedlpl.federation.bounds import Bounds
from fedlpl.federation.schedule import Draw
from fedlpl.games.whole_run import Holders
from fedlpl.metrics.leakage import MIN_TRIALS
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.network import Records
from fedlpl.preparation import fingerprints
from fedlpl.results.claims import Claim
from fedlpl.results.simulation import AppAttack, CurvePoint, Data, Measured, OwnAttack, Run
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.view import RoundView, View
from fedlpl.sources.app import caveats
from fedlpl.sources.app.claim import ClaimTest
from fedlpl.sources.app.data import OwnRows
from fedlpl.sources.app.declared import Declared, mechanism_of
from fedlpl.sources.app.federation import (
    AppTruth,
    Draws,
    Sizes,
    app_data,
    app_federation,
    is_standardized,
)
from fedlpl.sources.app.imitation import Imitation, imitate, usual_batch
from fedlpl.sources.app.model import open_model
from fedlpl.sources.app.run import AppRun, choose_run
from fedlpl.sources.app.truth import ClientRecords, read_truth
from fedlpl.sources.base import System, past_obstacles
from fedlpl.sources.budget import ImitationBudget
from fedlpl.storage.checkpoints import TrainingState
from fedlpl.storage.container import Header

_AS_RECORDED = "as recorded"  # its only defense
_MIN_OF_A_KIND = 5  # auxiliary records with a property, and without, in each part
_SIZE_IF_UNKNOWN = 100
_CURVE_POINTS = 15
_MAX_EVALUATED = 10_000
_STAND_INS = 16
_LABELS_TELL = 0.85  # an AUC
_PROBES = 100
_MOST_BATCHES = 500  # that a count of examples is suspected to be
_TOO_SCATTERED = 2.0  # times the real clients' variance
_ENOUGH_TRIALS = 20  # of real clients, for a verdict without probes
_FEWEST_SHOWN = 5  # records at a client, for its share to be no record's secret
_MIXES = 64
_LABEL_CONCENTRATION = 20.0  # a quarter, say, give or take a tenth
_CONTROL_PAIRS = 20
_APART = 24  # probes whose records the spare ones should suffice for, so that a verdict has power
_MIN_PROBE_RECORDS = 16

Imitated = tuple[Sizes, ImitationBudget, Imitation]


class RecordedApp(System):
    """A user's app, with the code and records that they bring to its trace.

    Clients are numbered in the order of their names.
    """

    settings: AttackSettings

    def __init__(self, run: AppRun, settings: AttackSettings) -> None:
        claimed = mechanism_of(settings)
        (own, model, rounds), rng = open_model(settings, run), numpy_rng(settings.seed, "parts")
        if settings.metric and not own.records.loss.predicts_labels:
            raise InputError("--metric does not fit a model that predicts no label; leave it out")
        if settings.metric and settings.metric not in (metrics := own.records.loss.metrics):
            raise InputError(
                f"--metric {settings.metric} does not fit the app's task; use {metrics[0]}"
            )
        parts = _parts(own, rng)
        truth = read_truth(settings, own, run) if settings.truth else None
        if truth and truth.labels.max() >= model.labels:
            raise InputError(
                f"--truth has labels past the model's {model.labels} classes; check --task"
            )
        self.settings, self.defenses, self.rounds = settings, [_AS_RECORDED], len(run.numbers)
        self.run, self.model, self._rounds, self.own = run, model, rounds, own
        draws, sizes = _updates(run, truth, len(own.records), settings.client_records)
        every = {key: reply.examples or 1 for key, reply in run.replies.items()}
        told = bool(truth or settings.client_records)
        declared = claimed and Declared.of(claimed, settings, run, every | sizes if told else every)
        imitated = partial(
            self._imitated, own.records.subset(np.concatenate(parts[:-1])), truth, rng
        )
        sizes, self.budget, self.imitation = (
            imitated(sizes) if told else self._counted(imitated, sizes)
        )
        data = app_data(own, truth, parts, model, len(run.names))
        self.data = replace(data, shows_records=settings.examples)
        self.federation = app_federation(
            self.data, run, model, self.imitation, draws, self.budget.typical, settings.seed
        )
        self.draws, self.sizes, self._client_records = draws, sizes, truth
        self._test = declared and ClaimTest(
            declared, run, model, rounds, self.federation, draws, knows_sizes=told
        )
        self.game = self._holders(truth)
        self.games = [self.game]
        self.doubts = list(caveats.doubts(settings, run, model, rounds, self.imitation))
        few = bool(truth) and min(sizes.values()) < _FEWEST_SHOWN
        self._hides_clients = few and not settings.examples
        if self._hides_clients:
            run.note(
                f"a client has under {_FEWEST_SHOWN} records, so its share would tell their "
                "secrets; the figures of single clients are left out, unless you add --examples"
            )

    @classmethod
    def open(cls, folder: Path, header: Header, settings: AttackSettings) -> Self:
        """Check a trace and the user's code, before any long work."""
        if problems := settings.app_problems():
            raise InputError(problems)
        return cls(choose_run(folder, settings.run), settings)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def trials(self) -> int:
        """A client that trains on the same records again is no new trial."""
        truth = self._client_records
        if self.run.secure == "mean":
            return min(super().trials, len(self.draws))
        distinct = self.sizes if truth and truth.by_round else {client for _, client in self.sizes}
        return min(super().trials, len(distinct))

    @cached_property
    def claim(self) -> Claim | None:
        """What the recording says of the defense that the app claims, if it claims one."""
        return self._test.result() if self._test else None

    def bounds(self) -> Bounds:
        """Return what is proved of the run: nothing, unless the recording agrees with a claim."""
        if self._test and self.claim and self.claim.verdict == "agrees":
            return self._test.bounds()
        return Bounds(self.federation)

    def source(self, defense: str) -> Source:
        return AppRounds(self)

    def identity(self) -> dict[str, Any]:
        """The user's functions count by what they return, since they may read any file."""
        data, first = self.data, self._rounds.first
        sample = data.records.subset(data.split.attacker[: self.budget.typical])
        update = self.imitation.surrogate.updates(first.weights, [sample])
        tensors = *data.records.tensors().values(), *self.model.raw.state_dict().values(), update
        arrays = (
            data.labels.codes,
            self.game.holds,
            *data.partitions,
            *(x.numpy() for x in tensors),
        )
        own = filter(None, [own_attacker(self.settings.attacker or "stack")])
        digests = (
            fingerprints.of_trace(self.run.files[0].path.parents[2]),
            fingerprints.of_plug_ins(*own) + fingerprints.of_objects(self.settings),
            repr(self.sizes),
            *(array.tobytes() for array in arrays),
        )
        settings = self.settings.model_dump(mode="json", exclude=AttackSettings.FREE)
        return settings | {fingerprints.SOURCES: fingerprints.digest(digests)}

    def description(self, measured: Sequence[Measured] = ()) -> dict[str, Any]:
        settings, run, model, truth = self.settings, self.run, self.model, self.truth
        study = {"share": "updates", "clients": len(run.names), "rounds": self.rounds}
        study |= {"task": [settings.task or "label"], "seed": settings.seed}
        study |= {name: settings.shown()[name] for name in ("model", "data", "examples")}
        read = AppRounds(self).shadow_plan(0, ranks_clients=True).reads
        attack = AppAttack(
            run=str(run.id),
            with_truth=truth.known,
            by_round=truth.by_round,
            updates=sum(read(number) for number, _ in self.survey[0]),
            imitation=self.imitation.description,
            agreement=self.imitation.agreement,
            properties=[sought for each in measured for sought in each.sought],
            view={"mean": "sums", "plain": "before masking"}.get(run.secure or "", "server"),
            whole_model=not model.local[0]
            and self.imitation.of_predictions
            and self.own.records.loss.predicts_labels,
            label=model.label,
            assumptions=list(caveats.assumptions(run, model, self._rounds)),
            doubts=self.doubts,
        )
        return {
            "version": version("fedlpl"),
            "command": settings.command(),
            "study": study,
            "data": self.data_summary(),
            "threat_model": list(self.threat_model(self.game)),
            "attack": attack,
        }

    def data_summary(self, games: Sequence[Game] = ()) -> Data:
        data, heard, notices = self.data, self.truth.names, list(self.run.notices)
        if any(game.asks != "property" for game in games):
            if self.run.secure:
                notices.append(caveats.VIEWS[self.run.secure])
            inputs = data.records.inputs[data.split.attacker]
            if isinstance(data.encoding, Encoding) and not is_standardized(inputs, data.encoding):
                notices.append(
                    "the inputs are not standardized, so a rebuilt number counts as right within "
                    "so many of its own units, and not standard deviations"
                )
        return Data(
            name=data.dataset.name,
            credit=data.dataset.credit,
            rows=len(data.dataset),
            attacker_rows=len(data.split.attacker),
            held_out_rows=len(data.split.held_out),
            client_rows=[self.truth.size(client) for client in heard],
            sites=[] if self._hides_clients else [name for _, name in heard.values()],
            classes=list(data.labels.classes),
            notices=notices,
        )

    def doing(self, defense: str) -> str:
        return "attacking the rounds"

    def threat_model(self, game: Game) -> Iterator[str]:
        yield from caveats.assumptions(self.run, self.model, self._rounds)
        if game.asks == "property":
            yield from caveats.on_properties(self.truth, self.game.probes)
        else:
            yield from caveats.on_records(game, self.data, self.imitation)

    def redacted(self, measured: Measured) -> Measured:
        # The scale is fitted on stand-ins that use each of their records `stretch` times.
        rate = self.imitation.scale / self.budget.stretch
        run, sought = super().redacted(measured).run, measured.sought
        own: dict[str, Any] = {"learning_rate": rate, "client_metrics": [], "claim": self.claim}
        if self._test and run.guarantees:
            own["settings"] = self._test.declared.mechanism.model_dump(mode="json")
        run = run.model_copy(update=own)
        if self._hides_clients:
            run = _without_clients(run)
            sought = [each.model_copy(update={"guesses": []}) for each in sought]
        return Measured(run=run, sought=sought)

    def views(self) -> Iterator[RoundView]:
        """Yield the updates whose records are known, or all where none are."""
        for sent in self._rounds:
            known = self.draws.get(sent.number, {})
            rows = [row for row, client in enumerate(sent.clients) if client in known]
            clients = tuple(sent.clients[row] for row in rows)
            tensors = sent.weights, sent.updates[rows], sent.statistics, sent.beside[rows]
            weights, updates, statistics, beside = (x.to(self.device) for x in tensors)
            view = RoundView(sent.number, weights, clients, updates, weights)
            if beside.shape[1]:
                view = replace(view, statistics=statistics, moved_statistics=beside)
            yield view

    @cached_property
    def survey(self) -> tuple[list[tuple[int, int]], Trained]:
        """The round and client of each update that can be attacked, and the last model sent.

        It is one pass ahead of any attack, which also finds a harmed file before the long work.
        """
        run, data, curve, heard = self.run, self.data, dict[int, CurvePoint](), []
        evaluated = data.records.subset(data.split.held_out[:_MAX_EVALUATED])
        on_the_curve = set(run.numbers[:: math.ceil(len(run.numbers) / _CURVE_POINTS)])
        for sent in self._rounds:
            heard += [(sent.number, x) for x in sent.clients if (sent.number, x) in self.sizes]
            if sent.number in on_the_curve or not curve:
                curve[sent.number] = self.model.curve_point(sent, evaluated)
        curve[sent.number] = self.model.curve_point(sent, evaluated)
        speed = run.updates_per_second
        return heard, Trained(sent.weights, sent.statistics, [*curve.values()], [], speed)

    @cached_property
    def truth(self) -> AppTruth:
        run, data, given, (updates, _) = self.run, self.data, self._client_records, self.survey
        heard = sorted({client for _, client in updates})
        labels = np.bincount(data.labels.codes[data.split.attacker], minlength=data.classes)
        return AppTruth(
            data,
            self.federation.schedule,
            known=bool(given),
            by_round=bool(given and given.by_round),
            knows_parts=False,
            heard={client: (run.ids[run.nodes[client]], run.names[client]) for client in heard},
            sizes={update: self.sizes[update] for update in updates},
            budget=self.budget,
            usual=labels / labels.sum(),
        )

    def _holders(self, truth: ClientRecords | None) -> Holders:
        """Probes are played too, unless the real clients are enough for a verdict."""
        own, probes = self.own, self.settings.probes
        if probes is None:
            clients = len({client for _, client in self.sizes})
            enough = truth and clients >= _ENOUGH_TRIALS and not _powerless(truth)
            probes = 0 if enough and self.settings.max_run_gain is None else _PROBES
        holds = np.hstack([own.holds, *([truth.holds] if truth else [])]).astype(np.int64)
        secrets = [replace(about, codes=x) for about, x in zip(own.properties, holds, strict=True)]
        return Holders(secrets=secrets, probes=probes)

    def _imitated(
        self, known: Records, truth: ClientRecords | None, rng: np.random.Generator, sizes: Sizes
    ) -> Imitated:
        model, own, modality = self.model, self.own, MODALITIES[self.own.rows.dataset.modality]
        weights = sum(parameter.numel() for parameter in model.raw.parameters())
        spend = ImitationBudget.of([*sizes.values()], modality, weights, model.centers_unseen)
        stand_ins = _stand_ins(known, truth, sizes, spend, rng)
        found = imitate(self.settings, model, self._rounds, own, stand_ins, spend, self.run)
        return sizes, spend, found

    def _counted(self, imitated: Callable[[Sizes], Imitated], sizes: Sizes) -> Imitated:
        """Many apps count batches in num-examples, and so few records could not agree so well."""
        run, (_, spend, first) = self.run, (as_told := imitated(sizes))
        if not all(reply.examples for reply in run.replies.values()):
            run.note(
                f"replies without num-examples are taken to be of {_SIZE_IF_UNKNOWN} records; "
                "--client-records gives their number"
            )
        elif first.scatter > _TOO_SCATTERED and spend.records <= _MOST_BATCHES:
            batch = usual_batch(self.settings, run)
            other = imitated({key: size * batch for key, size in sizes.items()})
            if other[2].agreement > first.agreement:
                run.note(
                    f"the updates are too alike for clients of {spend.records:,} records, so "
                    f"num-examples is taken to count batches of {batch}; --client-records gives "
                    "the true number"
                )
                return other
        return as_told


class AppRounds(Source):
    """An app's recorded rounds. Its positive control rides among the probes."""

    truth: AppTruth

    def __init__(self, app: RecordedApp) -> None:
        super().__init__(_AS_RECORDED, app.federation, app.settings.effort or 1)
        self._app, self.truth, self.trained = app, app.truth, app.survey[1]
        self.caveats = app.doubts
        self.advice = caveats.advice(app.settings, app.run, app.model, app.imitation)
        self._done: int | None = None

    @property
    def local_steps(self) -> int:
        return self._app.imitation.steps

    @cached_property
    def bounds(self) -> Bounds:
        return self._app.bounds()

    def rounds(self, start: TrainingState | None = None) -> Generator[View]:
        for number, alike in groupby(self._app.views(), lambda view: view.number):
            if start is None or number > start.round:
                *others, last = alike  # several, if clients were sent different weights
                self._done = None
                yield from others
                self._done = number
                yield last

    def state(self) -> TrainingState | None:
        return None if self._done is None else TrainingState(self._done, {}, [], 0.0, {})

    def obstacles(self, question: Question) -> Iterator[str]:
        app, game = self._app, question.game
        yield from past_obstacles(question, app.game)
        if game.usage or game.whole_run:
            return
        first = [size for (number, _), size in app.sizes.items() if number == min(app.draws)]
        records = sum(first) if self.knowledge.observer.sees_sums else max(first)
        yield from caveats.obstacles(question, app.data, app.own.rows, records)
        # Their remedies are for a simulation.
        yield from (why.partition(";")[0] for why in question.attack.unmet(self.knowledge.granted))

    def shadow_plan(self, probes: int, ranks_clients: bool) -> ShadowPlan:
        """Hundreds of shadows can be afforded only once, so probes are read through the same."""
        app, truth, sums = self._app, self.truth, self.knowledge.observer.sees_sums
        numbers, clients = sorted(app.draws), list(truth.names)
        attendance = len(app.sizes) / len(numbers) / len({client for _, client in app.sizes})
        shadows, rounds, read = truth.budget.affordable(self, numbers, self.local_steps, attendance)
        rng = numpy_rng(self.knowledge.seed, "mixes")
        family = Family(self._like_the_clients(rng), shadows, thorough=not sums)
        # Sums are undone for a whole family at once, so made-up ones need their own.
        made_up = replace(family) if sums else family
        curve = sorted({len(rounds) - 1, *([] if truth.by_round else [0])})
        typical = truth.budget.typical
        return ShadowPlan(
            family=family,
            rounds=rounds,
            real_rounds=read,
            detailed=set(rounds),
            ends=[*(number - 1 for number in rounds[1:]), numbers[-1]],
            stand_ins=None if truth.by_round else rng.permutation(clients),
            probes=ProbeBudget(_MIN_PROBE_RECORDS, typical, _APART, made_up, curve, _CONTROL_PAIRS),
        )

    def _like_the_clients(self, rng: np.random.Generator) -> GradedClients:
        """Shadows that did not differ in labels as real clients do would teach it to read those."""
        truth, data, sizes = self.truth, self.truth.data, self.truth.budget.sizes
        if not truth.known:
            mixes = rng.dirichlet(_LABEL_CONCENTRATION * truth.usual + 1e-3, _MIXES)
            return GradedClients(rng.choice(sizes, _MIXES).tolist(), mixes, True)
        updates, some = list(self._app.sizes), rng.permutation(len(sizes))[:_MIXES]
        rows = (truth.schedule.draw(updates[at][1], updates[at][0]).rows for at in some)
        counts = [np.bincount(data.labels.codes[own], minlength=data.classes) for own in rows]
        mixes = np.array([(own + truth.usual) / (own.sum() + 1) for own in counts])
        return GradedClients([sizes[at] for at in some], mixes, True)


def _updates(
    run: AppRun, truth: ClientRecords | None, first_row: int, told: int | None
) -> tuple[Draws, Sizes]:
    """Return each update's rows, which follow `first_row`, and how many records it was about."""
    draws, sizes = Draws(), Sizes()
    for (number, client), reply in run.replies.items():
        rows = truth.rows_of(client, number) if truth else np.zeros(0, dtype=np.int64)
        if rows is not None:
            draws.setdefault(number, {})[client] = Draw([rows + first_row], {})
            sizes[number, client] = max(len(rows) or told or reply.examples or _SIZE_IF_UNKNOWN, 1)
    return draws, sizes


def _without_clients(run: Run) -> Run:
    """Return it with no figure of any one real client."""
    unnamed: dict[str, object] = {"shares": [], "share_intervals": None}

    def scores(own: Run | OwnAttack) -> dict[str, object]:
        return {
            "leakage": [leak.model_copy(update={"by_trial": None}) for leak in own.leakage],
            "whole_run": [leak.model_copy(update=unnamed) for leak in own.whole_run],
        }

    theirs = run.own_attack and run.own_attack.model_copy(update=scores(run.own_attack))
    return run.model_copy(update=scores(run) | {"rankings": [], "own_attack": theirs})


def _powerless(truth: ClientRecords) -> bool:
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
    truth: ClientRecords | None,
    sizes: Sizes,
    spend: ImitationBudget,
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
