import base64
import json
import re
from html import unescape
from xml.etree import ElementTree

import pytest

from fedlpl import Result
from fedlpl.report import delivery
from fedlpl.report.simulation import sentences

HOSTILE = "<script>[bold]$x^$\x1b[31m"


@pytest.fixture
def result(root):
    return Result.load(root / "tests/fixtures/result-format-1.json")


def renamed(result, name):
    return Result.model_validate_json(
        result.to_json().replace("sex=Female", json.dumps(name)[1:-1])
    )


def test_the_page_needs_no_other_file(result):
    page = delivery.page(result)
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:"] * 3
    assert result.threat_model
    items = re.findall("<li>(.*)</li>", page.partition("Threat model")[2])
    assert list(map(unescape, items)) == result.threat_model
    assert f"<pre>{result.command}</pre>" in unescape(page)


def test_users_text_stays_text(result, capsys):
    hostile = renamed(result, HOSTILE)
    page = delivery.page(hostile)
    assert ("<script>" in page, "&lt;script&gt;[bold]" in page) == (False, True)
    for image in re.findall(r'base64,([^"]*)', page):
        assert ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg")
    delivery.show(hostile)
    printed = capsys.readouterr().out
    assert ("\x1b" in printed, "<script>[bold]" in printed) == (False, True)


def test_long_names_wrap_and_cut_no_figure(result, capsys):
    delivery.show(renamed(result, "native-country=" + "Outlying-US/" * 12))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert "…" not in printed


def test_findings_say_what_leaked_and_what_it_cost(result):
    plain, _, local, caveat = sentences(result)
    assert "the server learns more than the labels tell about sex=Female" in plain
    assert f"costs {100 * (result.runs[0].accuracy - result.runs[2].accuracy):.1f} points" in local
    assert '"Not shown" is not "safe"' in caveat
