"""What a result says was studied: the settings, the data, the threat model and who took part."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import pandas as pd

from fedlpl.common.words import counted
from fedlpl.config.fields import flag
from fedlpl.config.parts import RecipeSettings
from fedlpl.data.bins import classes_of
from fedlpl.data.dataset import FEW, Reading, is_numeric
from fedlpl.games.property import knowledge_in_words
from fedlpl.preparation.people import names_people
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.simulation import ColumnReading, Data, Participation

_NAMED_VALUES = 3


def description(prepared: PreparedStudy) -> dict[str, Any]:
    """Return those fields of a result."""
    plan = prepared.plan
    asked = prepared.study.sampled * plan.rounds
    sent = round((plan.mean_senders or plan.clients) * plan.rounds)
    return {
        "version": version("fedlpl"),
        "command": prepared.command,
        "study": prepared.study.shown(),
        "data": data_summary(prepared),
        "threat_model": list(threat_model(prepared)),
        "participation": Participation(
            asked=asked, dropped_out=asked - sent, most_rounds=plan.turns
        ),
    }


def data_summary(prepared: PreparedStudy) -> Data:
    """Return what a result says of the data, and of who holds how much of it."""
    dataset = prepared.data.dataset
    return Data(
        name=dataset.name,
        credit=dataset.credit,
        rows=len(dataset),
        attacker_rows=len(prepared.data.split.attacker),
        held_out_rows=len(prepared.data.split.held_out),
        client_rows=[len(rows) for rows in prepared.data.partitions],
        sites=list(site_names(prepared)),
        classes=list(prepared.data.labels.classes),
        notices=list(dataset.notices),
        columns=[
            ColumnReading(name=r.name, kind=r.kind, role=_role(r, prepared), detail=r.detail)
            for r in dataset.readings
        ],
        bins=dict(_bins(prepared)),
    )


def _role(reading: Reading, prepared: PreparedStudy) -> str:
    name = reading.name
    if reading.dropped:
        return "input" if reading.is_the_input else "dropped"
    roles = {
        "task": name in prepared.data.dataset.sources(prepared.study.task or ()),
        "group": name == prepared.data.dataset.person,
        "input": name in prepared.data.inputs,
        "secret": any(
            name in about.columns for about in (*prepared.game.secrets, *prepared.probes.secrets)
        ),
    }
    return ", ".join(role for role, holds in roles.items() if holds) or "withheld"


def _bins(prepared: PreparedStudy) -> Iterator[tuple[str, list[str]]]:
    """A yes-or-no secret shows its cut in its rule."""
    dataset = prepared.data.dataset
    many_valued = (about.rule for about in prepared.game.secrets if about.values > 2)
    for name in (*(prepared.study.task or ()), *many_valued):
        column, cuts = dataset.table[name], dataset.bins.get(name, ())
        if is_numeric(column) and (cuts or column.nunique() > FEW):
            yield name, [*classes_of(column, cuts).cat.categories, *["missing"] * column.hasnans]


def site_names(prepared: PreparedStudy) -> Iterator[str]:
    """Name each client by what it holds of the column that the rows were shared by."""
    kind = prepared.study.partition.partition(":")[0]
    if kind.startswith("<") and (owners := prepared.data.dataset.owners) is not None:
        yield from owners.cat.categories
        return
    column = prepared.data.shared_by
    # People's ids are never shown, and the ends of a range are some people's values.
    if (
        column is None
        or names_people(prepared.data.dataset, column)
        or (is_numeric(column) and not prepared.data.shows_records)
    ):
        yield from (f"client {client}" for client in range(len(prepared.data.partitions)))
        return
    names = pd.Series([_values(column.iloc[rows]) for rows in prepared.data.partitions])
    parts, repeated = names.groupby(names).cumcount() + 1, names.duplicated(keep=False)
    for each, part, repeats in zip(names, parts, repeated, strict=True):
        yield f"{each} (part {part})" if repeats else each


def _values(column: pd.Series) -> str:
    if is_numeric(column):
        low, high = column.min(), column.max()
        return f"{column.name} {low:g}" + f" to {high:g}" * bool(high > low)
    held = [str(value) for value, count in column.value_counts().items() if count] or ["(missing)"]
    return ", ".join(held[:_NAMED_VALUES]) + ", …" * (len(held) > _NAMED_VALUES)


def threat_model(prepared: PreparedStudy) -> Iterator[str]:
    """Say what is sent, who sees it, what the secrets are and what the attacker is told."""
    data, plan, game, probes = prepared.data, prepared.plan, prepared.game, prepared.probes
    yield _traffic(prepared)
    yield from _recipe(prepared)
    if not (game.secrets or probes.secrets):
        yield "No attack was run."
        return
    yield from _observer(prepared)
    if probes.secrets:
        yield from probes.threat_model(data, plan)
    if game.secrets:
        yield from game.threat_model(data, plan)
    else:
        yield from knowledge_in_words(data, "batch's task labels", pooled=True)


def _traffic(prepared: PreparedStudy) -> str:
    plan, layer = prepared.plan, prepared.study.layer
    steps = counted(plan.epochs, "local epoch") if plan.epochs else f"{plan.steps} local steps"
    sent = plan.sharing.traffic(plan.batch_size, steps, layer)
    training = f"In each of {plan.rounds:,} rounds, each of {plan.clients:,} clients sends {sent}."
    if plan.mean_senders not in (None, plan.clients):
        training = f"{_attendance(prepared)} Each that takes part sends {sent}."
    if prepared.releases is None:
        return training
    released = f"activation at layer {layer}" if plan.sharing.activations else "own gradient"
    return f"{training} After training, they send each new record's {released}, once."


def _recipe(prepared: PreparedStudy) -> Iterator[str]:
    study = prepared.study
    chosen = study.model_dump(
        mode="json", include=set(RecipeSettings.model_fields), exclude_defaults=True
    )
    if chosen := {name: value for name, value in chosen.items() if name != "metric"}:
        flags = " ".join(
            f"{flag(name)} {','.join(value) if isinstance(value, list) else value}"
            for name, value in chosen.items()
        )
        yield f"The training follows {flags}. The attacker knows that, and imitates it."
    if study.keep_local:
        yield "It never sees a client's local layers, and trains its own in their place."
    for spec, defense in prepared.defenses.items():
        if defense.optimizer and not study.optimizer:
            yield f"Under {spec}, the optimizer is {defense.optimizer}."
        for words in dict.fromkeys(each for link in defense.links for each in link.in_words()):
            yield f"Under {spec}, {words}."
        yield from (f"Under {spec}, {words}." for words in defense.assumptions)
        if rules := prepared.calibrated(spec).at_server.turn_rules():
            yield (
                f"Under {spec}, clients take turns, so that none has more than {rules.most:,}, and "
                f"a round with under {rules.fewest:,} honest clients is abandoned."
            )


def _attendance(prepared: PreparedStudy) -> str:
    plan, study = prepared.plan, prepared.study
    dropping = f", and each drops out with chance {study.drop_out:g}" if study.drop_out else ""
    own = " but the attacker's" if plan.dishonest else ""
    return (
        f"In each of {plan.rounds:,} rounds, {study.sampled:,} of {plan.clients:,} clients are "
        f"asked{dropping}: {plan.mean_senders:,.1f} took part on average, and none{own} in more "
        f"than {plan.turns:,} rounds."
    )


def _observer(prepared: PreparedStudy) -> Iterator[str]:
    study = prepared.study
    if study.observer == "participant":
        yield "The attacker is client 0. It sees only the global model, round after round."
    else:
        yield "The attacker is the server, which follows the protocol but studies what it gets."
        if prepared.observer.sees_sums:
            yield "Under secure aggregation it gets only the sum of the clients' messages."
    if study.active is not None:
        yield (
            f"The attacker is active: client 0 spends {study.active:.0%} of its loss on teaching "
            "the shared model the secrets, and sends its messages undefended."
        )
