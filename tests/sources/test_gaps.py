"""What a trace lacks or does not read is named, and finding nothing in it settles nothing."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.serverapp.strategy import FedAvg
from numpy.random import default_rng

import fedlpl
from fedlpl.commands.attack import open_trace
from fedlpl.config.attack import AttackSettings
from fedlpl.sources.app.gaps import unread_numbers
from fedlpl.sources.app.run import choose_run
from fedlpl.storage import exchanges
from fedlpl_record import Recording, RecordingMod, TraceWriter

pytestmark = pytest.mark.usefixtures("plain_grid")

Average = partial(FedAvg, fraction_evaluate=0.0)
TWICE = "a client replied more than once, and only its first reply is attacked: client 5 in round 1"


def gaps(folder):
    return choose_run(folder, None).gaps


def remove(folder, pattern):
    assert [path.unlink() for path in list(folder.glob(f"server/*/{pattern}"))]


def written(folder, clients_by_round):
    trace = TraceWriter(folder)
    for number, clients in clients_by_round.items():
        trace.sent(number, [np.ones(2)])
        for client in clients:
            trace.received(client, [np.zeros(2)])
    return folder


def arrays(value):
    return RecordDict({"arrays": ArrayRecord([np.full(2, float(value))])})


def through_the_mod(folder, number, sent, reply, run_config=None):
    content = arrays(sent)
    content["config"] = ConfigRecord({"server-round": number})
    context = Context(1, 5, {}, RecordDict(), run_config or {})
    RecordingMod(folder)(
        Message(content, 5, "train"), context, lambda x, _: Message(reply, reply_to=x)
    )


def stored(folder):
    """Every reply on the disk, as its round, what it answers and its value."""
    (files,) = exchanges.runs_in(folder).values()
    return sorted(
        (file.about.round, *(next(iter(x["arrays"].values()))[0] for x in (sent, reply)))
        for file in files
        for sent, replies in [file.read()]
        for reply in replies.values()
    )


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ({0: "ab", 1: "ab"}, None),
        ({1: "ab", 2: "bc", 3: "ca"}, None),  # a sample of one size
        ({1: "ab", 3: "ab", 7: "ab"}, "the trace has no reply of round 2, rounds 4 to 6"),
        ({3: "ab", 4: "ab"}, "the trace has no reply of rounds 1 to 2"),
        ({1: "ab", 2: ""}, "the trace has no reply of round 2"),
        ({1: "abc", 2: "ac"}, "the trace has no reply of client b in round 2"),
        (
            {1: "ab", 2: "c"},
            "replies may be missing, since the fullest round has 2 and round 2 has 1",
        ),
    ],
)
def test_missing_rounds_and_replies_are_named(tmp_path, rounds, expected):
    run = choose_run(written(tmp_path, rounds), None)
    assert run.gaps == run.notices == ([expected] if expected else [])


def test_the_server_knows_who_was_asked_and_how_many_rounds_were_planned(run_app, tmp_path):
    both = tmp_path / "both"
    run_app(Recording(Average(fraction_train=0.5), both), 6, 3, mods=[RecordingMod(both)])
    assert gaps(both) == []
    remove(both, "0000003-*")
    assert gaps(both) == ["the trace has no reply of round 3"]
    run_app(Recording(Average(), tmp_path / "broken"), rounds=1, broken=2)
    (gap,) = gaps(tmp_path / "broken")
    assert gap.startswith("no reply was stored, or only an error, of client")


def test_the_mod_notes_an_error_and_the_planned_rounds(tmp_path):
    planned = {"num-server-rounds": 4}
    through_the_mod(tmp_path, 1, 1, arrays(2), planned)
    through_the_mod(tmp_path, 2, 2, Error(0, "it broke"), planned)
    assert gaps(tmp_path) == [
        "the trace has no reply of rounds 2 to 4",
        "no reply was stored, or only an error, of client 5 in round 2",
    ]


def test_a_second_reply_to_the_writer(tmp_path):
    (trace := TraceWriter(tmp_path)).sent(1, [np.ones(2)])
    for value in (2.0, 3.0, 4.0):
        trace.received(5, [np.full(2, value)])
    assert stored(tmp_path) == [(1, 1, 2), (1, 1, 3), (1, 1, 4)]
    (attacked,) = (run := choose_run(tmp_path, None)).files
    assert (attacked.read()[1][5]["arrays"]["0"][0], run.gaps) == (2, [TWICE])


def test_a_second_reply_through_the_mod_shifts_no_round(tmp_path):
    # The last message counts from 1 again, and has other weights.
    for number, sent, reply in ((1, 1, 2), (1, 1, 3), (2, 4, 5), (1, 6, 7)):
        through_the_mod(tmp_path, number, sent, arrays(reply))
    assert stored(tmp_path) == [(1, 1, 2), (1, 1, 3), (2, 4, 5), (3, 6, 7)]
    assert gaps(tmp_path) == [TWICE]


def test_second_and_late_replies_to_the_strategy(tmp_path):
    messages = [Message(arrays(value), 5, "train") for value in (1, 2)]
    inner = SimpleNamespace(configure_train=lambda _: messages, aggregate_train=lambda *_: None)
    (strategy := Recording(inner, tmp_path)).configure_train(1)
    for place, message in enumerate(messages):
        vars(message.metadata)["_message_id"] = f"id{place}"  # as a grid does when it sends one
    strategy.aggregate_train(1, [Message(arrays(10 * n), reply_to=messages[n - 1]) for n in (2, 1)])
    strategy.aggregate_train(1, [Message(arrays(11), reply_to=messages[0])])
    assert stored(tmp_path) == [(1, 1, 10), (1, 1, 11), (1, 2, 20)]
    assert gaps(tmp_path) == [TWICE]
    strategy.aggregate_train(1, [Message(arrays(3), reply_to=Message(arrays(0), 9, "train"))])
    assert gaps(tmp_path)[0].endswith("is left out, for client 9 in round 1")


def test_a_second_wrapper_goes_on_counting(run_app, tmp_path):
    for _ in range(2):
        run_app(Recording(Average(), tmp_path))
    run = choose_run(tmp_path, None)
    assert (run.numbers, run.gaps) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize(
    ("record", "words", "matter"),
    [
        (MetricRecord({"num-examples": 8, "partition-id": 1}), "", False),
        (MetricRecord({"train_loss": 0.5, "val-acc": 0.7}), "train_loss, val-acc", False),
        (MetricRecord({"loss": 0.5, "means": [0.1, 0.2, 0.3]}), "means (3 numbers), loss", True),
        (MetricRecord({"share_of_women": 0.4}), "share_of_women", True),
        (MetricRecord({f"acc_{n}": 0.5 for n in range(10)}), "acc_4 and 5 more", True),
        (ConfigRecord({"loss": [0.5, 0.25]}), "loss (2 numbers)", True),
        (ConfigRecord({"counts": json.dumps([3, 4.5, -1e-9])}), "counts (3 numbers)", True),
    ],
)
def test_numbers_that_are_not_read_are_named(tmp_path, caplog, record, words, matter):
    (reply := arrays(2))["more"] = record
    through_the_mod(tmp_path, 1, 1, reply)
    run = choose_run(tmp_path, None)
    assert unread_numbers(run.met)[1] == matter
    assert [notice.endswith(words) for notice in run.notices] == [True] * bool(words)
    assert ("are not recorded in" in caplog.text) == ("numbers" in words)


def test_the_older_api_and_an_update_that_is_only_a_list(tmp_path):
    proxy, model = SimpleNamespace(cid="5"), ndarrays_to_parameters([np.ones(2)])
    asked = [(proxy, SimpleNamespace(parameters=model, config={}))]
    inner = SimpleNamespace(configure_fit=lambda _: asked, aggregate_fit=lambda *_: None)
    (strategy := Recording(inner, tmp_path)).configure_fit(1)
    empty, metrics = ndarrays_to_parameters([]), {"update": "0.5,0.25"}
    reply = SimpleNamespace(parameters=empty, num_examples=8, metrics=metrics)
    strategy.aggregate_fit(1, [(proxy, reply)], [])
    with pytest.raises(fedlpl.InputError, match=r"update \(2 numbers\).* send it as arrays"):
        choose_run(tmp_path, None)


def test_lists_and_arrays_that_only_some_replies_hold_are_doubts(run_app, task, tmp_path):
    def more(message, context, call_next):
        reply = call_next(message, context)
        if message.content["config"]["server-round"] == 2:
            reply.content["more"] = ArrayRecord([np.ones(3)])
            reply.content["notes"] = ConfigRecord({"means": [0.5, 1.5]})
        return reply

    class Forgiving(FedAvg):
        def aggregate_train(self, number, replies):
            return next(iter(replies)).content["arrays"], None

    run_app(Forgiving(fraction_evaluate=0.0), mods=[RecordingMod(tmp_path), more])
    code = {"model": "Net", "data": "auxiliary", "train": "train"}
    code = {flag: f"{task.__file__}:{name}" for flag, name in code.items()}
    doubts = open_trace(AttackSettings(folder=tmp_path, sensitive="shown", **code)).doubts
    assert "hold means (2 numbers), which the attacker does not read" in doubts[0]
    assert "only some replies hold more/0" in doubts[-1]


def test_the_truth_shows_whose_replies_are_missing(recorded_app, task, tmp_path):
    settings = recorded_app(clients=3, rounds=1, opened=False)
    absent = open_trace(AttackSettings(**settings | {"truth": task.truth(5)}))
    assert absent.doubts[0].startswith("the trace has no reply of 2 clients of")
    truth = task.truth(3).assign(round=lambda table: 1 + (table["client"] == 2))
    later = open_trace(AttackSettings(**settings | {"truth": truth}))
    assert "and the trace no reply, of client 2 in round 2" in later.doubts[0]


def test_no_command_says_not_shown_of_a_trace_with_a_gap(recorded_app, task, tmp_path, monkeypatch):
    settings = recorded_app(clients=12, rounds=3, opened=False, sensitive="echo", probes=0)
    settings |= {"truth": task.clients(12, each=50)}
    # Records like the population's that did not train: with no gap, nothing is shown of them.
    monkeypatch.setattr(task, "records_of", lambda x: task.draw(60, 0.4, 0.3, default_rng(99 + x)))
    members = settings | {"attack": "membership", "trials": 4, "effort": 1}
    members["truth"] = task.clients(12, each=50)
    whole = fedlpl.attack(**members)
    assert [x.inconclusive_reason for x in whole.results if x.verdict == "not shown"][:1] == [None]
    remove(tmp_path, "0000002-*")
    gap = "the trace has no reply of round 2"
    (leak,) = (found := fedlpl.attack(**settings)).runs[0].leakage
    assert leak.inconclusive_reason.startswith(gap)
    assert gap in found.data.notices
    entries = [x for x in fedlpl.attack(**members).results if x.verdict != "leaks"]
    assert {x.inconclusive_reason[: len(gap)] for x in entries} == {gap}
    assessed = fedlpl.assess(settings.pop("folder"), **settings)
    risks = [x for x in assessed.risks if x.defense == "as recorded"]  # and not a search's
    assert {x.status for x in risks} <= {"leaks", "inconclusive"}
    (leak,) = assessed.runs[0].leakage  # the make-up as a whole leaks, by its label rates
    assert leak.inconclusive_reason.startswith(gap)
