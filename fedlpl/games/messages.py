"""The games in which a trial is one message: its records, their labels, and who is among them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import rounded
from fedlpl.attacks.membership import by_loss
from fedlpl.attacks.reconstruction.blind import blind_guesses
from fedlpl.attacks.threat_model import sized
from fedlpl.common.arrays import Bools, Floats, Ints, concatenated
from fedlpl.core import Answer, Challenger, Game, Source, Truth
from fedlpl.data.encoding import Encoding
from fedlpl.defenses.plan import Plan
from fedlpl.errors import DivergenceError, RunError
from fedlpl.federation.base import Federation
from fedlpl.federation.data import FederatedData
from fedlpl.games.chosen import with_chosen
from fedlpl.games.people import found_people, outsiders_of, scores_of, unlike
from fedlpl.metrics.counts import Control
from fedlpl.metrics.leakage import References
from fedlpl.metrics.means import Tally, Trial, TrialLog, averaged
from fedlpl.metrics.membership import CHANCE, ENOUGH_OUTSIDERS, HEADLINE, membership
from fedlpl.modalities.base import Paired, paired
from fedlpl.models.network import Records
from fedlpl.results.benchmark import MAX_PICTURES, WHOLE_RECORDS, Pairs
from fedlpl.runtime.gauges import set_aside
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sharing.view import RecordView, View
from fedlpl.training.observers import Observer

MAX_RECORDS = 1024  # to recover from one message
_MIN_OUTSIDERS = 500  # in a trial of membership
_OUTSIDERS_FOR_A_RECORD = 400  # so that a single rebuilt one is beyond chance
_MAX_COMPARED = 3000  # members and outsiders
_OF_THE_WORK = 0.6  # that a search takes, for the progress bar
_NEVER_REACHED = 10**7  # a round


@dataclass(frozen=True)
class Sent:
    """One trial. `rows` are the truth, which no attack is given."""

    trial: int
    message: Tensor
    senders: Sequence[int]
    rows: Ints
    moved_statistics: Tensor | None = None


class MessageGame(Game):
    """The base of these games. They take the first messages of a run, one for each trial."""

    def problems(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        if observer.name == "participant":
            yield "it reads single messages, and this run's attacker is a site, which sees none"
        if not _with_more_than(truth.data, plan.batch_size):
            yield "no client holds more records than one message is about; lower --batch-size"

    def turns(self, federation: Federation) -> Iterator[tuple[int, Sequence[int]]]:
        """Clients take turns. Every trial has a round, and so a batch and noise, of its own."""
        plan, schedule = federation.plan, federation.schedule
        able = _with_more_than(federation.data, plan.batch_size)
        for trial in self.trials:
            alone = [able[trial % len(able)]]
            senders = range(plan.clients) if federation.observer.sees_sums else alone
            number = trial if federation.clients.releases else plan.rounds + 1 + trial
            while not any(len(schedule.draw(client, number).rows) for client in senders):
                number += _NEVER_REACHED  # a Poisson batch can be empty
            yield number, senders


class MessageChallenger(Challenger, ABC):
    """Takes a trial from each message of a view, until the game has enough, and scores it."""

    def __init__(self, source: Source, game: Game, attack: MessageAttack) -> None:
        self._knowledge, self._truth, self._data = source.knowledge, source.truth, source.truth.data
        self._game, self._attack, self._left = game, attack, list(game.trials)
        self._trial_over = set_aside(_OF_THE_WORK * attack.searches, len(game.trials))
        self._defense = source.defense
        least = 0 if self._knowledge.imitates else self._knowledge.plan.batch_size
        self._full = {c for c, rows in enumerate(self._data.partitions) if len(rows) >= least}
        self._weights: Tensor | None = None
        self._scored: list[Trial] = []
        self._rounds: list[int] = []
        self._doubt: str | None = None  # why it would prove nothing to find no leak
        if self._truth.schedule.people is not None and self._knowledge.plan.records_a_person != 1:
            self._doubt = "our attack expects batches of records, and these are of whole people"

    def observe(self, view: View) -> None:
        sharing = self._knowledge.plan.sharing  # split learning sends both kinds
        by_record = "activations" in self._attack.needs if sharing.split else sharing.activations
        if not (self._left and view.clients and isinstance(view, RecordView) == by_record):
            return
        # The attacks expect a full batch, so smaller clients are passed over where there is one.
        places = [at for at, client in enumerate(view.clients) if client in self._full]
        places = places or list(range(len(view.clients)))
        messages = 1 if self._knowledge.observer.sees_sums else len(places)
        trials, self._left = self._left[:messages], self._left[messages:]
        for trial in trials:
            sent = self._sent(view, trial, places[trial % len(places)])
            if len(sent.rows):  # a Poisson batch can be empty
                self._rounds.append(view.number)
                self._play(view, sent)
            self._trial_over()

    def answer(self, against: References) -> Answer:
        log = self._log()
        return Answer(scores_of(log, self._data), trials=log)

    def _log(self) -> TrialLog:
        return TrialLog(
            risk=self._game.risk, trials=self._scored, rounds=self._rounds, doubt=self._doubt
        )

    def _sent(self, view: View, trial: int, at: int) -> Sent:
        """Return the message at this place in the view, or the mean of all where that is seen."""
        known, size = self._knowledge, self._knowledge.plan.batch_size
        rows = [self._truth.rows(view, client) for client in view.clients]
        if isinstance(view, RecordView):
            own = view.messages.split([len(each) for each in rows])[at]
            return Sent(trial, own[:size], view.clients[at : at + 1], rows[at][:size])
        seen, sent = slice(at, at + 1), view.messages[at : at + 1]
        if known.observer.sees_sums:
            seen, sent = slice(None), view.weighted(view.messages, list(range(len(rows))))
        mean = sent.mean(dim=0) / (known.plan.steps * known.protocol.scale)
        moved = None if known.observer.sees_sums else view.moved_statistics
        beside = None if moved is None else moved[at]
        return Sent(trial, mean, view.clients[seen], np.concatenate(rows[seen]), beside)

    def _play(self, view: View, sent: Sent) -> None:
        if self._weights is None or not torch.equal(view.weights, self._weights):
            self._weights, self._known = view.weights, self._knowledge_at(view)
            self._by_size: dict[tuple[int, int], MessageKnowledge] = {}
        if self._knowledge.imitates:
            if (size := (len(sent.rows), len(sent.senders))) not in self._by_size:
                self._by_size[size] = sized(self._known, *size)
            self._known = self._by_size[size]
            scale = self._knowledge.protocol.scale / self._known.protocol.scale
            sent = replace(sent, message=sent.message * scale)
        generator = torch_rng(self._known.seed, "attack", sent.trial, device=self._known.device)
        seen = Intercept(sent.message, generator, self._suspects(sent), sent.moved_statistics)
        try:
            if not sent.message.isfinite().all():
                raise DivergenceError("the client diverged: its message is not finite")
            guess = _checked(self._attack.guess(seen, self._known), self._shape(), sent.message)
        except RunError as error:
            self._scored.append(Trial(failure=str(error)))
        else:
            self._score(sent, guess)

    def _knowledge_at(self, view: View) -> MessageKnowledge:
        if isinstance(view, RecordView):
            return replace(self._knowledge.at(view.weights, view.statistics), eraser=view.eraser)
        return self._knowledge.at(view.weights, view.statistics)

    @abstractmethod
    def _score(self, sent: Sent, guess: Guess) -> None:
        """Set a guess against the truth."""

    def _shape(self) -> tuple[int, ...] | None:
        """Return the shape that a guess must have."""
        return None

    def _suspects(self, sent: Sent) -> Records | None:
        """Return the records that the attack is asked about."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Reconstruction(MessageGame):
    """Rebuild the records behind a message, better than a blind guess does.

    Where the weights are held still, its messages can be made of `chosen` rows.
    """

    name, asks, risk = "reconstruction", "records", "reconstruction"

    chosen: tuple[int, ...] = ()

    def staged(self, federation: Federation) -> Federation:
        return with_chosen(federation, np.array(self.chosen)) if self.chosen else federation

    def problems(self, truth: Truth, plan: Plan, observer: Observer) -> Iterator[str]:
        senders = plan.clients if observer.sees_sums else 1
        if (records := plan.batch_size * plan.steps * senders) > MAX_RECORDS:
            yield (
                f"a message holds {records:,} records, over the limit of {MAX_RECORDS:,} to "
                "recover; lower --batch-size, or try rare-holder"
            )
        yield from super().problems(truth, plan, observer)

    def headline(self, data: FederatedData) -> str:
        return data.modality.headline

    def start(self, source: Source, attack: MessageAttack) -> Challenger:
        return _ReconstructionChallenger(source, self, attack)


class _LastFitted:
    """The knowledge that blind guesses were last fitted to, which remembers them.

    Each trial of a search on images is a job of its own, and the fitting takes seconds.
    """

    _known: MessageKnowledge | None = None

    def like(self, known: MessageKnowledge) -> MessageKnowledge:
        """Return that one if it gives the same blind guesses as this, and else keep this."""
        last = self._known
        if not (
            last
            and (last.seed, last.records, last.device) == (known.seed, known.records, known.device)
            and last.own.inputs.dtype == known.own.inputs.dtype
            and torch.equal(last.own.inputs, known.own.inputs)
            and type(last.space) is type(known.space)
        ):
            last = self._known = replace(known)  # without all that the attack has remembered
        return last


_FITTED = _LastFitted()


class _ReconstructionChallenger(MessageChallenger):
    """Scores the records that an attack rebuilds from each message."""

    _example: Pairs | None = None
    _chosen: tuple[str, ...] = ()

    def __init__(self, source: Source, game: Game, attack: MessageAttack) -> None:
        super().__init__(source, game, attack)
        self._arrays: list[dict[str, NDArray[Any]]] = []
        self._seconds = 0.0

    def answer(self, against: References) -> Answer:
        noised = self._knowledge.is_noised("activations" in self._attack.needs)
        log = self._log().model_copy(update={"noiseless": not noised})
        notices = [
            f"{name} is not an input of the model, so no recovered record holds it"
            for name, place in self._secret_columns.items()
            if place is None
        ]
        count = self._knowledge.records_in_a_message
        at = f"under {self._defense}, for messages of {count:,} record{'s' * (count > 1)}"
        notices += [f"{at}, best chose {name}" for name in self._chosen]
        examples = [self._example] if self._example else []
        arrays = concatenated(self._arrays)
        return Answer(scores_of(log, self._data), examples, notices, log, arrays, self._seconds)

    @cached_property
    def _secret_columns(self) -> dict[str, int | None]:
        """Each one's place among the inputs, if it is one."""
        encoding = self._data.encoding
        columns = encoding.columns if isinstance(encoding, Encoding) else ()
        places = {column.name: place for place, column in enumerate(columns)}
        return {name: places.get(name) for about in self._game.secrets for name in about.columns}

    def _shape(self) -> tuple[int, ...]:
        return self._known.records, *self._known.space.shape

    def _score(self, sent: Sent, guess: Guess) -> None:
        known, data, started = self._known, self._data, time.process_time()
        true = data.records.take(sent.rows, known.device).inputs
        columns = {name: place for name, place in self._secret_columns.items() if place is not None}

        picked_out = data.modality.picked_out(known.space, self._lineup(sent))

        def scores(pairs: Paired) -> dict[str, float]:
            found = data.modality.recovery(known.space, pairs, columns) | picked_out(pairs)
            values = {metric: each.double().cpu().numpy() for metric, each in found.items()}
            return {metric: float(x[averaged(metric, x)].mean()) for metric, x in values.items()}

        def partners(each: Guess) -> Paired:
            return paired(known.space, true, each.values, each.confidence, guess.pooled)

        generator = torch_rng(known.seed, "blind", sent.trial, device=known.device)
        blind = blind_guesses(_FITTED.like(known) if data.modality.heavy else known, generator)
        theirs = {name: scores(partners(each)) for name, each in blind.items()}
        own = scores(ours := partners(guess))
        # The last of the metrics of whole records is the most lenient.
        whole = [metric for metric in own if metric.startswith(WHOLE_RECORDS)][-1:]
        people = {metric: self._rebuilt(sent, true, ours.guessed) for metric in whole}
        self._scored.append(Trial(scores=own, blind=theirs, people=people))
        self._doubt = self._doubt or guess.doubt or self._search_doubt()
        self._chosen += (guess.by,) if guess.by and guess.by not in self._chosen else ()
        if data.shows_records:
            self._keep(sent, ours)
        self._seconds += time.process_time() - started

    def _keep(self, sent: Sent, pairs: Paired) -> None:
        """Keep the records of a trial: all as arrays, and the first few as an example."""
        modality, space, shown = self._data.modality, self._known.space, self._example
        if shown is None or 0 < len(shown.images) < MAX_PICTURES:
            example = modality.example(space, self._data.encoding, pairs)
            self._example = shown.followed_by(example) if shown else example
        if pairs.places is not None:
            true, guessed = (modality.exported(space, x).cpu() for x in (pairs.true, pairs.guessed))
            rows = sent.rows[pairs.places.cpu().numpy()]
            records = {"true": true.numpy(), "recovered": guessed.numpy()}
            self._arrays.append(records | {"rows": rows, "trials": np.full(len(rows), sent.trial)})

    def _search_doubt(self) -> str | None:
        on_gradients = self._attack.searches and "activations" not in self._attack.needs
        if not (on_gradients and (what := self._known.unimitated)):
            return None
        return f"the search does not imitate the clients' {what}, so it may miss what leaks"

    def _lineup(self, sent: Sent) -> Tensor:
        """Return records that are neither behind the message nor the attacker's."""
        data, rng = self._data, numpy_rng(self._known.seed, "line-up", sent.trial)
        others = outsiders_of(data, range(len(data.partitions)), sent.rows)
        chosen = rng.permutation(others)[: data.modality.lineup]
        return data.records.take(chosen, self._known.device).inputs

    def _rebuilt(self, sent: Sent, true: Tensor, guessed: Tensor) -> Tally:
        """Return who was rebuilt whole, and how many others the same guesses are."""
        known, rng = self._known, numpy_rng(self._known.seed, "outsiders", sent.trial)
        hits = sent.rows[known.space.same(guessed, true).any(dim=0).cpu().numpy()]
        others = rng.permutation(outsiders_of(self._data, sent.senders, sent.rows))
        others = others[: _OUTSIDERS_FOR_A_RECORD * len(true)][: 2 * known.space.blind_records]
        same = known.space.same(guessed, self._data.records.take(others, known.device).inputs)
        control = Control(len(np.unique(sent.rows)), len(others), int(same.any(dim=0).sum()))
        return Tally(rows=sent.rows.tolist(), hits=hits.tolist(), control=control)


class LabelCounts(MessageGame):
    """Count the records of each class behind a message, which is a secret of no one person."""

    name, asks = "labels", "labels"

    def headline(self, data: FederatedData) -> str:
        return "label_accuracy"

    def start(self, source: Source, attack: MessageAttack) -> Challenger:
        return _LabelChallenger(source, self, attack)


class _LabelChallenger(MessageChallenger):
    """Scores an attack's count of each label behind a message."""

    def _shape(self) -> tuple[int, ...]:
        return (self._known.classes,)

    def _score(self, sent: Sent, guess: Guess) -> None:
        known, labels = self._known, torch.from_numpy(self._data.labels.codes[sent.rows])
        true, own = (torch.bincount(x, minlength=known.classes) for x in (labels, known.own.labels))
        usual = rounded(own / own.sum(), known.records)
        ours, theirs = (
            {"label_accuracy": label_accuracy(true, counts.cpu())}
            for counts in (guess.values, usual)
        )
        self._scored.append(Trial(scores=ours, blind={"usual counts": theirs}))


def label_accuracy(true: Tensor, guessed: Tensor) -> float:
    """Return the share of a batch's labels that two sets of counts have in common.

    >>> label_accuracy(torch.tensor([3, 1]), torch.tensor([2, 2]))
    0.75
    """
    return float(torch.minimum(true, guessed).sum() / max(int(true.sum()), int(guessed.sum())))


class MembershipGame(MessageGame):
    """Say which of some suspects are among the records behind a message."""

    name, asks, risk = "membership", "members", "membership"

    def headline(self, data: FederatedData) -> str:
        return HEADLINE

    def start(self, source: Source, attack: MessageAttack) -> Challenger:
        return _MembershipChallenger(source, self, attack)


class _MembershipChallenger(MessageChallenger):
    """One threshold serves all trials, so they are scored at the end."""

    def __init__(self, source: Source, game: Game, attack: MessageAttack) -> None:
        super().__init__(source, game, attack)
        self._answers: list[tuple[Ints, Bools, Floats, Floats]] = []
        self._senders: list[int] = []

    def answer(self, against: References) -> Answer:
        if not self._answers:
            return super().answer(against)
        rows, truth, scores, losses = zip(*self._answers, strict=True)
        means = (membership(each, truth) for each in (scores, losses))
        trials = [
            Trial(scores=own, blind={"chance": CHANCE, "the model's loss": blind}, people=people)
            for own, blind, people in zip(*means, found_people(rows, truth, scores), strict=True)
        ]
        log = self._log().model_copy(update={"trials": self._scored + trials, "void": self._void()})
        notices = [
            f"membership has too few non-members to measure {metric}; raise --trials"
            for metric in CHANCE
            if metric not in trials[0].scores
        ]
        return Answer(scores_of(log, self._data), notices=notices, trials=log)

    def _void(self) -> str | None:
        """An app's client trains on all its records, so its outsiders are someone else's."""
        if not self._knowledge.imitates:
            return None
        rows = np.concatenate([each[0] for each in self._answers])
        members = np.concatenate([each[1] for each in self._answers])
        clients = np.repeat(self._senders, [len(each[0]) for each in self._answers])
        some = numpy_rng(self._known.seed, "compared").permutation(len(rows))[:_MAX_COMPARED]
        return unlike(self._data, self._known, rows[some], members[some], clients[some])

    def _suspects(self, sent: Sent) -> Records:
        data, rng = self._data, numpy_rng(self._known.seed, "suspects", sent.trial)
        others = outsiders_of(data, sent.senders, sent.rows)
        wanted = max(_MIN_OUTSIDERS, math.ceil(ENOUGH_OUTSIDERS / len(self._game.trials)))
        rows = rng.permutation(np.union1d(sent.rows, rng.permutation(others)[:wanted]))
        self._asked = rows, data.records.take(rows, self._known.device)
        return self._asked[1]

    def _score(self, sent: Sent, guess: Guess) -> None:
        rows, suspects = self._asked
        scores, losses = (x.cpu().numpy() for x in (guess.values, by_loss(suspects, self._known)))
        self._answers.append((rows, np.isin(rows, sent.rows), scores, losses))
        self._senders.append(sent.senders[0])


def _with_more_than(data: FederatedData, size: int) -> list[int]:
    return [client for client, rows in enumerate(data.partitions) if len(rows) > size]


def _checked(guess: Guess, shape: tuple[int, ...] | None, message: Tensor) -> Guess:
    """More guesses than records would win by assignment alone."""
    values: object = guess.values
    if not isinstance(values, Tensor):
        raise RunError(f"the attack returned {type(values).__name__}; return a tensor")
    if shape and values.shape != shape:
        raise RunError(f"the attack returned the shape {list(values.shape)}; return {list(shape)}")
    if not values.isfinite().all():
        raise DivergenceError("the attack diverged: its guess is not finite")
    return replace(guess, values=values.detach().to(message))
