"""An assessment in plain words, for the terminal and the page alike."""

import math
from collections.abc import Iterator

from fedlpl.report.findings import few_clients
from fedlpl.report.tables import METRIC_NAMES, Column, in_metric
from fedlpl.results.assessment import RISKS, Assessment, Risk, RiskName
from fedlpl.results.benchmark import Score
from fedlpl.results.simulation import Run

QUESTIONS: dict[RiskName, str] = {
    "make-up": "A site's make-up",
    "membership": "Whether one person took part",
    "reconstruction": "Their record",
    "labels": "Their labels",
}
MARKS = {"leaks": "✗", "bounded": "✓", "not shown": "○", "inconclusive": "?"}
WORDS = {"bounded": "bounded by proof"}
LEGEND = (
    ("✗ leaks", "our attack learned it"),
    ("✓ bounded by proof", "no attack can go past your limit"),
    ("○ not shown", "our attack failed; a better one may not, so this is not safety"),
    ("? inconclusive", "we could not test it well enough to say"),
)
_MAX_SITES = 30
_CLEARLY_LESS = 0.8


def name_of(spec: str) -> str:
    return "no defense" if spec == "none" else spec


def grid(result: Assessment) -> tuple[list[Column], list[list[str]]]:
    """Tabulate the risks against the defenses, with the cost in the last row."""
    columns = [Column("Can the server learn…", numeric=False, wraps=True)]
    columns += [Column(name_of(run.defense), numeric=False, wraps=True) for run in result.runs]
    statuses = [[risk_of(result, run, risk).status for run in result.runs] for risk in RISKS]
    rows = [
        [QUESTIONS[risk], *(f"{MARKS[x]} {WORDS.get(x, x)}" for x in own)]
        for risk, own in zip(RISKS, statuses, strict=True)
    ]
    first = result.runs[0]
    cost = (
        f"The model's {METRIC_NAMES[first.metric]} (guessing: "
        f"{in_metric(first, first.merit_of_guessing())})"
    )
    scores = (
        in_metric(x, x.merit()) + " (not clearly above guessing)" * (x.defense not in result.useful)
        for x in result.runs
    )
    return columns, [*rows, [cost, *scores]]


def kind_of(run: Run) -> str | None:
    """Say what a defense with a proof against the server does, for one who has not met it."""
    units = {each.unit for each in run.guarantees if each.against == "server"}
    if "client" in units:
        return "Each site adds noise, and the server sees only their sum. That hides a whole site."
    if "message" in units:
        return "Each site adds noise to its whole message."
    return "Each site adds noise that is sized to hide any one record." if units else None


def risk_of(result: Assessment, run: Run, name: RiskName) -> Risk:
    return next(x for x in result.risks if (x.defense, x.risk) == (run.defense, name))


def answers(result: Assessment, run: Run) -> list[str]:
    """Return a sentence for each question."""
    return [_answer(run, risk_of(result, run, name)) for name in RISKS]


def _answer(run: Run, risk: Risk) -> str:
    about = QUESTIONS[risk.risk]
    if risk.status == "bounded":
        assert risk.bound is not None
        return _proved(risk.risk, risk.bound)
    if risk.status == "inconclusive":
        return f"{about} could not be judged: {risk.reason}."
    if risk.status == "not shown":
        return (
            f"Our attack did not learn {about.lower()}, and no proof within your limit rules "
            "that out."
        )
    if risk.risk == "make-up":
        return _make_up(run)
    if not risk.scores:
        return f"The server knows {about.lower()}: {risk.reason}."
    return _found(next(x for x in _by_plainness(risk.scores) if x.verdict == "leaks"))


def _proved(risk: RiskName, bound: float) -> str:
    if risk == "make-up":
        return (
            "It is proved that a yes-or-no guess about a site, which would be right half the time, "
            f"is right at most {_at_most(2**bound / 2)} of the time."
        )
    if risk == "labels":
        return (
            "It is proved that the chance of guessing a label grows by a factor of at most "
            f"{math.ceil(100 * 2**bound) / 100:.2f}."
        )
    if risk == "membership":
        return (
            f"It is proved that a test finds at most {_at_most(bound)} of those who took part, if "
            "it wrongly accuses 1% of the others."
        )
    return (
        "It is proved that a guess at a person's record, which would succeed 1% of the time, "
        f"succeeds at most {_at_most(bound)} of the time."
    )


def _at_most(share: float) -> str:
    return f"{math.ceil(1000 * share) / 1000:.1%}"


def _make_up(run: Run) -> str:
    leaks = [leak for leak in run.whole_run if leak.verdict == "leaks"]
    best = min(leaks, key=lambda leak: leak.errors()[0] / (leak.errors()[1] + 1e-9))
    if best.errors()[0] < _CLEARLY_LESS * best.errors()[1]:
        return (
            f"The server can estimate each site's share of {best.property} to within "
            f"{100 * best.errors()[0]:.0f} points; from the labels alone, "
            f"{100 * best.errors()[1]:.0f}."
        )
    best = max(leaks, key=lambda leak: leak.attack_accuracy)
    return (
        f"The server can tell a site where half the people have {best.property} from one where "
        f"none do, {best.attack_accuracy:.0%} of the time; guessing is right 50% of the time."
    )


_FOUND = {
    "tpr_at_1%_fpr": (
        "The server finds {:.0%} of those who took part, while wrongly accusing 1% of the others."
    ),
    "exact_rows": "The server rebuilds {:.0%} of the records behind a message exactly.",
    "exact_images": "The server rebuilds {:.0%} of the images behind a message exactly.",
    "rebuilt_rows": "Over the run, the server rebuilds {:.1%} of a site's records.",
    "cell_accuracy": (
        "The server gets {:.0%} of a record's values right; a blind guess gets {:.0%}."
    ),
    "label_accuracy": (
        "The server gets {:.0%} of the labels behind a message right; a blind guess gets {:.0%}."
    ),
    "auc": (
        "Shown one who took part and one who did not, the server picks rightly {:.0%} of the "
        "time; without the messages, {:.0%}."
    ),
}


def _by_plainness(scores: list[Score]) -> list[Score]:
    order = list(_FOUND)
    return sorted(scores, key=lambda x: order.index(x.metric) if x.metric in order else len(order))


def _found(score: Score) -> str:
    sentence = _FOUND.get(
        score.metric, "The server's guess at a record is clearly closer to it than a blind guess."
    )
    return sentence.format(score.score, score.baseline)


def advice(result: Assessment) -> Iterator[str]:
    """Say what to do, and what it costs."""
    first = result.runs[0]
    if (chosen := next((x for x in result.runs if x.defense == result.recommended), None)) is None:
        yield "We cannot recommend any of these configurations."
        yield from _obstacles(result)
        return
    yield (
        "Keep the system as it is, with no defense added."
        if chosen.defense == "none"
        else f"Use {chosen.defense}."
    )
    if result.proved:
        yield "It is the most useful configuration that is proved to be within your limits."
    else:
        yield (
            "Nothing here is both useful and proved to be within your limits. This one only "
            "measured well, and a better attack may break it."
        )
    if chosen is not first:
        yield (
            f"The model's {METRIC_NAMES[first.metric]} is then "
            f"{in_metric(chosen, chosen.merit())}, "
            f"against {in_metric(first, first.merit())} with {name_of(first.defense)}."
        )
    if risk_of(result, chosen, "labels").status != "bounded":
        yield "It is not proved to hide the labels."


def _obstacles(result: Assessment) -> Iterator[str]:
    proved = [
        run.defense
        for run in result.runs
        if all(risk_of(result, run, name).status == "bounded" for name in RISKS[:3])
    ]
    if proved:
        yield (
            f"Only {' and '.join(proved)} is proved to be within your limits, and its model is "
            "of no use."
        )
    for run in result.runs:
        statuses = [risk_of(result, run, name).status for name in RISKS[:3]]
        if statuses[0] != "bounded" == statuses[1] and run.defense in result.useful:
            yield f"{run.defense} protects single people, but not a site's make-up."
    yield (
        "Noise that hides a whole site costs less with more sites in a round (a hundred or more), "
        "fewer rounds, or a looser limit."
        if proved or any(few_clients(result))
        else "Try --defense distributed-dp, with gradients or updates of equal weight."
    )


def site_table(result: Assessment) -> tuple[list[Column], list[list[str]]] | None:
    """Tabulate what the server takes each site's make-up to be, in the system as it is."""
    if not (leaks := result.runs[0].whole_run) or len(result.sites) > _MAX_SITES:
        return None
    columns = [
        Column("site", numeric=False),
        Column("records"),
        *(Column(x.property) for x in leaks),
    ]
    rows = [
        [site, f"{size:,}", *(f"{leak.shares[at]:.0%}" for leak in leaks)]
        for at, (site, size) in enumerate(zip(result.sites, result.data.client_rows, strict=True))
    ]
    errors = [f"{100 * leak.errors()[0]:.1f} points" for leak in leaks]
    return columns, [*rows, ["off on average by", "", *errors]]


def untested(result: Assessment) -> Iterator[str]:
    asked = list(dict.fromkeys(leak.property for run in result.runs for leak in run.whole_run))
    yield f"Any part of a site's make-up but {', '.join(asked)}." if asked else "A site's make-up."
    yield (
        "A server that breaks the protocol, sites that collude, and anything outside the messages."
    )
    yield (
        "Most single messages. Unless an attack follows the whole run, records and labels are "
        "attacked in a sample of 8 and 30."
    )
    yield (
        "People with several records. A proof about one person covers one record of theirs, "
        "unless it covers a whole site."
    )
    yield "Your own code. This is a simulation, whose noise and secure sums are ideal."
    yield from (f"{x.defense}, which failed: {x.cause}." for x in result.failures)
