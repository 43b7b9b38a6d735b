"""What spares the user from naming a trace's clients in --truth."""

import json

import pytest
import torch

from fedlpl.commands.attack import open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.models.network import seeded
from fedlpl_record import TraceWriter

NODES = (2**40 + 5, 2**40 + 1, 2**40 + 3)


@pytest.fixture
def opened(task, tmp_path):
    """Records three clients, and opens the trace with a truth."""

    def record(truth, names=NODES, sizes=(30, 40, 50)):
        trace = TraceWriter(tmp_path / "trace")
        trace.sent(1, seeded(task.Net, 0))
        for client, (name, size) in enumerate(zip(names, sizes, strict=True)):
            own, (inputs, labels, _) = seeded(task.Net, 0), task.records_of(client)
            seeded(lambda: task.train(own, inputs[:size], labels[:size]), 0)  # noqa: B023
            trace.received(name, own, examples=size)
        given = {"model": task.Net(), "data": task.auxiliary(), "train": task.train}
        given |= {"folder": tmp_path / "trace", "sensitive": "shown", "task": "outcome"}
        return open_trace(AttackSettings(**given, truth=truth))

    return record


def truth_of(task, sizes, names):
    table = task.truth(3)
    table = table[table.groupby("client").cumcount() < table["client"].map(sizes.__getitem__)]
    return table.assign(client=table["client"].map(names.__getitem__))


def held(app):
    return dict(zip(app.run.names, map(len, app.data.partitions), strict=True))


@pytest.mark.parametrize(("ours", "theirs"), [("abc", NODES), ((1, 2, 3), (0, 1, 2))])
def test_clients_are_matched_by_their_sizes(opened, task, ours, theirs):
    app = opened(truth_of(task, (30, 40, 50), ours), theirs)
    assert held(app) == dict(zip(map(str, theirs), (30, 40, 50), strict=True))
    assert "matched to it by their numbers of records" in " ".join(app.run.notices)


def test_equal_sizes_are_not_guessed_at(opened, task):
    with pytest.raises(InputError, match="sizes do not tell them apart"):
        opened(truth_of(task, (30, 30, 50), "abc"), sizes=(30, 30, 50))


def test_a_name_that_fits_outranks_the_sizes(opened, task):
    app = opened(truth_of(task, (30, 50, 40), "abc"), "abc")
    assert held(app) == {"a": 30, "b": 50, "c": 40}


def test_a_folder_has_a_file_for_each_client(opened, task, tmp_path):
    (folder := tmp_path / "sites").mkdir()
    names = ("Leeds", "York", "Hull")
    for name, rows in truth_of(task, (30, 30, 50), names).groupby("client"):
        rows.drop(columns="client").to_csv(folder / f"{name}.csv", index=False)
    app = opened(folder, names, (30, 30, 50))
    assert held(app) == {"Leeds": 30, "York": 30, "Hull": 50}
    york = app.data.labels.codes[app.data.partitions[app.run.names.index("York")]]
    assert torch.tensor(york).equal(task.records_of(1)[1][:30])


def test_the_clients_are_listed_on_request(opened, fedlpl_command):
    opened(None)
    listed = json.loads(fedlpl_command("attack", "trace", "--list-clients", "--json").stdout)
    assert listed[0] == {"client": str(NODES[1]), "node": NODES[1], "rounds": 1, "examples": 40}
    assert str(NODES[2]) in fedlpl_command("attack", "trace", "--list-clients").stdout
