"""A recorded app as a federation whose clients are imitated, which is what every game takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedlpl.common.arrays import Floats, Ints
from fedlpl.config.optimizers import Optimizer, Strategy
from fedlpl.core import Truth
from fedlpl.data.encoding import Category, Encoding, Labels, Number
from fedlpl.data.split import Split
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.plan import Plan
from fedlpl.federation.base import Clients, Federation
from fedlpl.federation.data import FederatedData
from fedlpl.federation.schedule import ClientSampler, Draw, Recorded, Schedule
from fedlpl.sharing.view import View
from fedlpl.sharing.ways import Updates
from fedlpl.sources.app.data import OwnRows
from fedlpl.sources.app.imitation import Imitation
from fedlpl.sources.app.model import AppModel
from fedlpl.sources.app.run import AppRun
from fedlpl.sources.app.truth import ClientRecords
from fedlpl.sources.budget import ImitationBudget
from fedlpl.training.batching import Batching
from fedlpl.training.observers import Observer
from fedlpl.training.recipe import Recipe
from fedlpl.training.step import Protocol
from fedlpl.training.surrogate import BATCH_SIZE, LocalTraining

_USUAL_SPREAD = (0.5, 2.0)

Sizes = dict[tuple[int, int], int]  # the records behind each update, by round and client
Draws = dict[int, dict[int, Draw]]  # their rows, likewise


@dataclass(frozen=True, kw_only=True)
class AppTruth(Truth):
    """What the user told us of an app's clients, which may be nothing but their sizes.

    Attributes:
        heard: The clients that sent a finite update, each with its id and its name.
        usual: Each label's share among the attacker's records.
    """

    heard: dict[int, tuple[int, str]]
    sizes: Mapping[tuple[int, int], int]
    budget: ImitationBudget
    usual: Floats

    @property
    def names(self) -> dict[int, tuple[int, str]]:
        return self.heard

    @property
    def probe_rows(self) -> Ints:
        """Those of `--data` that the attacker does not get, since `--truth` may lack the inputs."""
        return self.data.split.held_out

    def label_counts(self, view: View, client: int) -> Ints:
        """Without the truth they are only the usual mix, at the size that the client reported."""
        if self.known:
            return self.budget.shrunk(super().label_counts(view, client))
        return self.budget.shrunk(self.usual * self.sizes[view.number, client])

    def size(self, client: int) -> int:
        """Return how many records lay behind its last update."""
        return self.sizes[max(key for key in self.sizes if key[1] == client)]


def app_data(
    own: OwnRows, truth: ClientRecords | None, parts: list[Ints], model: AppModel, clients: int
) -> FederatedData:
    """Return the user's records, with the truth's rows after those of `--data`.

    The attacker gets all `parts` of `--data` but the last, which is held out.
    """
    count, records = len(own.records), own.records
    labels = np.concatenate([records.labels.numpy(), *([truth.labels] if truth else [])])
    if truth and truth.records:
        theirs = truth.records.tensors()
        joined = {name: torch.cat([x, theirs[name]]) for name, x in records.tensors().items()}
        records = replace(records, **joined)  # type: ignore[arg-type]
    held: list[list[Ints]] = [[np.zeros(0, dtype=np.int64)] for _ in range(clients + 1)]
    for (client, _), rows in truth.rows.items() if truth else ():
        held[client].append(rows + count)  # strangers go last
    *folds, spare = parts
    attacker, inputs = np.concatenate(folds), own.records.inputs
    is_table = inputs.dim() == 2 and inputs.is_floating_point()
    return FederatedData(
        dataset=own.rows.dataset,
        records=records,
        labels=Labels(labels, tuple(map(str, range(model.labels)))),
        inputs=own.rows.columns or tuple(own.rows.dataset.table.columns),
        encoding=encoding_of(inputs[attacker], own.rows.columns) if is_table else None,
        units=np.arange(len(labels)),
        split=Split(attacker, spare, np.arange(count, len(labels))),
        partitions=[np.concatenate(rows) for rows in held[:clients]],
        attacker_folds=np.split(np.arange(len(attacker)), [len(folds[0])]),
    )


def app_federation(
    data: FederatedData,
    run: AppRun,
    model: AppModel,
    imitation: Imitation,
    draws: Draws,
    typical: int,
    seed: int,
) -> Federation:
    """Return clients that train by the imitation, on `typical` records, in the recorded turns."""
    clients, training = len(data.partitions), imitation.surrogate.training
    protocol = Protocol(
        model=model.readable,
        defense=Chain(),
        sharing=Updates(),
        learning_rate=imitation.scale,
        cut=len(model.readable) - 1,
        surrogate=imitation.surrogate,
        recipe=Recipe(training.optimizer if isinstance(training, LocalTraining) else None),
    )
    recorded = Recorded({number: list(own) for number, own in draws.items()}, draws.__getitem__)
    sampler = ClientSampler(seed, clients, clients)
    schedule = Schedule(seed, data.partitions, Batching(BATCH_SIZE), sampler, recorded)
    size = sum(parameter.numel() for parameter in model.readable.parameters())
    turns = np.bincount([client for own in draws.values() for client in own])
    plan = Plan(
        Updates(), clients, len(run.numbers), 1, typical, typical, size, max_turns=int(turns.max())
    )
    observer = Observer("aggregate" if run.secure == "mean" else "server")
    imitated = Clients(protocol, data.records, schedule, model.device)
    return Federation(data, plan, imitated, observer, Optimizer(), Strategy())


def encoding_of(inputs: Tensor, names: Sequence[str] | None) -> Encoding:
    """A run of features of which each row has exactly one is a category, and the rest numbers.

    >>> import torch
    >>> [x.name for x in encoding_of(torch.tensor([[0.5, 1, 0], [2, 0, 1]]), None).columns]
    ['x0', 'x1 to x2']
    """
    names = names or [f"x{at}" for at in range(inputs.shape[1])]
    flags, columns, at = ((inputs == 0) | (inputs == 1)).all(dim=0), list[Number | Category](), 0
    while at < len(names):
        end, taken = at, inputs[:, at] * 0
        while end < len(names) and flags[end] and (taken + inputs[:, end]).max() <= 1:
            end, taken = end + 1, taken + inputs[:, end]
        if end > at + 1 and bool(taken.all()):
            name = f"{names[at]} to {names[end - 1]}"
            columns.append(Category(name, slice(at, end), tuple(names[at:end])))
        else:
            own, end = inputs[:, at], at + 1
            low, high, whole = float(own.min()), float(own.max()), bool((own % 1 == 0).all())
            columns.append(Number(names[at], slice(at, end), 0.0, 1.0, low, high, whole))
        at = end
    return Encoding(tuple(columns))


def is_standardized(inputs: Tensor, encoding: Encoding) -> bool:
    """Say whether a tolerance in standard deviations suits most of its numbers as they are."""
    numbers = [x.features.start for x in encoding.columns if isinstance(x, Number)]
    low, high = _USUAL_SPREAD
    return not numbers or low < float(inputs[:, numbers].std(dim=0).median()) < high
