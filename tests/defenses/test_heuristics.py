import pytest
import torch

from fedlpl.defenses.heuristics import TopK
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.registry import parse_defense
from fedlpl.models.random_layers import Dropout
from fedlpl.sharing.ways import Gradients


def sent(spec, rows):
    return parse_defense(spec).protect(torch.as_tensor(rows), torch.Generator().manual_seed(0))


def test_topk_keeps_each_rows_largest():
    rows = [[1.0, -4, 2, 3], [9, 8, -1, 0]]
    assert sent("topk:keep=0.5", rows).tolist() == [[0, -4, 0, 3], [9, 8, 0, 0]]
    assert sent("topk:keep=0.01", rows).tolist() == [[0, -4, 0, 0], [9, 0, 0, 0]]


def test_topk_per_layer_leaves_each_tensor_its_share(scenario_of, intercepted):
    scenario = scenario_of(
        rows=1000, sensitive="none", defense="topk:keep=0.5,per=layer", batch_size=8
    )
    (one,), known = intercepted(scenario)
    last_bias = known.network.unflatten(one.message)[-1]
    assert (last_bias != 0).sum() == 1
    defense = TopK(keep=0.5, per="layer", tensors=(2, 4))
    assert defense.expected(torch.tensor([[1.0, 2, 9, -8, 7, 6]])).tolist() == [[0, 2, 9, -8, 0, 0]]


def test_clip_shortens_only_long_messages():
    assert sent("clip:norm=5", [[6.0, 8], [0, 1]]).tolist() == [[3, 4], [0, 1]]


def test_noise_of_an_absolute_size_ignores_the_message():
    rows = torch.tensor([[0.0], [10.0]]).repeat(1, 10_000)
    assert sent("noise:std=0.1", rows).std(dim=1).tolist() == pytest.approx([0.1, 0.1], rel=0.03)
    both = sent("noise:std=4,scale=0.3", rows)
    assert both.std(dim=1).tolist() == pytest.approx([4, 5], rel=0.03)
    plan = Plan(Gradients(), 10, 100, 1, 32, 1000, 10_000, message_norm=100.0)
    defense = parse_defense("clip+noise:std=0.1")
    assert defense.message_noise(plan) == pytest.approx(0.1, rel=0.03)
    assert not defense.privacy(plan, []).proofs


def test_sign_sends_no_magnitude():
    assert sent("sign", [[1e-6, -40, 0, 3]]).tolist() == [[0.5, -0.5, 0, 0.5]]


def test_qsgd_is_unbiased_with_the_known_error():
    message = torch.tensor([3.0, 4.0])
    rows = sent("qsgd:levels=1", message.repeat(40_000, 1))
    assert rows.unique().tolist() == [0, 5]
    assert rows.mean(dim=0).tolist() == pytest.approx([3, 4], abs=0.04)
    assert float((rows - message).square().sum(dim=1).mean()) == pytest.approx(10, abs=0.1)


def test_noise_is_relative_to_each_row_and_the_attacker_is_told_its_size():
    rows = torch.tensor([[1.0], [10.0]]).repeat(1, 10_000)
    assert sent("noise:scale=2", rows).std(dim=1).tolist() == pytest.approx([2, 20], rel=0.03)
    plan = Plan(Gradients(), 10, 100, 1, 32, 1000, 10_000, message_norm=100.0)
    assert parse_defense("noise:scale=2").message_noise(plan) == 2


def test_dropout_keeps_the_mean_and_rests_in_prediction_unless_that_is_sent():
    def dropped(in_prediction):
        layer = Dropout(0.75, in_prediction).eval()
        layer.generator = torch.Generator().manual_seed(0)
        return layer(torch.ones(100, 100))

    assert dropped(False).unique().tolist() == [1]
    assert dropped(True).unique().tolist() == [0, 4]
    assert float(dropped(True).mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("settings", [{}, {"share": "activations", "setting": "split"}])
def test_each_trains_at_the_automatic_learning_rate(simulate, settings):
    specs = ["topk", "sign", "qsgd", "dropout", "noise"]
    result = simulate(rows=6000, defense=specs, sensitive="none", clients=2, rounds=80, **settings)
    gains = {run.defense: run.accuracy - run.majority_accuracy for run in result.runs}
    assert min(gains.values()) > 0.03, gains
    assert len({run.model_sha256 for run in result.runs}) == len(specs)
