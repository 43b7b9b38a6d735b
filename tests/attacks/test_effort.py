"""`--effort` multiplies every attacker's budget."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedlpl import Study
from fedlpl.attacks.attribute import AttributeAttack, AttributeKnowledge, Clause, best_rule
from fedlpl.attacks.property.shadows import BatchShadows, ClientShadows
from fedlpl.attacks.registry import parse_attack
from fedlpl.config.attack import AttackSettings
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.heuristics import Noise
from fedlpl.defenses.turn import Step
from fedlpl.errors import InputError
from fedlpl.models.network import Records
from fedlpl.sharing.view import RecordView
from fedlpl.sharing.ways import Inference
from fedlpl.training.step import Protocol, Trainer


@pytest.mark.parametrize(
    ("effort", "batches", "clients"), [(1, 120, 32), (2, 240, 64), (0.5, 60, 16)]
)
def test_it_multiplies_the_shadows_of_batches_and_of_clients(
    simulate, monkeypatch, effort, batches, clients
):
    made = {}
    for kind in (BatchShadows, ClientShadows):

        def counting(self, *given, trials=kind.trials):
            made[type(self)] = len(self.folds)
            return trials(self, *given)

        monkeypatch.setattr(kind, "trials", counting)
    result = simulate(rows=3000, rounds=2, sensitive="sex", probes=20, effort=effort)
    assert made == {BatchShadows: batches, ClientShadows: clients}
    assert result.runs[0].whole_run[0].verdict == "leaks"


def test_it_multiplies_the_steps_of_a_search_unless_they_are_set(scenario_of, intercepted):
    _, known = intercepted(scenario_of(rows=1000, sensitive="sex", game="natural", effort=2))
    searches = (parse_attack(spec) for spec in ("tableak-plus", "tableak-plus:steps=600"))
    assert [x.affordable_steps(x.steps, known) for x in searches] == [1200, 600]


def test_it_reaches_the_attacker_of_an_app(recorded_app):
    assert recorded_app(clients=4, rounds=1, effort=0.2).settings.effort == 0.2


@pytest.mark.parametrize("effort", [0, -1, 1e9, float("nan")])
def test_one_out_of_range_is_refused(effort):
    with pytest.raises(InputError, match="--effort"):
        Study(effort=effort)
    with pytest.raises(InputError, match="--effort"):
        AttackSettings(folder=".", effort=effort)


def test_it_buys_a_stronger_attack_on_noisy_records():
    """One of 40 features is the secret, and 150 records are too few to find it through noise."""
    draws, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    secrets = np.arange(3150) % 2
    inputs = 0.01 * torch.randn(len(secrets), 40, generator=draws)
    inputs[:, 0] = torch.from_numpy(secrets - 0.5)
    records = Records(inputs, torch.zeros(len(secrets), dtype=torch.int64))
    auxiliary, victims = records.subset(np.arange(150)), records.subset(np.arange(150, 3150))
    model = nn.Sequential(nn.Identity(), nn.Linear(40, 2))
    protocol = Protocol(model, Chain((Noise(scale=12),)), Inference(), 0.1)
    trainer = Trainer(protocol, cpu)
    sent = trainer.release(weights := trainer.network.weights, victims, Step(1, 1.0, draws, {}))

    def auc(effort):
        knowledge = AttributeKnowledge(protocol, auxiliary, np.arange(150), 1, 1, 8, 0, cpu, effort)
        attacker = AttributeAttack().prepare(knowledge)
        attacker.observe(RecordView(0, weights, None, sent, victims.labels))
        scores = attacker.guess(secrets[:150], np.log([[0.5, 0.5]])).scores
        assert best_rule(attacker.examples, [Clause("a", "a=1", secrets[:150] == 1)]) == "a=1"
        return roc_auc_score(secrets[150:], scores[:, 1] - scores[:, 0])

    best = roc_auc_score(secrets[150:], sent[:, 0])
    one_each, usual, most = map(auc, (0.25, 1, 16))
    assert most > max(one_each + 0.05, best - 0.04)
    assert one_each + 0.02 < usual < most  # with so few records, it takes several of each unasked
