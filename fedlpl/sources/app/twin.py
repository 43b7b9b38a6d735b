"""A recorded app as a simulation, so that defenses can be tried on its own model and records."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fedlpl.config.optimizers import Optimizer, optimizer_name
from fedlpl.config.study import Study
from fedlpl.data.properties import Property
from fedlpl.defenses.registry import parse_defense
from fedlpl.errors import InputError
from fedlpl.federation.data import FederatedData
from fedlpl.games.batches import Natural
from fedlpl.models.architectures import linear
from fedlpl.models.network import Network, with_weights
from fedlpl.preparation.prepare import plan_of
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.secrets import with_probes
from fedlpl.runtime.devices import CPU
from fedlpl.sources.app.source import RecordedApp
from fedlpl.training.surrogate import LocalTraining

# What a search may change, and a study's own defense, which is none.
FREE_IN_AN_APP = ("rounds", "batch_size", "learning_rate", "defense")

_OWN_MODEL = "the app's"
_MAX_BATCH, _MAX_STEPS = 4096, 100  # that a study takes


@dataclass(frozen=True)
class Twin:
    """An app's records as it encodes them, its first model, and the `study` of its recipe."""

    data: FederatedData
    model: nn.Sequential
    secrets: list[Property]
    study: Study

    def prepare(self, study: Study) -> PreparedStudy:
        """Return a variant of its study laid out, or raise an InputError if a defense is unfit."""
        data, model, sharing = self.data, self.model, study.sharing
        if study.model == "linear":
            network = Network(model, CPU)
            outputs = network.outputs(data.records.subset(data.public[:2])).shape[1]
            model = linear(tuple(data.records.inputs.shape[1:]), outputs)
        filled = {"model": study.model or _OWN_MODEL, "rounds": study.rounds or self.study.rounds}
        if sharing.local_steps and not study.local_epochs:
            filled["local_steps"] = study.local_steps or sharing.local_steps
        study, game, cut = study.model_copy(update=filled), Natural(), len(model) - 1
        plan = plan_of(study, game, model, cut, data)
        defenses = {spec: parse_defense(spec) for spec in study.defense or ()}
        if faults := [fault for each in defenses.values() for fault in each.problems(plan)]:
            raise InputError(faults)
        prepared = PreparedStudy(study, "", data, model, cut, None, defenses, plan, game)
        return with_probes(prepared, self.secrets, Problems())


def twin_of(app: RecordedApp) -> Twin | str:
    """Return the app's twin, or say why it has none."""
    data, model, settings = app.data, app.model, app.settings
    first = next(app.views())
    if len(data.records) < len(data.units) or not app.truth.known or app.truth.by_round:
        return "that needs every client's records, with their inputs, in --truth"
    if not all(map(len, data.partitions)):
        return "--truth has no records of some clients"
    if model.local[0] or first.statistics is not None:
        return "the clients keep layers of their own, or send more than their weights"
    if model.doubt or not (data.records.loss.predicts_labels and app.imitation.of_predictions):
        return "the app's loss is not one of predicting a label"
    given: dict[str, Any] = {"seed": settings.seed, "metric": settings.metric, "defense": "none"}
    given |= {"clients": len(data.partitions), "rounds": app.rounds, "model": _OWN_MODEL}
    given |= {"effort": settings.effort or 1.0, "game": "natural", "examples": settings.examples}
    given |= {} if settings.device == "auto" else {"device": settings.device}
    if (asked := round(len(app.sizes) / len(app.draws))) < len(data.partitions):
        given["clients_per_round"] = asked
    start = with_weights(model.readable, first.weights, None)
    return Twin(data, start, list(app.game.secrets), Study(**given | _recipe(app)))


def _recipe(app: RecordedApp) -> dict[str, Any]:
    """Return the settings of its clients' training. The user's own is taken for one epoch."""
    training, typical = app.imitation.surrogate.training, app.budget.records
    if not isinstance(training, LocalTraining):
        return {"share": "updates", "local_epochs": 1}
    size, optimizer = min(training.batch_size or typical, _MAX_BATCH), training.optimizer
    found: dict[str, Any] = {"batch_size": size, "learning_rate": float(f"{training.rate:.2g}")}
    if training.steps_for(typical) == 1 and optimizer == Optimizer():
        return found  # which is a gradient
    name = optimizer_name(optimizer)
    own = ",".join(f"{key}={x}" for key, x in optimizer.model_dump(exclude_defaults=True).items())
    found |= {"share": "updates", "optimizer": f"{name}:{own}".rstrip(":")}
    steps = {"local_steps": training.steps} if training.steps else {"local_epochs": training.epochs}
    found |= {name: min(count, _MAX_STEPS) for name, count in steps.items()}
    return found | ({"prox": training.prox} if training.prox else {})
