"""One contract, for every registered modality, and for one from outside."""

from dataclasses import replace

import pytest
import torch

import fedlpl
from fedlpl.modalities.base import Modality, paired
from fedlpl.modalities.registry import MODALITIES
from fedlpl.modalities.spaces import Table
from fedlpl.preparation.prepare import prepare
from fedlpl.results.benchmark import Pairs
from fedlpl.sources.live import Simulation


@pytest.mark.parametrize("name", MODALITIES)
def test_every_modality_keeps_it(name, samples, federate):
    modality, dataset = MODALITIES[name], samples[name]
    quick = {"clients": 2, "rounds": 1, "batch_size": 4, "device": "cpu"}
    scenario = prepare(fedlpl.Study(sensitive="none", defense="none", **quick), dataset=dataset)
    assert scenario.data.modality is modality
    assert len(scenario.data.records) == len(dataset)
    (view,) = federate(scenario)[2]
    assert not torch.equal(view.weights, view.next_weights)

    # Only the attacker's rows and the schema leave a mark on the encoding.
    split = scenario.data.split
    other = replace(split, training=split.training[:10], held_out=split.training[10:])
    encoded = modality.encoded(dataset, scenario.data.inputs, other, scenario.study)[0]
    assert torch.equal(encoded, scenario.data.records.inputs)

    space = Simulation(scenario).source("none").knowledge.before_training.space
    true, others = scenario.data.records.take(
        scenario.data.split.attacker[:8], scenario.device
    ).inputs.split(4)
    right, wrong = (paired(space, true, guess) for guess in (true.flip(0), others))
    torch.testing.assert_close(right.guessed, right.true)
    perfect, blind = (modality.recovery(space, pairs, {}) for pairs in (right, wrong))
    assert next(iter(perfect)) == modality.headline
    assert all(
        perfect[metric].double().mean() > blind[metric].double().mean() for metric in perfect
    )
    shown = [modality.example(space, scenario.data.encoding, pairs) for pairs in (right, wrong)]
    assert shown[0] != shown[1]


class Ages(Modality):
    """A record is an age in centuries, and the same counted down."""

    rounds, bench_batch_size, bench_trials = 3, 1, 2
    headline = "right_decade"

    def encoded(self, dataset, inputs, split, study):
        age = torch.tensor(dataset.table["age"].to_numpy() / 100 + 0.005, dtype=torch.float32)
        return torch.stack([age, 1 - age], dim=1), None

    def planted(self, inputs, holds):
        return torch.stack([inputs[:, 0], holds.float()], dim=1)

    def space(self, encoding, own, device):
        return Table([None, None], torch.zeros(2), torch.ones(2))

    def recovery(self, space, pairs, columns):
        return {"right_decade": (10 * pairs.true[:, 0]).long() == (10 * pairs.guessed[:, 0]).long()}

    def example(self, space, encoding, pairs):
        return Pairs(columns=["decade"])


def test_one_from_outside_runs(samples, monkeypatch):
    monkeypatch.setitem(MODALITIES, "ages", Ages())
    dataset = replace(samples["table"], modality="ages")
    monkeypatch.setattr("fedlpl.data.catalog.load", lambda *_, **__: dataset)
    where = {"engine": "local", "device": "cpu", "defense": "none", "sensitive": "none"}
    assert fedlpl.run(fedlpl.Study(**where)).study["rounds"] == 3
    found = fedlpl.run_bench(fedlpl.Bench(attack="analytic", **where))
    assert [(x.metric, x.score, x.trials) for x in found.results] == [("right_decade", 1, 2)]
    assert found.examples[0].columns == ["decade"]
