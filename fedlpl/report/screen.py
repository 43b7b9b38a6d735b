"""The first screen of every report: risks against defenses, their cost, and plain sentences."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from fedlpl.report.answers import ATTACKERS, coin_at_most, name_of
from fedlpl.report.proofs import is_answered, spares_the_server
from fedlpl.report.tables import METRIC_NAMES, Column, in_metric
from fedlpl.results.guarantees import Attacker, PrivacyQuestion
from fedlpl.results.simulation import Result, Run

NOT_ASKED = "not asked"
_MARKED = {
    "leaks": ("✗ leaks to {}", "our attack learned it"),
    "bounded": (
        "✓ bounded by proof for {}",
        "no attack on what it sees can go past the limit, as long as the server and the sites "
        "follow the rules and the noise is as simulated",
    ),
    "not shown": (
        "○ not shown to {}",
        "our attack failed; a better one may not, so this is not safety",
    ),
    "inconclusive": ("? inconclusive", "we could not test it well enough to say"),
    NOT_ASKED: ("– not asked", "it was not tested here; fedlpl assess asks it"),
}
EPSILON = "epsilon", "how much one defense lets through: smaller is safer, and costs more"
_METRICS = {
    "balanced-accuracy": "the share of right answers, with each class counted alike",
    "auroc": "how often the model ranks a true case above a false one; 1 is always",
    "f1": "how well the model finds each class without false alarms; 1 is best",
    "r2": "the share of the target's spread that the model explains; 1 is all",
}
_MAX_ACROSS = 4


@dataclass(frozen=True)
class Screen:
    """`statuses` has one for each defense, by question. The `answers` are about the first."""

    lead: str
    defenses: Sequence[str]
    statuses: Mapping[str, Sequence[str]]
    cost: tuple[str, Sequence[str]] | None
    answers: Sequence[str]
    advice: str
    limits: str
    chosen: str | None = None
    terms: Sequence[tuple[str, str]] = ()
    attacker: Attacker = "server"

    def grid(self) -> tuple[list[Column], list[list[str]]]:
        """Tabulate it, with the defenses across the top unless they are many."""
        names = (name_of(x) + " (recommended)" * (x == self.chosen) for x in self.defenses)
        lines = [[f"Can {ATTACKERS[self.attacker]} learn…", *names]]
        lines += [[asked, *map(self._mark, own)] for asked, own in self.statuses.items()]
        lines += [[self.cost[0], *self.cost[1]]] if self.cost else []
        if len(self.defenses) > _MAX_ACROSS:
            lines = [list(line) for line in zip(*lines, strict=True)]
        return [Column(title, numeric=False, wraps=True) for title in lines[0]], lines[1:]

    def whom(self, cell: str) -> str:
        """Return the end of a cell that names the attacker. A phone leaves that to the title."""
        ends = (f" {word} {ATTACKERS[self.attacker]}" for word in ("to", "for"))
        return next((end for end in ends if cell.endswith(end)), "")

    def about(self) -> str:
        return f"With {name_of(self.defenses[0])}:"

    def legend(self) -> list[tuple[str, str]]:
        shown = {status for own in self.statuses.values() for status in own}
        return [*((self._mark(x), _MARKED[x][1]) for x in _MARKED if x in shown), *self.terms]

    def _mark(self, status: str) -> str:
        return _MARKED[status][0].format(ATTACKERS[self.attacker])


def lead(result: Result) -> str:
    study, seen = result.study, "The server keeps them all."
    if result.attacker() == "participant":
        seen = (
            "Here one curious site attacks, from the shared models alone. Nothing below says what "
            "the server learns, and it sees more."
        )
    if result.attack and result.attack.view != "server":
        seen = result.attack.assumptions[0]
    where = "your app" if result.attack else f"a simulation on the data “{result.data.name}”"
    return (
        f"In {where}, {study['clients']:,} sites train a model together for {study['rounds']:,} "
        f"rounds. It predicts “{', '.join(study['task'])}”, which is a record's label. In each "
        f"round, sites send the server messages about how to improve it. {seen} A site's make-up "
        "is what kinds of people it holds."
    )


def cost(result: Result, useful: Container[str]) -> tuple[str, list[str]] | None:
    if result.attack and not result.attack.whole_model:
        return None
    first = result.runs[0]
    guessing = in_metric(first, first.merit_of_guessing())
    return f"The model's {METRIC_NAMES[first.metric]} (guessing: {guessing})", [
        in_metric(x, x.merit()) + _against_guessing(x) * (x.defense not in useful)
        for x in result.runs
    ]


def _against_guessing(run: Run) -> str:
    worse = run.merit() < run.merit_of_guessing()
    return " (worse than guessing)" if worse else " (not clearly above guessing)"


def terms(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """Give a plain reading of the defenses with a proof, and of the metric."""
    found = {_term_for(x): words for x in runs if (words := _kind_of(x))}
    found |= [EPSILON] * any("epsilon" in run.defense for run in runs)
    metric = runs[0].metric
    return [
        *found.items(),
        *([(METRIC_NAMES[metric], _METRICS[metric])] if metric in _METRICS else []),
    ]


def _term_for(run: Run) -> str:
    by_person = any(x.unit == "person" for x in run.guarantees[:1])
    return run.defense if by_person else run.defense.partition(":")[0]


def _kind_of(run: Run) -> str | None:
    if spares_the_server(run):
        return "the server adds noise after it has seen every message, so nothing binds the server"
    binding = [
        x for x in run.guarantees if x.answers(PrivacyQuestion("record", "server", x.covers))
    ]
    if not binding:
        return None
    if not is_answered(run, PrivacyQuestion("client")):
        return f"each site adds noise that is sized to hide any one {binding[0].unit}"
    if any(x.unit == "client" for x in binding):
        return "each client adds noise, and the server sees only their sum, which hides a client"
    return "each site adds noise to its whole message"


def limits_in_words(bits: float, membership: float) -> str:
    return (
        f"The limits: a yes-or-no guess about a site or a label may rise from 50% to "
        f"{coin_at_most(bits)} right (--max-run-gain {bits:g}). A test for who took "
        f"part, or a guess at their record, may rise from 1% to {100 * membership:g}%."
    )
