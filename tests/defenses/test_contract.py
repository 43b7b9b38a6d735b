"""One contract, for every registered defense, for chains, and for a user's own."""

import pytest
import torch

from fedlpl import InputError, check_defense
from fedlpl.commands.simulate import simulate
from fedlpl.defenses.base import Hiding, MessageDefense
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.proofs import Privacy, local_proof
from fedlpl.defenses.registry import DEFENSES
from fedlpl.theory.curves import Pure

EVERYWHERE = ["gradients", "updates", "inference", "split"]
ONLY = {
    "distributed-dp": ["gradients", "updates"],
    "dp-sgd": ["gradients", "updates", "inference"],
    "shared-dp-sgd": ["gradients"],
    "central-dp": ["gradients", "updates"],
    "secagg": ["gradients", "updates"],
    "quota": ["gradients", "updates"],
    "soteria": ["gradients", "updates"],
    "leace": ["inference"],
}
PLUGIN = """
import torch
from fedlpl import CustomDefense

class Mine(CustomDefense):
    def protect(self, x, generator):
        return {}
"""


@pytest.mark.parametrize("name", DEFENSES)
def test_every_registered_defense_keeps_it(name):
    spec = f"{name}:hide=sex/race" if issubclass(DEFENSES[name], Hiding) else name
    assert check_defense(spec) == ONLY.get(name, EVERYWHERE)


class Mute(MessageDefense):
    """Sends the same whatever it is given, and so proves a gain of zero."""

    value: float = 0.0

    def protect(self, messages, generator):
        return torch.full_like(messages, self.value)

    def privacy(self, plan, states):
        return Privacy([local_proof(plan, 0.0, 0.0, lambda n: Pure(0.0, 0.0, n), "everything")])


def test_one_from_outside_runs(small, federate, monkeypatch):
    monkeypatch.setitem(DEFENSES, "mute", Mute)
    scenario = small(defense="topk+mute:value=0.0078125")
    assert [leak.gain_bound_bits for leak in simulate(scenario).runs[0].leakage] == [None]
    monkeypatch.setattr(Mute, "is_built_in", True)  # from outside, a proof is only a claim
    assert federate(scenario)[2][0].messages.unique().tolist() == [2**-7]
    (run,) = simulate(scenario).runs
    assert [(leak.verdict, leak.gain_bound_bits) for leak in run.leakage] == [("not shown", 0)]
    assert run.bound_covers == "everything"


@pytest.mark.parametrize(
    ("spec", "ways"),
    [
        ("focal:hide=race+ceb+dp-sgd:noise=0.01+topk+secagg", ["gradients", "updates"]),
        ("dropout+grad:hide=sex+leace:hide=race+sign+ldp", ["inference"]),
    ],
)
def test_chains_keep_it(spec, ways):
    assert check_defense(spec) == ways


def test_the_example_keeps_it(root):
    assert check_defense(f"{root}/strategies/plugin.py:BoxLaplace") == EVERYWHERE
    assert check_defense(f"{root}/strategies/mixup.py:MixUp") == ["gradients", "updates"]


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("x + torch.randn(x.shape)", "draw only from the generator"),
        ("x / (1 + x.norm())", "depends on the other rows"),
        ("x / x.norm(dim=1, keepdim=True)", "NaN or infinity"),
        ("x + torch.randn(x.shape[1], generator=generator)", "the same noise"),
        ("x / len(x)", "not distributed as the client's"),
        ("x[0]", "return a tensor like its input"),
    ],
)
def test_a_breach_is_named(tmp_path, returned, words):
    (tmp_path / "mine.py").write_text(PLUGIN.format(returned))
    with pytest.raises(InputError, match=words):
        check_defense(f"{tmp_path}/mine.py:Mine")


def test_shadows_that_skip_the_noise_are_caught(monkeypatch):
    monkeypatch.setattr(DpSgd, "noised", lambda self, means, steps: means)
    with pytest.raises(InputError, match="not distributed as the client's"):
        check_defense("dp-sgd")
