import json

import pytest

from fedlpl import Benchmark, InputError, Result
from fedlpl.report import delivery
from fedlpl.results.format_1 import finding_of_format_1


def holds_all_of(new, old):
    if isinstance(old, dict):
        old = {key: value for key, value in old.items() if key != "format"}
        few = old.get("verdict") == "not shown" and old["trials"] < 3
        if not old.pop("conclusive", True) or few or old.get("verdict") == "failed":
            old["verdict"] = "inconclusive"
            old["inconclusive_reason"] = (
                old.get("inconclusive_reason") or new["inconclusive_reason"]
            )
        return all(holds_all_of(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds_all_of(*pair) for pair in zip(new, old, strict=True))
    return new == old


def test_format_1_opens_whole(root):
    file = root / "tests/fixtures/result-format-1.json"
    result = Result.load(file)
    assert holds_all_of(json.loads(result.to_json()), json.loads(file.read_text()))
    assert "sex=Female" in delivery.page(result)


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"format": 99}', "upgrade"), ('{"format": 1}', "damaged"), ("[", "damaged"), ("[]", "dam")],
)
def test_unreadable_results_are_refused_by_name(tmp_path, text, words):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=rf"result\.json.*{words}"):
        Result.load(tmp_path)


def test_a_comparison_of_format_1_opens_whole(root):
    file = root / "tests/fixtures/comparison-format-1.json"
    result = Result.load(file)
    assert holds_all_of(json.loads(result.to_json()), json.loads(file.read_text()))
    assert "Whack-a-mole" in delivery.page(result)


def test_a_benchmark_of_format_1_opens_whole(root):
    file = root / "tests/fixtures/benchmark-format-1.json"
    assert holds_all_of(json.loads(Benchmark.load(file).to_json()), json.loads(file.read_text()))


@pytest.mark.parametrize(
    ("stored", "verdict", "reason"),
    [
        (
            {"verdict": "not shown", "conclusive": False, "inconclusive_reason": "few"},
            "inconclusive",
            "few",
        ),
        ({"verdict": "failed", "cause": "diverged"}, "inconclusive", "diverged"),
        ({"verdict": "not shown", "trials": 2}, "inconclusive", "too few trials finished to tell"),
        ({"verdict": "not shown", "conclusive": True}, "not shown", None),
    ],
)
def test_a_powerless_test_of_format_1_opens_as_inconclusive(stored, verdict, reason):
    found = finding_of_format_1(stored | {"metric": "label_accuracy"})
    assert found["verdict"] == verdict
    assert (found["risk"], found["inconclusive_reason"]) == ("labels", reason)


def test_an_assessment_of_format_1_opens_whole(root):
    file = root / "tests/fixtures/assessment-format-1.json"
    result = Result.load(file)
    assert holds_all_of(json.loads(result.to_json()), json.loads(file.read_text()))
    assert "bounded" in [risk.status for risk in result.risks]
    assert "bounded by proof" not in (page := result._repr_html_())
    assert "cannot recommend" in page


@pytest.mark.parametrize("name", ["private", "frozen", "assessed", "benched"])
def test_results_on_a_users_sites_open_whole_and_are_drawn(root, tmp_path, name):
    file = root / "tests/fixtures/sites-format-1" / name / "result.json"
    result = (Benchmark if name == "benched" else Result).load(file)
    assert holds_all_of(json.loads(result.to_json()), json.loads(file.read_text()))
    assert "sites" in (delivery.save(result, tmp_path, False) / "report.html").read_text()


@pytest.mark.parametrize("name", ["simulated", "assessed", "benched"])
def test_format_2_opens_whole_and_is_drawn(root, name):
    file = root / f"tests/fixtures/results-format-2/{name}.json"
    result = (Benchmark if name == "benched" else Result).load(file)
    assert holds_all_of(json.loads(result.to_json()), json.loads(file.read_text()))
    assert "sites" in delivery.page(result)
