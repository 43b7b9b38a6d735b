"""A prepared study as a trace stores it, so that a replay reads no data and fills in no default."""

from dataclasses import dataclass, replace
from typing import Any

from fedlpl.config.study import Study
from fedlpl.data.dataset import Reading
from fedlpl.data.encoding import Labels
from fedlpl.data.properties import Property
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.federation.data import FederatedData
from fedlpl.games.whole_run import Probes
from fedlpl.modalities.registry import MODALITIES
from fedlpl.models.network import LOSSES
from fedlpl.preparation import own_model
from fedlpl.preparation.conflicts import conflicts
from fedlpl.preparation.notices import game_notices
from fedlpl.preparation.prepare import prepare, shows_records, starting_model
from fedlpl.preparation.prepared import PreparedStudy, on_clients
from fedlpl.preparation.problems import Problems
from fedlpl.preparation.replay_settings import is_built_in
from fedlpl.preparation.secrets import kind_of, read_secrets, with_probes
from fedlpl.runtime.devices import device_here
from fedlpl.storage.values import typed


@dataclass(frozen=True)
class Wording:
    """What a result says of the data. With `--examples` it may quote cells and people's ids."""

    readings: tuple[Reading, ...]
    notices: tuple[str, ...]
    classes: tuple[str, ...]


def parts_of(prepared: PreparedStudy) -> dict[str, Any]:
    """Return what a study is made of, but for its code and what its settings spell out."""
    study, data = prepared.study, prepared.data
    # The encoded records stand for the images, signals and texts.
    dataset = replace(data.dataset, images=None, signals=None, texts=None, implied={})
    plan = vars(prepared.plan)
    return {
        "data": replace(data, dataset=dataset, encoding=data.modality.stored(data.encoding)),
        "plan": {name: plan[name] for name in plan if name not in ("sharing", "optimizer")},
        "game": prepared.game,
        # Also where it had no probes, since a replay may ask for some.
        "run_secrets": read_secrets(study, data.dataset, Probes(), Problems()),
        "defenses": {
            spec: {"given": _links(defense), "calibrated": _links(prepared.calibrated(spec))}
            for spec, defense in prepared.defenses.items()
            if is_built_in(spec)
        },
    }


def wordings_of(prepared: PreparedStudy) -> dict[str, Wording]:
    """Return what a replay says of the data, without `--examples` and with it."""
    own = plain = _wording(prepared)
    if prepared.study.examples and prepared.data.dataset.readings:
        changes = {"examples": False, "out": None, "engine": "local", "ray_address": None}
        plain = _wording(prepare(prepared.study.model_copy(update=changes)))
    return {"plain": plain, "examples": own}


def restored(study: Study, parts: dict[str, Any]) -> PreparedStudy:
    """Return the study that had these parts. Its model and plug-ins are built from their code."""
    problems = Problems(conflicts(study))
    problems.attempt(device_here, study.device)
    defenses, recorded = problems.each(parse_defense, study.defense), {}
    if problems.found:
        raise problems.error()
    for spec, links in parts["defenses"].items():
        recorded[spec] = _with_settings(defenses[spec], links["calibrated"])
        defenses[spec] = _with_settings(defenses[spec], links["given"])
    data = _data(study, parts)
    tokens = data.modality.vocabulary_size(data.encoding)
    built = starting_model(
        study, data.records, data.classes, data.split, tokens, defenses, problems
    )
    if built is None:
        raise problems.error()
    plan = typed(Plan, parts["plan"] | {"sharing": study.sharing, "optimizer": on_clients(study)})
    prepared = PreparedStudy(
        study=study,
        command=study.command(),
        data=data,
        model=built.model,
        cut=built.cut,
        local=built.local,
        defenses=defenses,
        plan=plan,
        game=typed(kind_of(study), parts["game"]),
        recorded_defenses=recorded,
    )
    prepared = with_probes(prepared, typed(list[Property], parts["run_secrets"]), problems)
    if problems.found or (problems := Problems(own_model.run_problems(prepared))).found:
        raise problems.error()
    return prepared.with_data(dataset=data.dataset.noting(*game_notices(prepared)))


def _wording(prepared: PreparedStudy) -> Wording:
    """The games' notices are left out, since they follow from settings that a replay may change."""
    dataset, of_games = prepared.data.dataset, set(game_notices(prepared))
    notices = tuple(notice for notice in dataset.notices if notice not in of_games)
    return Wording(dataset.readings, notices, prepared.data.labels.classes)


def _data(study: Study, parts: dict[str, Any]) -> FederatedData:
    fields = parts["data"]
    modality, records = MODALITIES[fields["dataset"]["modality"]], fields["records"]
    polymorphic = {
        "records": records | {"loss": typed(LOSSES[study.objective], records["loss"])},
        "encoding": modality.restored(fields["encoding"], study),
    }
    data = typed(FederatedData, fields | polymorphic)
    said = typed(Wording, parts["wordings"]["examples" if study.examples else "plain"])
    return replace(
        data,
        dataset=replace(data.dataset, readings=said.readings, notices=said.notices),
        labels=Labels(data.labels.codes, said.classes),
        shows_records=shows_records(study, data.dataset),
    )


def _links(defense: Chain) -> list[dict[str, Any]]:
    return [link.model_dump(mode="json") for link in defense.links]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _with_settings(defense: Chain, stored: list[dict[str, Any]]) -> Chain:
    """Give each link the settings that it had, where today's defaults differ."""
    links = []
    for link, now, then in zip(defense.links, _links(defense), stored, strict=True):
        changed = {x: _as_tuples(then[x]) for x in then if then[x] != now.get(x)}
        links.append(link.model_copy(update=changed))
    return Chain(tuple(links))
