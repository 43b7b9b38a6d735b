"""Recurrent layers, written out, against torch's own."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedlpl.attacks.client_model import ClientModel, MessageModel
from fedlpl.models.custom import Needs, adopt
from fedlpl.models.grad_samplers import looped, vectorized
from fedlpl.models.network import Network, Records, seeded
from fedlpl.models.recurrence import WrittenOut
from fedlpl.models.stages import stages_of

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4),
    "projected": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True),
    "projected, no bias": lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
}
CELLS = {
    "lstm": lambda: nn.LSTMCell(3, 4),
    "gru": lambda: nn.GRUCell(3, 4),
    "tanh": lambda: nn.RNNCell(3, 4, bias=False),
    "relu": lambda: nn.RNNCell(3, 4, nonlinearity="relu"),
}
INPUTS = torch.randn(12, 5, 3, generator=torch.Generator().manual_seed(0))
RECORDS = Records(INPUTS.flatten(1), torch.arange(12) % 2)


class NoFusedKernel(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert not function.__name__.startswith(("lstm", "gru", "rnn_")), "a fused kernel"
        return function(*args, **kwargs or {})


def agrees(layer, *inputs):
    def tensors(outputs):
        leaves = tree_leaves(outputs, lambda x: isinstance(x, PackedSequence))
        return [x.data for x in leaves]

    with NoFusedKernel(), WrittenOut():
        ours = layer(*inputs)
    torch.testing.assert_close(tensors(ours), tensors(layer(*inputs)))
    with pytest.raises(AssertionError, match="a fused kernel"), NoFusedKernel():
        layer(*inputs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_torchs_outputs_and_states(name):
    layer = seeded(LAYERS[name], 0)
    uneven = pack_sequence([INPUTS[0, :2], INPUTS[1], INPUTS[2, :4]], enforce_sorted=False)
    for inputs in (INPUTS, INPUTS[0], uneven):
        agrees(layer, inputs, layer(inputs)[1])


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_gives_torchs_state(name):
    cell = seeded(CELLS[name], 0)
    agrees(cell, INPUTS[0], cell(INPUTS[1]))


def test_dropout_falls_between_layers_and_only_in_training():
    layer = seeded(lambda: nn.GRU(3, 4, 2, dropout=1.0), 0)
    agrees(layer, INPUTS)
    agrees(layer.eval(), INPUTS)


class Reader(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(3, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.layer(x.view(-1, 5, 3))[0][:, -1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_vmap_and_second_derivatives_need_no_fused_kernel(kind, device):
    model, _ = adopt(seeded(lambda: Reader(kind), 0), RECORDS, Needs(2))
    assert all(stage.vectorizes for stage in stages_of(model))
    on_cpu, network = (Network(model, torch.device(x)) for x in ("cpu", device))
    records = RECORDS.take(torch.arange(12).numpy(), network.device)
    with NoFusedKernel():
        rows = vectorized(network, records, network.parameters)
        guess = records.inputs.clone().requires_grad_()
        targets = nn.functional.one_hot(records.labels).float()
        message = ClientModel(network.module, guess[0]).gradient(guess, targets, MessageModel())
        (slope,) = torch.autograd.grad(message.square().sum(), guess)
    expected = looped(on_cpu, RECORDS, on_cpu.parameters)
    torch.testing.assert_close([x.cpu() for x in rows], expected, rtol=1e-3, atol=1e-5)
    assert torch.allclose(message.cpu(), torch.cat(expected, dim=1).mean(dim=0), atol=1e-5)
    assert slope.abs().min() > 0
