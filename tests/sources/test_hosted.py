"""Our own apps on a Grid with Flower's node ids. test_guides.py has the real SuperLink."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedlpl import RunError, Study
from fedlpl.commands import hosted, simulate
from fedlpl.flower import client_app
from fedlpl.preparation.prepare import prepare
from fedlpl.report import delivery

ROWS = str(Path(__file__).parents[1] / "fixtures/trace-format-1/rows.csv")
SMALL = {"data": ROWS, "task": "label", "sensitive": "none", "clients": 3, "rounds": 3}


@pytest.mark.parametrize(
    ("settings", "defenses"),
    [
        ({"share": "updates", "clients_per_round": 2}, ["maxent:hide=secret", "grad:hide=secret"]),
        ({"share": "activations", "setting": "split"}, ["ldp:epsilon=8"]),
    ],
    ids=["state starts afresh", "split"],
)
def test_every_stored_array_is_the_local_engines(
    plain_grid, tmp_path, monkeypatch, settings, defenses
):
    monkeypatch.setattr(delivery, "save", lambda result, folder, force: folder)  # drawing is slow
    settings = SMALL | settings | {"keep_trace": True, "batch_size": 8}
    config = settings | {"defense": " ".join(defenses), "out": str(tmp_path / "stock"), "layer": ""}
    hosted.serve(plain_grid(client_app, 4, config), config)
    simulate.simulate(prepare(Study(**settings, defense=defenses, engine="local", out=tmp_path)))
    files = [path.relative_to(tmp_path) for path in tmp_path.glob("trace/*/*/*.safetensors")]
    assert len(files) >= 10
    for file in files:
        torch.testing.assert_close(load_file(tmp_path / "stock" / file), load_file(tmp_path / file))


def test_too_few_nodes_get_the_remedy(plain_grid):
    config = SMALL | {"defense": "none", "timeout": 0.01}
    with pytest.raises(RunError, match="num-supernodes=3"):
        hosted.serve(plain_grid(client_app, 2, config), config)
