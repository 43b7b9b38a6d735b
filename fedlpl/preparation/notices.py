"""What the user should hear of a study that can still run."""

from collections.abc import Iterator

import numpy as np
import torch

from fedlpl.common.words import listed
from fedlpl.config.fields import flag
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Category, Encoding, Labels
from fedlpl.data.labels import restating
from fedlpl.modalities.base import AnyEncoding
from fedlpl.models.grad_samplers import skipped_parameters
from fedlpl.models.network import Network
from fedlpl.models.stages import stages_of, takes_tokens
from fedlpl.preparation.memory import crawl_notices
from fedlpl.preparation.own_model import weak_attack_notices
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.preparation.secrets import secret_notices
from fedlpl.preparation.summary import site_names

_MAX_POOL = 512  # of the attacker's records, whose gradients it holds at once
_MAX_NAMED = 12


def data_notices(
    study: Study,
    dataset: Dataset,
    labels: Labels,
    encoding: AnyEncoding,
    fitted: dict[str, int],
) -> Iterator[str]:
    """Say what the user should know of how their task and inputs were read."""
    for name in study.task or ():
        if blank := int(dataset.table[name].isna().sum()):
            yield f"{name} is missing in {blank:,} rows, which are kept as a class of their own"
    columns = encoding.columns if isinstance(encoding, Encoding) else ()
    for name in restating(dataset.table[[column.name for column in columns]], labels.codes):
        yield (
            f"{name} restates the task's label, so the model needs nothing else and the result "
            f"will not be that of a real task; if it is not a real input, pass --drop {name}"
        )
    for column in columns:
        if isinstance(column, Category) and column.pooled:
            yield (
                f"{column.name} has many categories; the model gets the commonest "
                f"{len(column.categories) - 1}, and the rest as one"
            )
    if fitted:
        flags = " ".join(f"{flag(name)} {value}" for name, value in fitted.items())
        yield (
            f"{len(dataset):,} rows are few, so this runs with {flags}; the attacker has few rows "
            'too, so "not shown" says little'
        )


def game_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Say what will not be scored, and where the attack will be weak or slow."""
    yield from secret_notices(prepared)
    yield from selection_notices(prepared)
    yield from weak_attack_notices(prepared)
    yield from skipped_notices(prepared)
    yield from crawl_notices(prepared)


def selection_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Say which sites and labels a quota leaves out of the training."""
    for spec in prepared.defenses:
        if not (data := prepared.under(spec).data).before_selection:
            continue
        if data.stayed_out:
            names = list(site_names(prepared))
            yield (
                f"under {spec}, {listed([names[x] for x in data.stayed_out], _MAX_NAMED)} cannot "
                "fill the quota and will stay out; lower records to let more sites in"
            )
        trained = data.labels.codes[np.concatenate(data.partitions)]
        if missing := data.classes - len(np.unique(trained)):
            yield (
                f"under {spec}, the quota has no record for {missing:,} of the {data.classes:,} "
                "labels, which the model cannot learn; raise records"
            )


def skipped_notices(prepared: PreparedStudy) -> Iterator[str]:
    """Name the tensors that the attacker has no per-sample gradients for."""
    model, own, cpu = prepared.model, prepared.data.split.attacker, torch.device("cpu")
    reads = prepared.probes.secrets or (prepared.game.secrets and not prepared.plan.per_record)
    if not (reads and (stages_of(model) or takes_tokens(model))):
        return
    network = Network(model, cpu)
    network.draw_from(torch.Generator().manual_seed(0))
    pool = min(max(map(len, prepared.data.attacker_folds)), _MAX_POOL)
    if names := skipped_parameters(network, prepared.data.records.take(own[:2], cpu), pool):
        yield (
            f"the attacker's filter skips {listed(names, _MAX_NAMED)}, whose gradients it cannot "
            "work out record by record; leaks through them may be understated"
        )
