from types import SimpleNamespace

import pytest

from fedlpl.defenses.registry import parse_defense
from fedlpl.report.comparison import hidden_by


@pytest.mark.parametrize(
    ("spec", "hidden"),
    [
        ("ldp", set()),
        ("ceb", set()),
        ("grad:hide=sex/race,weight=0.5", {"sex", "race"}),
        ("maxent:hide=race+ldp", {"race"}),
    ],
)
def test_what_a_defense_hides_is_read_from_its_settings(spec, hidden):
    settings = parse_defense(spec).settings
    assert hidden_by(SimpleNamespace(settings=settings)) == hidden


def test_a_plug_ins_settings_may_have_any_type():
    assert hidden_by(SimpleNamespace(settings={"hide": "sex/age", "links": 3})) == {"sex", "age"}
