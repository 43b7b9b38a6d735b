"""One contract, for every registered way of sharing, and for one from outside."""

import pytest
import torch
from torch.testing import assert_close

from fedlpl.commands.simulate import simulate
from fedlpl.games.registry import GAMES
from fedlpl.sharing.ways import SHARINGS, Sharing


@pytest.mark.parametrize("name", SHARINGS)
def test_every_way_keeps_it(name, small):
    sharing, rate = SHARINGS[name], 0.25
    weights, gradients = torch.tensor([1.0, 2]), torch.tensor([[4.0, 0], [8, -16]])
    replies = sharing.reply(weights, gradients, rate)
    assert_close(sharing.message(weights, replies), sharing.scale(rate) * gradients)
    step, mean = sharing.server_step(rate), replies.mean(dim=0)
    assert (mean if step is None else weights - step * mean).tolist() == [-0.5, 4]

    witness = "skip" if "witness" in GAMES[sharing.game].takes else None
    flags = {"share": sharing.share, "setting": sharing.setting}
    # A secret that the labels do not tell, however many batches a message holds.
    scenario = small(**flags, witness=witness, sensitive="fnlwgt")
    assert scenario.plan.sharing is sharing
    result = simulate(scenario)
    (run,) = result.runs
    assert [(leak.game, leak.verdict) for leak in run.leakage] == [(sharing.game, "leaks")]
    assert run.learning_curve[-1].loss < run.learning_curve[0].loss
    assert set(sharing.unprotected) <= set(run.unprotected)


class Opposite(Sharing):
    """Powers of two, so that no bit is lost on the way."""

    share = "opposite"
    unprotected = ("a postcard",)

    def reply(self, weights, gradients, learning_rate):
        return -4 * gradients

    def message(self, weights, replies):
        return -replies

    def scale(self, learning_rate):
        return 4.0

    def server_step(self, learning_rate):
        return -learning_rate / 4

    def traffic(self, batch_size, steps, layer):
        return "four times the opposite of a gradient"


def test_one_from_outside_runs(small, federate, monkeypatch):
    monkeypatch.setitem(SHARINGS, "opposite", Opposite())
    scenarios = small(), small(share="opposite")
    usual, own = (federate(each)[2][0].messages for each in scenarios)
    assert torch.equal(own, 4 * usual)
    plain, result = map(simulate, scenarios)
    assert "sends four times the opposite of a gradient" in result.threat_model[0]
    (run,) = result.runs
    assert run.unprotected == ["a postcard"]
    assert (run.model_sha256, run.leakage) == (plain.runs[0].model_sha256, plain.runs[0].leakage)
