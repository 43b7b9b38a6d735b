"""The terminal and the page draw the same blocks, and every command words a leak alike."""

import pytest

from fedlpl import Benchmark, Result
from fedlpl.report import delivery, html, tables, terminal
from fedlpl.report.blocks import (
    Bullets,
    Chart,
    Column,
    Folded,
    Heading,
    Legend,
    Paragraph,
    RebuiltRecords,
    ReportTable,
    RowGroup,
    text_column,
)
from fedlpl.report.words import leak_in_words, verdicts_in_words
from fedlpl.results.benchmark import ImagePair, Pairs, RowPair, Score, TextPair

HOSTILE = "<script>[bold]{who}\x1b[31m"


@pytest.fixture
def result(root):
    return Result.load(root / "tests/fixtures/result-format-1.json")


@pytest.fixture
def printed(capsys):
    def show(blocks):
        terminal.show(blocks)
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize(
    ("block", "times"),
    [
        (Heading(HOSTILE), 1),
        (Paragraph(HOSTILE), 1),
        (Paragraph(HOSTILE, "command"), 1),
        (Bullets([HOSTILE]), 1),
        (Legend([(HOSTILE, HOSTILE)]), 2),
        (ReportTable([text_column(HOSTILE)], [RowGroup([[HOSTILE]], HOSTILE)]), 3),
    ],
)
def test_users_text_stays_text_in_every_block(block, times, printed):
    assert printed([block]).count(r"<script>[bold]{who}\x1b[31m") == times
    assert html.fragment([block]).count(r"&lt;script&gt;[bold]{who}\x1b[31m") == times


def test_a_block_or_a_column_is_drawn_only_where_it_says(printed):
    blocks = [
        Paragraph("everywhere"),
        Paragraph("paper", only="page"),
        Paragraph("console", only="terminal"),
        Folded("more", [Paragraph("hidden")]),
        ReportTable.of([Column("a"), Column("b", page_only=True)], [["narrow", "wide"]]),
    ]
    words = ["everywhere", "paper", "console", "hidden", "narrow", "wide"]
    shown, page = printed(blocks), html.fragment(blocks)
    assert [word for word in words if word in shown] == ["everywhere", "console", "narrow"]
    assert [word for word in words if word not in page] == ["console"]


def test_the_terminal_spends_no_time_on_figures(printed):
    assert printed([Chart("roc", lambda: pytest.fail("it was drawn"), "curves")]) == ""


@pytest.mark.parametrize(("brief", "records"), [(False, 2), (True, 1)])
def test_rows_texts_and_images_are_shown_with_what_is_wrong_marked(brief, records):
    row = RowPair(true=["7", "b"], recovered=["7", HOSTILE], right=[True, False], confidence=[0, 1])
    pairs = Pairs(
        columns=["age", "town"],
        rows=[row] * 2,
        texts=[TextPair(true="hello", recovered=HOSTILE)] * 2,
        images=[ImagePair(true="AA==", recovered="AA==", psnr=24.7)] * 2,
    )
    page = html.fragment([RebuiltRecords(pairs, brief)])
    assert page.count('class="wrong">✗ &lt;script&gt;') == page.count("✗") == 2 * records
    assert page.count("<img") == 2 * records
    assert (">0.00<" in page, "24.7 dB" in page) == (not brief, not brief)


def test_a_simulation_and_a_benchmark_word_the_same_leak_alike(result):
    figures = {"about": HOSTILE, "score": 0.9, "baseline": 0.6, "verdict": "leaks"}
    simulated = result.runs[0].leakage[0].model_copy(update=figures)
    benched = Score(risk="secret", metric="auc", **figures)
    sentence = leak_in_words([benched], "a curious site")
    assert "a curious site picks rightly 90% of the time; from the labels alone, 60%" in sentence
    assert HOSTILE in sentence
    assert verdicts_in_words([simulated], "a curious site").endswith(sentence)


def test_a_quiet_secret_does_not_hide_an_inconclusive_one(result):
    leak = result.runs[0].leakage[0]  # a perfect score, which the report must not judge itself
    both = [
        leak.model_copy(update={"about": name, "verdict": verdict})
        for name, verdict in (("age", "not shown"), ("race", "inconclusive"))
    ]
    assert verdicts_in_words(both, "the server") == (
        "No leak of age to the server was shown beyond the labels, and it is inconclusive whether "
        "the server learns race."
    )


def test_a_benchmarks_question_is_its_risk_whatever_its_metric_is_called(root):
    stored = Benchmark.load(root / "tests/fixtures/benchmark-format-1.json")
    changes = {"risk": "make-up", "metric": "auc", "about": "sex", "verdict": "leaks"}
    entry = stored.results[0].model_copy(update=changes | {"server": "honest"})
    _, screen, *_ = delivery.blocks(stored.model_copy(update={"results": [entry], "examples": []}))
    assert [row[0] for row in screen.grid.rows if "leaks" in row[1]] == ["A site's make-up"]
    assert screen.answers[0].startswith("Shown one site that holds more than others of sex")


def test_the_computed_auc_has_a_column_only_where_some_entry_has_one(root):
    result = Result.load(root / "tests/fixtures/assessment-format-1.json")
    assert "computed\nAUC" not in [column.title for column in tables.whole_run(result).columns]
    assert "computed AUC" not in dict(tables.whole_run_legend(result).terms)
    last = result.runs[-1].whole_run
    last[-1] = last[-1].model_copy(update={"computed_auc": 0.5123})
    table = tables.whole_run(result)
    at = [column.title for column in table.columns].index("computed\nAUC")
    assert [row[at] for row in table.rows] == ["-"] * (len(table.rows) - 1) + ["0.512"]
    assert "computed AUC" in dict(tables.whole_run_legend(result).terms)


def test_a_figure_names_no_outside_folder(result):
    spec = "/home/ada/d.py:Mine"
    runs = [result.runs[0].model_copy(update={"defense": spec})]
    named = result.model_copy(update={"runs": runs, "study": result.study | {"defense": [spec]}})
    labels = [text.get_text() for text in named.figures()["gains"].legends[0].get_texts()]
    assert "d.py:Mine" in labels[0]
    assert "ada" not in labels[0]
