"""The contract that every defense keeps, checked on a small sample of Adult."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.property.knowledge import Pool, Sampler
from fedlpl.config.study import Study
from fedlpl.core import Game, Source
from fedlpl.data import adult
from fedlpl.data.dataset import Dataset
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.custom import STATE_REMEDY, checked_protect
from fedlpl.defenses.eraser import fit_eraser
from fedlpl.defenses.turn import State, Step
from fedlpl.errors import InputError, RunError
from fedlpl.federation.base import Clients
from fedlpl.games.batches import Planted
from fedlpl.models.network import Records
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.runtime.threads import single_threaded
from fedlpl.sharing.ways import SHARINGS
from fedlpl.sources.live import Simulation
from fedlpl.training.step import Trainer
from fedlpl.training.virtual import messages

_ROWS = 1500
_BATCH = 8
_LOCAL_STEPS = 2
_ROUNDS = 3
_DRAWS = 24
_STANDARD_ERRORS = 6  # a sound defense is accused about once in a million
_ROUNDING = 2e-3  # of a message's length
_LEARNING_RATE = 0.01


def check_defense(spec: str) -> list[str]:
    """Check a defense, written as for `--defense`, and raise InputError with all that it breaks.

    Returns the ways of sharing in which it applies, and so was checked.
    """
    if spec is None:  # a study would take that for its default defenses
        raise InputError("check_defense takes a defense, and got None")
    checked, refusals, faults = [], [], []
    for way, sharing in SHARINGS.items():
        settings = {"share": sharing.share, "setting": sharing.setting}
        steps = _LOCAL_STEPS if sharing.local_steps else None
        study = Study(
            defense=spec,
            sensitive="sex",
            clients=2,
            batch_size=_BATCH,
            device="cpu",
            local_steps=steps,
            **settings,
        )
        try:
            prepared = prepare(study, dataset=_sample())
        except InputError as error:
            refusals.append(error)
            continue
        checked.append(way)
        with single_threaded():
            faults += _faults(prepared)
    if not checked:
        raise refusals[0]
    if faults:
        raise InputError(f"--defense {spec}: {fault}" for fault in dict.fromkeys(faults))
    return checked


@cache
def _sample() -> Dataset:
    dataset = adult.load(None)
    return replace(dataset, table=dataset.table.iloc[:_ROWS])


def _faults(prepared: PreparedStudy) -> list[str]:
    (defense,) = (chain.calibrated(prepared.plan) for chain in prepared.defenses.values())
    try:
        if faults := list(_row_faults(defense, prepared.plan.message_size)):
            return faults  # the other checks would only repeat them
        source = Simulation(prepared).source(next(iter(prepared.defenses)), _LEARNING_RATE)
        return [*_round_faults(source.federation.clients), *_shadow_faults(source, prepared.game)]
    except InputError as error:
        return error.problems
    except RunError:
        return ["a client's gradient is not finite on ordinary records; weaken the defense"]


def _row_faults(defense: Chain, size: int) -> Iterator[str]:
    def sent(rows: Tensor, seed: int = 0) -> Tensor:
        return checked_protect(defense, rows.clone(), torch_rng(seed, "contract"))

    rows = normalize(torch.randn(3, size, generator=torch_rng(0, "contract rows")))
    first = sent(rows)
    if not all(sent(tried).isfinite().all() for tried in (rows[:1], 0 * rows, 1e3 * rows)):
        yield "protect returned NaN or infinity for a zero or a long message; guard its divisions"
    elif not torch.equal(first, sent(rows)):
        yield (
            "protect gave two results for one input and one seed; draw only from the generator "
            f"that it is given, and {STATE_REMEDY}"
        )
        return
    if not torch.equal(first[0], sent(rows * torch.tensor([[1.0], [-9.0], [5.0]]))[0]):
        yield "one row's result depends on the other rows; reduce along dim=1 only"
    twins = [sent(rows[[0, 0]], seed) for seed in range(8)]
    is_random = any(not torch.equal(twins[0], other) for other in twins)
    if is_random and all(torch.equal(*pair) for pair in twins):
        yield "all rows get the same noise, which a difference cancels; draw it for each row"


def _round_faults(clients: Clients) -> Iterator[str]:
    """Clients share a worker's trainer, and may move to another's, with only their state."""
    protocol, device = clients.protocol, clients.device
    try:
        traveled = pickle.dumps(protocol)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        yield f"it cannot be sent to a worker ({error}); keep only plain values in it"
        return
    shared = Trainer(protocol, device)
    weights = shared.network.weights.clone()
    staying: list[State] = [{}, {}]
    moving: State = {}
    for number in range(_ROUNDS):
        batches = [
            clients.records.take(rows[number * _BATCH :][:_BATCH], device)
            for rows in clients.schedule.partitions
        ]
        steps = [_step(number, state) for state in staying]
        sent, _ = (_turn(shared, weights, *turn) for turn in zip(batches, steps, strict=True))
        fresh = Trainer(pickle.loads(traveled), device)
        if not torch.equal(sent, _turn(fresh, weights, batches[0], _step(number, moving))):
            yield "a client's message depends on which worker makes it; " + STATE_REMEDY
            return


def _turn(trainer: Trainer, weights: Tensor, batch: Records, step: Step) -> Tensor:
    """All that a client sends for one batch."""
    protocol = trainer.protocol
    if protocol.sharing.split:
        rows = trainer.forward(weights, batch, step)
        return torch.cat([rows.flatten(), trainer.backward(weights, batch, rows.tanh(), step)])
    gradient = trainer.message(
        weights, [batch] * (_LOCAL_STEPS if protocol.sharing.local_steps else 1), step
    )
    if not protocol.sharing.activations:
        return gradient
    eraser = fit_eraser(trainer.moments(weights, batch, step)) if protocol.erased else None
    return torch.cat([gradient, trainer.release(weights, batch, step, eraser).flatten()])


def _shadow_faults(source: Source, game: Game) -> Iterator[str]:
    """Only gradients have a shortcut. Other shadows are made by the client's own code."""
    protocol, device = source.knowledge.protocol, source.knowledge.device
    if protocol.sharing.activations or protocol.sharing.local_steps:
        return
    assert isinstance(game, Planted)
    knowledge = game.knowledge(source)
    # Large enough that no record repeats in a batch: its copies would share one random draw.
    pool = Pool(knowledge, knowledge.auxiliary.folds[0], 8 * _BATCH, numpy_rng(0, "contract"))
    batch = pool.ordinary()
    records = [pool.records.take(rows, device) for rows in batch.steps]
    client = Trainer(protocol, device, stacking=False)
    shadow, sampler = Trainer(protocol, device), Sampler(knowledge)
    weights = client.network.weights.clone()
    state: State = {}
    shadow_state: State = {}
    for number in range(_ROUNDS):
        client.message(weights, records, _step(number, state))
        shadow.message(weights, records, _step(number, shadow_state))

    def real(draw: int) -> Tensor:
        return client.message(weights, records, _step(draw, dict(state)))

    def imitated(draw: int) -> Tensor:
        gradients = sampler.sample(weights, pool, shadow_state).gradients
        generator = torch_rng(draw, "contract shadows")
        steps = [Step(_BATCH, 1.0, generator, dict(shadow_state)) for _ in range(2)]
        batches = [batch.steps, batch.steps]
        return messages(shadow, weights, None, pool.records, batches, steps, gradients)[0][1]

    if _differ(real, imitated):
        yield (
            "the attacker's shadow messages are not distributed as the client's, so its scores "
            "would be too low; treat a row the same however many come in one call"
        )


def _differ(one: Callable[[int], Tensor], other: Callable[[int], Tensor]) -> bool:
    """By the mean of a message's length, and of its part along a typical message."""
    along = normalize(torch.stack([one(_DRAWS + draw) for draw in range(4)]).mean(dim=0), dim=0)
    first, second = (
        np.array([[float(sent.norm()), float(sent @ along)] for sent in map(make, range(_DRAWS))])
        for make in (one, other)
    )
    error = np.sqrt((first.var(axis=0) + second.var(axis=0)) / (_DRAWS - 1))
    allowed = _STANDARD_ERRORS * error + _ROUNDING * first[:, 0].mean()
    return bool((abs(first.mean(axis=0) - second.mean(axis=0)) > allowed).any())


def _step(seed: int, state: State) -> Step:
    return Step(_BATCH, 0.1, torch_rng(seed, "contract step"), state)
