"""Describes a recorded app in the terms of a study, which is what every game takes."""

from dataclasses import replace

import numpy as np
import torch

from fedlpl.common.arrays import Ints
from fedlpl.config.attack import AttackSettings
from fedlpl.config.study import Study
from fedlpl.data.encoding import Labels
from fedlpl.data.split import Split
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.federation.scenario import Scenario
from fedlpl.runtime.randomness import numpy_rng
from fedlpl.sharing.ways import Updates
from fedlpl.sources.app.caveats import VIEWS
from fedlpl.sources.app.columns import encoding_of, is_standardized
from fedlpl.sources.app.data import OwnRows
from fedlpl.sources.app.model import CPU, AppModel
from fedlpl.sources.app.run import AppRun
from fedlpl.sources.app.truth import Truth

_SPEC = "as recorded"
_MAX_EVALUATED = 10_000


def app_scenario(
    given: AttackSettings,
    run: AppRun,
    model: AppModel,
    own: OwnRows,
    truth: Truth | None,
    parts: list[Ints],
    typical: int,
) -> Scenario:
    count, clients, records = len(own.records), len(run.names), own.records
    labels = np.concatenate([records.labels.numpy(), *([truth.labels] if truth else [])])
    holds = np.hstack([own.holds, *([truth.holds] if truth else [])])
    if truth and truth.records:
        theirs = truth.records.tensors()
        joined = {name: torch.cat([x, theirs[name]]) for name, x in records.tensors().items()}
        records = replace(records, **joined)  # type: ignore[arg-type]
    held: list[list[Ints]] = [[np.zeros(0, dtype=np.int64)] for _ in range(clients + 1)]
    for (client, _), rows in truth.rows.items() if truth else ():
        held[client].append(rows + count)  # strangers go last
    # Drawn at random, since the user's rows may be sorted by label.
    evaluated = np.sort(numpy_rng(given.seed, "evaluated").permutation(count)[:_MAX_EVALUATED])
    size = sum(parameter.numel() for parameter in model.readable.parameters())
    return Scenario(
        study=Study(
            seed=given.seed,
            clients=clients,
            share="updates",
            examples=given.examples,
            effort=given.effort or 1,
        ).model_copy(update={"model": given.model, "attacker": given.attacker or "stack"}),
        command=given.command(),
        dataset=own.rows.dataset,
        records=records,
        labels=Labels(labels, tuple(map(str, range(model.labels)))),
        inputs=own.rows.columns or tuple(own.rows.dataset.table.columns),
        encoding=None,
        units=np.arange(len(labels)),
        split=Split(np.arange(count), evaluated, np.arange(count, len(labels))),
        partitions=[np.concatenate(rows) for rows in held[:clients]],
        iid=False,
        attacker_folds=parts,
        properties=[replace(p, codes=1 * x) for p, x in zip(own.properties, holds, strict=True)],
        unscored=[],
        window=None,
        model=model.readable,
        cut=len(model.readable) - 1,
        defenses={_SPEC: Chain()},
        plan=Plan(Updates(), clients, len(run.numbers), 1, typical, typical, size),
        device=CPU,
    )


def for_records(scenario: Scenario, columns: tuple[str, ...] | None, run: AppRun) -> Scenario:
    """Return it for games about single records, whose non-members the attacker must not know."""
    if run.secure:
        run.note(VIEWS[run.secure])
    *folds, spare = scenario.attacker_folds
    split = replace(scenario.split, attacker=np.concatenate(folds), held_out=spare)
    scenario, inputs = replace(scenario, split=split), scenario.records.inputs[split.attacker]
    if inputs.dim() > 2 or not inputs.is_floating_point():
        return replace(scenario, inputs=())
    encoding = encoding_of(inputs, columns)
    if not is_standardized(inputs, encoding):
        run.note(
            "the inputs are not standardized, so a rebuilt number counts as right within so many "
            "of its own units, and not standard deviations"
        )
    return replace(scenario, encoding=encoding, inputs=tuple(x.name for x in encoding.columns))
