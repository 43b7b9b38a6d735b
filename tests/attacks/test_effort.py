"""`--effort` multiplies every attacker's budget."""

import pytest

from fedlpl import Study
from fedlpl.attacks.property.shadows import BatchShadows, ClientShadows
from fedlpl.attacks.registry import parse_attack
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError


@pytest.mark.parametrize(
    ("effort", "batches", "clients"), [(1, 120, 32), (2, 240, 64), (0.5, 60, 16)]
)
def test_it_multiplies_the_shadows_of_batches_and_of_clients(
    simulate, monkeypatch, effort, batches, clients
):
    made = {}
    for kind in (BatchShadows, ClientShadows):

        def counting(self, *given, trials=kind.trials):
            made[type(self)] = len(self.folds)
            return trials(self, *given)

        monkeypatch.setattr(kind, "trials", counting)
    result = simulate(rows=3000, rounds=2, sensitive="sex", probes=20, effort=effort)
    assert made == {BatchShadows: batches, ClientShadows: clients}
    assert result.runs[0].whole_run[0].verdict == "leaks"


def test_it_multiplies_the_steps_of_a_search_unless_they_are_set(scenario_of, intercepted):
    _, known = intercepted(scenario_of(rows=1000, sensitive="sex", game="natural", effort=2))
    searches = (parse_attack(spec) for spec in ("tableak-plus", "tableak-plus:steps=600"))
    assert [x.affordable_steps(x.steps, known) for x in searches] == [1200, 600]


def test_it_reaches_the_attacker_of_an_app(recorded_app):
    assert recorded_app(clients=4, rounds=1, effort=0.2).scenario.study.effort == 0.2


@pytest.mark.parametrize("effort", [0, -1, 1e9, float("nan")])
def test_one_out_of_range_is_refused(effort):
    with pytest.raises(InputError, match="--effort"):
        Study(effort=effort)
    with pytest.raises(InputError, match="--effort"):
        AttackSettings(folder=".", effort=effort)
