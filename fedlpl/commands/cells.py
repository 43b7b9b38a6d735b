"""A cell: one training run of a comparison, small enough to cache and to send to a worker."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from fedlpl.attacks.registry import own_attacker
from fedlpl.commands.scoring import scored
from fedlpl.config import plugins
from fedlpl.config.fields import Given
from fedlpl.config.study import Study
from fedlpl.core import Answer, Challenger, Game, Question, Source
from fedlpl.data.dataset import Dataset
from fedlpl.defenses.chain import Chain
from fedlpl.errors import RunError
from fedlpl.federation.schedule import some_of
from fedlpl.games.batches import Planted
from fedlpl.games.forecast import Forecasting
from fedlpl.measure import Measurement, measure, predicted
from fedlpl.metrics.illustrations import POINTS, in_two_dimensions
from fedlpl.metrics.leakage import References
from fedlpl.metrics.utility import utilities
from fedlpl.models.random_layers import RandomLayer
from fedlpl.preparation import fingerprints
from fedlpl.preparation.own_model import version_of
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.simulation import Embedding, Forecast, ForecastLeak, Leakage, Naive, Run, Tuning
from fedlpl.runtime.randomness import integer_seed, torch_rng
from fedlpl.sources.live import Simulation
from fedlpl.training.step import Protocol

Purpose = Literal["training", "forecast", "attack", "first attack"]


@dataclass(frozen=True)
class Cell:
    """One run of a comparison.

    Attributes:
        purpose: `training` stages nothing, and nobody attacks it. `forecast` adds made-up clients
            to that. `first attack` adds the naive attacker and the picture to an `attack`.
        study: It names one defense and one seed.
        plug_ins: The digest of the user's files behind it.
        factor: Of the automatic learning rate.
    """

    purpose: Purpose
    study: Study
    plug_ins: str
    factor: float = 1.0

    @property
    def spec(self) -> str:
        """Its defense."""
        assert self.study.defense is not None
        return self.study.defense[0]


class CellRun(BaseModel):
    """A cell's run. An unstaged one also has its `tuning` scores, and perhaps a `forecast`."""

    run: Run
    tuning: Tuning | None = None
    forecast: Forecast | None = None


@dataclass(frozen=True, eq=False)
class _Unaware(Game):
    """A game against an attacker that takes the clients to follow another `protocol`."""

    game: Game
    protocol: Protocol

    def start(self, source: Source, attack: Any) -> Challenger:
        return self.game.start(source.knowing(protocol=self.protocol), attack)


def code_of(prepared: PreparedStudy, spec: str) -> str:
    """Return the digest of the user's files behind a configuration. Objects are in its study's."""
    study = prepared.study
    named = {spec: prepared.defenses[spec], study.attacker: own_attacker(study.attacker)}
    in_files = (own for name, own in named.items() if own and not isinstance(name, Given))
    return fingerprints.of_plug_ins(*in_files) + version_of(study.model)


def compute(dataset: Dataset, cell: Cell) -> CellRun:
    """Train and attack as the cell says."""
    prepared = prepare(cell.study, dataset=dataset)
    # A worker was sent the very source that the key was made from, and may lack the file.
    if code_of(prepared, cell.spec) != cell.plug_ins and not plugins.were_brought():
        raise RunError("its source changed after it was loaded; start the comparison afresh")
    rate = cell.factor * prepared.learning_rate(
        prepared.defenses[cell.spec].calibrated(prepared.plan)
    )
    if cell.purpose in ("training", "forecast"):
        return _unstaged(prepared, cell, rate)
    system = Simulation(prepared)
    source, questions = system.source(cell.spec, rate), system.questions()
    if cell.purpose != "first attack":
        return CellRun(run=scored(system, measure(source, questions)).run)
    unaware = None
    if _changes_shadows(source.federation.protocol):
        unaware = _Unaware(prepared.game, prepared.protocol(Chain(), rate))
    measurement, answer = _measured_beside(source, questions, unaware)
    run = scored(system, measurement).run
    leaks = answer.of(Leakage) if unaware else run.leakage
    naive = [Naive(property=x.property, auc=x.auc, gain_bits=x.gain_bits) for x in leaks]
    embedding = _embedding(measurement) if prepared.data.shows_records else None
    return CellRun(run=run.model_copy(update={"embedding": embedding, "naive": naive}))


def _unstaged(prepared: PreparedStudy, cell: Cell, rate: float) -> CellRun:
    """One training serves to tune the rate, to score the model and to forecast its leaks."""
    system = Simulation(prepared.unstaged())
    source, questions = system.source(cell.spec, rate), system.questions()
    forecasting = None
    if cell.purpose == "forecast":
        assert isinstance(prepared.game, Planted)
        staged = Simulation(prepared).source(cell.spec, rate)
        forecasting = Forecasting(prepared.game, prepared.probes, staged)
    measurement, answer = _measured_beside(source, questions, forecasting)
    run = scored(system, measurement).run
    # Half of the attacker's rows validate, so that no choice is made on the held-out ones.
    data = source.federation.data
    scores = utilities(*predicted(source, data.split.attacker[data.attacker_folds[1]]))
    merit = scores.get(run.metric, scores["accuracy"])
    tuning = Tuning(
        factor=cell.factor, validation_accuracy=scores["accuracy"], validation_metric=merit
    )
    if not forecasting:
        return CellRun(run=run, tuning=tuning)
    (leak,) = answer.of(ForecastLeak)
    forecast = Forecast(
        **dict(leak),
        defense=cell.spec,
        merit=merit,
        gain_bound_bits=source.bounds.of_messages(2, 1),
        run_gain_bound_bits=source.bounds.of_site(),
    )
    return CellRun(run=run, tuning=tuning, forecast=forecast)


def _measured_beside(
    source: Source, questions: list[Question], game: Game | None
) -> tuple[Measurement, Answer]:
    """Measure, and let our attacker play any further `game` on the same rounds, with no verdict."""
    beside = [Question(game, questions[0].attack)] if game else []
    challengers = measure(source, [*questions, *beside]).challengers
    answer = challengers[-1].answer(References()) if game else Answer()
    return Measurement(source, questions, challengers[: len(questions)]), answer


def _changes_shadows(protocol: Protocol) -> bool:
    """Otherwise the defense lies wholly in the shared weights, which any attacker has."""
    defense = protocol.defense
    draws = any(isinstance(layer, RandomLayer) for layer in protocol.model.modules())
    in_the_gradient = defense.on_gradient and not protocol.sharing.activations
    in_the_rows = defense.on_message or protocol.erased
    return bool(draws or in_the_gradient or in_the_rows or protocol.state_shapes_messages)


def _embedding(measurement: Measurement) -> Embedding | None:
    """Picture what was sent; or, where that is gradients, the trained model's own features."""
    source, secrets = measurement.source, measurement.questions[0].game.secrets
    data, known = source.truth.data, source.knowledge
    if not secrets:
        return None
    if (sent := measurement.challengers[0].representation()) is None:
        rows = some_of(data.split.held_out, known.plan.max_records, known.seed)[:POINTS]
        network = known.protocol.network(known.device)
        network.load(source.trained.weights, source.trained.statistics)
        network.draw_from(torch_rng(known.seed, "embedding", device=known.device))
        with network.predicting():
            features = network.encode(data.records.take(rows, known.device))[0]
        sent = features.flatten(1).cpu().numpy(), rows
    return Embedding(
        points=in_two_dimensions(sent[0], integer_seed(known.seed, "embedding")),
        labels=data.labels.codes[sent[1]].tolist(),
        property=secrets[0].rule,
        secrets=secrets[0].codes[sent[1]].tolist(),
    )
