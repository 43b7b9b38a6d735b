"""Defenses on a step's batch or gradient, and searches that cannot follow the client."""

import pytest
import torch
from torch import nn

import fedlpl
from fedlpl.attacks.base import Guess, MessageAttack
from fedlpl.core import Question
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.registry import parse_defense
from fedlpl.defenses.turn import Step
from fedlpl.games.messages import Reconstruction
from fedlpl.models.network import Records, seeded
from fedlpl.sharing.ways import Gradients
from fedlpl.sources.live import Frozen
from fedlpl.training.step import Protocol, Trainer

BATCH = Records(torch.tensor([[1.0, 1, 1, 1], [2, 1, 1, 3]]), torch.tensor([0, 1]))


class Halves(fedlpl.CustomBatch):
    def transform(self, inputs, targets, generator):
        return (inputs + inputs.flip(0)) / 2, (targets + targets.flip(0)) / 2


class Forgetful(fedlpl.CustomBatch):
    def transform(self, inputs, targets, generator):
        return inputs


class Idle(MessageAttack):
    searches = True

    def guess(self, seen, known):
        return Guess(known.other_records())


def gradients(defense, batch=BATCH):
    """The first and last of the model's features are large, and barely follow the input."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), 0)
    model[0].weight.data = torch.diag(torch.tensor([0.1, 1, 10, 1]))
    model[0].bias.data = torch.tensor([5.0, 0, 20, 50])
    trainer = Trainer(Protocol(model, defense, Gradients(), 0.1), torch.device("cpu"))
    step = Step(len(batch), 1.0, torch.Generator().manual_seed(0), {})
    message = trainer.message(trainer.network.weights.clone(), [batch], step)
    return trainer.network.unflatten(message)


def test_soteria_prunes_the_large_and_insensitive_features_of_one_layer():
    expected = gradients(Chain())
    assert expected[2].all()
    expected[2][:, [0, 3]] = 0
    torch.testing.assert_close(gradients(parse_defense("soteria:prune=0.5")), expected)


def test_a_search_matches_only_what_soteria_left(scenario_of, intercepted):
    scenario = scenario_of(rows=1000, sensitive="none", defense="soteria", batch_size=2)
    assert intercepted(scenario)[1].misfit < 1e-4


def test_a_plug_in_trains_on_the_batch_that_it_returns():
    blended = Records(BATCH.inputs.mean(dim=0).expand(2, -1), BATCH.labels)
    torch.testing.assert_close(gradients(Chain((Halves(),))), gradients(Chain(), blended))


def test_faults_are_named():
    with pytest.raises(fedlpl.InputError, match=r"return inputs, .*\[2, 4\], and targets"):
        gradients(Chain((Forgetful(),)))
    with pytest.raises(fedlpl.InputError, match="soteria may tie a batch's records"):
        parse_defense("dp-sgd+soteria")


@pytest.mark.parametrize(
    ("link", "words"),
    [("", None), ("dropout+", "dropout"), ("maxent:hide=sex+", "loss"), ("soteria+", "gradient")],
)
def test_a_search_that_cannot_follow_the_client_acquits_nothing(scenario_of, scored, link, words):
    scenario = scenario_of(rows=1000, sensitive="none", defense=f"{link}noise", batch_size=4)
    question = Question(Reconstruction(trials=range(5)), Idle())
    found = scored(Frozen(scenario, question), *question)["cell_accuracy"]
    assert found.verdict == ("inconclusive" if words else "not shown")
    assert (words or "") in (found.inconclusive_reason or "")
