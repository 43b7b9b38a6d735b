"""The first screen of every report: risks against defenses, their cost, and plain sentences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedlpl.common.words import listed
from fedlpl.config.study import MAX_MEMBERSHIP, MAX_RUN_GAIN
from fedlpl.metrics import risks
from fedlpl.report import claims
from fedlpl.report.blocks import FirstScreen, Legend, ReportTable, Term, text_column
from fedlpl.report.people import people_in_words
from fedlpl.report.sizes import bound_in_short, leak_in_short
from fedlpl.report.words import (
    ATTACKERS,
    LIMIT_NOT_PROVED,
    METRIC_NAMES,
    QUESTIONS,
    bound_in_words,
    capitalized,
    coin_at_most,
    conditions,
    in_metric,
    is_limit_proved,
    is_staged,
    leak_in_words,
    name_of,
    noise_in_words,
    title_of,
    uncapitalized,
)
from fedlpl.results.assessment import RISKS, Assessment, Risk, RiskName
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.finding import Finding
from fedlpl.results.simulation import Comparison, Leakage, Result, Run

Statuses = Mapping[str, Sequence[str]]  # for each question, its status under each defense

NOT_ASKED, ALONE, _NOT_SENT = "not asked", "each site alone", "– nothing is sent"
_MAX_NAMED = 4
_MAX_ACROSS = 4
_MARKS = {
    "leaks": ("✗ leaks to {}", "our attack learned it"),
    "bounded": (
        "✓ bounded by proof for {}",
        "no attack on what it sees can go past the limit, as long as the server and the sites "
        "follow the rules and the noise is as simulated",
    ),
    "not shown": (
        "○ not shown for {}",
        "our attack failed; a better one may not, so this is not safety",
    ),
    "inconclusive": ("? inconclusive", "we could not test it well enough to say"),
    NOT_ASKED: ("– not asked", "it was not tested here; fedlpl assess asks it"),
}
_METRICS = {
    "balanced-accuracy": "the share of right answers, with each class counted alike",
    "auroc": "how often the model ranks a true case above a false one; 1 is always",
    "f1": "how well the model finds each class without false alarms; 1 is best",
    "r2": "the share of the target's spread that the model explains; 1 is all",
}


def first_screen(
    result: Result | Benchmark,
    statuses: Statuses,
    answers: Sequence[str],
    advice: Iterable[str],
    limits: str,
) -> FirstScreen:
    """Return the result's first screen. The `answers` are about its first defense."""
    who, defenses = ATTACKERS[result.attacker()], defenses_of(result)
    shown = {status for row in statuses.values() for status in row}
    marks = [
        (mark.format(who), meaning) for x, (mark, meaning) in _marks(result).items() if x in shown
    ]
    return FirstScreen(
        lead=_lead(result),
        grid=_grid(result, statuses, who),
        who=who,
        about=f"With {name_of(defenses[0])}:" if defenses else "",
        answers=answers,
        advice=" ".join([*advice, *(conditions(result) if isinstance(result, Result) else ())]),
        legend=Legend([*marks, *_terms(result)]),
        limits=limits,
    )


def _marks(result: Result | Benchmark) -> dict[str, tuple[str, str]]:
    return _MARKS | {"bounded": claims.BOUNDED} if claims.claim_of(result) else _MARKS


def defenses_of(result: Result | Benchmark) -> list[str]:
    """Return the defenses that it tried, in order."""
    if isinstance(result, Benchmark):
        return list(dict.fromkeys(entry.defense for entry in result.results))
    return [run.defense for run in result.runs]


def _grid(result: Result | Benchmark, statuses: Statuses, who: str) -> ReportTable:
    """Tabulate the statuses and the costs, with the defenses on top unless they are many."""
    defenses = defenses_of(result)
    chosen = result.recommended if isinstance(result, Assessment | Comparison) else None
    names = [title_of(result, x) + " (recommended)" * (x == chosen) for x in defenses]
    lines: list[list[str]] = [[f"Can {who} learn…", *names]]
    for question, row in statuses.items():
        # Turned on its side, the grid has no room for what the sentences list as not asked.
        if len(defenses) <= _MAX_ACROSS or set(row) != {NOT_ASKED}:
            lines.append([question, *(_marks(result)[status][0].format(who) for status in row)])
    if isinstance(result, Assessment):
        _add_sizes(result, lines[1:])
    if isinstance(result, Result) and (result.attack is None or result.attack.whole_model):
        lines.append(_cost(result))
    if isinstance(result, Assessment) and (alone := result.median_alone()) is not None:
        score = f"{in_metric(result.runs[0], alone)}\nat the median site"
        for line, cell in zip(lines, [ALONE, *[_NOT_SENT] * len(statuses), score], strict=True):
            line.append(cell)
    if len(defenses) > _MAX_ACROSS:
        lines = [*map(list, zip(*lines, strict=True))]
    return ReportTable.of([text_column(title) for title in lines[0]], lines[1:])


def _add_sizes(result: Assessment, lines: Sequence[list[str]]) -> None:
    """Say in each cell how large its leak is, or can be."""
    rows, runs = {line[0]: line for line in lines}, [*enumerate(result.runs, start=1)]
    for risk in result.risks:
        at, run = next(each for each in runs if each[1].defense == risk.defense)
        cell = rows[QUESTIONS[risk.risk]][at]
        if risk.status == "bounded":
            cell += f"\n{bound_in_short(risk)}"
        elif risk.status == "leaks" and (found := _leaks_of(run, risk)):
            size, figures = leak_in_short(found)
            cell = f"{cell.replace('leaks', f'leaks {size}'.strip())}\n{figures}".strip()
        if risk.status != "bounded" and risk.risk in result.accepted():
            mark, *figures_below = cell.split("\n")
            cell = "\n".join([f"{mark} (accepted)", *figures_below])
        rows[QUESTIONS[risk.risk]][at] = cell


def _leaks_of(run: Run, risk: Risk) -> list[Finding]:
    secrets = (risks.lasting(run) or run.leakage) if risk.risk == "make-up" else ()
    return [each for each in (*secrets, *risk.scores) if each.verdict == "leaks"]


def limits_in_words(bits: float, membership: float) -> str:
    """Say how much a proof may let through, for a risk to count as bounded."""
    return (
        f"The limits: a yes-or-no guess about a site or a person may rise from 50% to "
        f"{coin_at_most(bits)} right. A test for who took "
        f"part, or a guess at their record, may rise from 1% to {100 * membership:g}%."
    )


def where_it_leaks(result: Result | Benchmark, statuses: Statuses) -> Iterator[str]:
    """Say under which defenses something leaks, if there are several."""
    who, defenses = ATTACKERS[result.attacker()], defenses_of(result)
    if len(defenses) < 2:
        return
    leaking = [
        name_of(spec)
        for at, spec in enumerate(defenses)
        if any(row[at] == "leaks" for row in statuses.values())
    ]
    if len(leaking) == len(defenses):
        yield f"Something leaks to {who} under every configuration that was tried."
    elif leaking:
        yield f"Something leaks to {who} with {listed(leaking, _MAX_NAMED)}."


def answer(run: Run, risk: Risk, who: str) -> str:
    """Say what was found of one risk under one defense, in one plain sentence."""
    question = QUESTIONS[risk.risk]
    if risk.status == "bounded":
        said = bound_in_words(risk, who)
        return f"{capitalized(claims.IF_IT_CLIPS)}, {uncapitalized(said)}" if run.claim else said
    if risk.status == "inconclusive":
        return f"{question} could not be judged: {_without_flags(risk.reason)}."
    if risk.status == "not shown":
        return (
            f"Our attack as {who} did not learn {question.lower()}, and no proof within your limit "
            "rules that out."
        )
    if risk.risk == "make-up":
        secrets = risks.lasting(run) or run.leakage
        kinds: list[Sequence[Finding]] = [secrets, *([score] for score in risk.scores)]
        leaking = (x for x in kinds if any(each.verdict == "leaks" for each in x))
        return " ".join(leak_in_words(findings, who) for findings in leaking)
    if not risk.scores:
        return f"{capitalized(who)} knows {question.lower()}: {risk.reason}."
    return " ".join([leak_in_words(risk.scores, who), *people_in_words(risk.scores)])


def _without_flags(reason: str | None) -> str:
    """Leave out the remedy if it is a flag. The page has it further down."""
    cause, *remedies = str(reason).split("; ")
    return "; ".join([cause, *(remedy for remedy in remedies if "--" not in remedy)])


def _lead(result: Result | Benchmark) -> str:
    if isinstance(result, Benchmark):
        return (
            f"Attacks on {listed([data.name for data in result.data], _MAX_NAMED)}. Each answer is "
            "the worst of all the attacks and settings below. Most attack one message, and a "
            "server sees every round."
        )
    study, seen = result.study, "The server keeps them all."
    if result.attacker() == "participant":
        seen = (
            "Here one curious site attacks, from the shared models alone. Nothing below says what "
            "the server learns, and it sees more."
        )
    if result.attack and result.attack.view != "server":
        seen = result.attack.assumptions[0]
    where = "your app" if result.attack else f"a simulation on the data “{result.data.name}”"
    task = f"It predicts “{', '.join(study['task'])}”, which is a record's label."
    if result.attack and result.attack.label:
        task = result.attack.label
    searched = isinstance(result, Assessment) and result.search
    rounds = "" if searched else f" for {study['rounds']:,} rounds"
    return (
        f"In {where}, {study['clients']:,} sites train a model together{rounds}. "
        f"{task} In each round, sites send the server messages about how to improve the "
        f"model. {seen} A site's make-up is what kinds of people it holds."
    )


def _cost(result: Result) -> list[str]:
    """Return the grid's row of how good each model is."""
    first = result.runs[0]
    guessing = in_metric(first, first.merit_of_guessing())
    row = [f"The model's {METRIC_NAMES[first.metric]} (guessing: {guessing})"]
    for run in result.runs:
        score, below = in_metric(run, run.merit()), ""
        if isinstance(result, Assessment):
            score, is_useful = (
                in_metric(run, result.merit(run.defense)),
                run.defense in result.useful,
            )
            for each in (x for x in result.usefulness if x.defense == run.defense):
                below = "\n" + " to ".join(in_metric(run, end) for end in each.interval)
        else:
            is_useful = risks.beats_guessing(run, result.data.held_out_rows)
        if is_useful:
            row.append(score + below)
        elif run.lead() < 0:
            row.append(f"{score} (worse than guessing)")
        else:
            row.append(f"{score} (not clearly above guessing)")
    return row


def _terms(result: Result | Benchmark) -> list[Term]:
    """Give a plain reading of the defenses with a proof, of epsilon, and of the metric."""
    runs = () if isinstance(result, Benchmark) else result.runs
    terms = {}
    for run in runs:
        if meaning := noise_in_words(run):
            by_person = run.guarantees[0].unit == "person"
            name = title_of(result, run.defense)
            terms[name if by_person else name.partition(":")[0]] = meaning
    if isinstance(result, Assessment) and result.alone:
        terms[ALONE] = "each site trains its own model on its own records, and sends nothing"
    if any("epsilon" in spec for spec in defenses_of(result)):
        terms["epsilon"] = "how much one defense lets through: smaller is safer, and costs more"
    if runs and (metric := runs[0].metric) in _METRICS:
        terms[METRIC_NAMES[metric]] = _METRICS[metric]
    return list(terms.items())


def of_simulation(result: Result) -> FirstScreen:
    """Return the screen of a result that asked only some of an assessment's questions."""
    run_limit = result.study.get("max_run_gain") or MAX_RUN_GAIN
    message_limit = result.study.get("max_gain") or run_limit
    who = ATTACKERS[result.attacker()]
    runs = [_with_own_leaks(run) for run in result.runs]
    asked = [_risks_asked(run, run_limit) for run in runs]
    statuses = {}
    answers = [answer(runs[0], risk, who) for risk in asked[0].values()]
    if any(_single_messages(run) for run in runs):
        single = [
            risks.of_secrets(run.defense, [*_single_messages(run), *run.unscored], message_limit)
            for run in runs
        ]
        statuses[QUESTIONS["secret"]] = [str(risk.status) for risk in single]
        after_make_up = 1 if "make-up" in asked[0] else 0
        answers.insert(after_make_up, _single_answer(runs[0], single[0], who))
    for name in RISKS:
        statuses[QUESTIONS[name]] = [x[name].status if name in x else NOT_ASKED for x in asked]
    if any(is_staged(run) and run.membership_bound for run in runs):
        answers.append("A bound on a person is for ordinary training, not for staged batches.")
    if unasked := "; ".join(QUESTIONS[name].lower() for name in RISKS if name not in asked[0]):
        answers.append(f"Not asked here: {unasked}. fedlpl assess asks them all.")
    advice = [*where_it_leaks(result, statuses), *_choice(result, who)]
    advice += [f"The run under {failure.defense} failed." for failure in result.failures]
    limits = limits_in_words(run_limit, MAX_MEMBERSHIP)
    if message_limit != run_limit:
        limits += f" From one message, a guess may rise to {coin_at_most(message_limit)}."
    return first_screen(result, statuses, answers, advice, limits)


def _with_own_leaks(run: Run) -> Run:
    """Return the run with what the user's own attacker learned as a leak like any other."""
    if not (custom := run.own_attack):
        return run
    leakage = [*run.leakage, *(leak for leak in custom.leakage if leak.verdict == "leaks")]
    whole_run = [*run.whole_run, *(leak for leak in custom.whole_run if leak.verdict == "leaks")]
    return run.model_copy(update={"leakage": leakage, "whole_run": whole_run})


def _risks_asked(run: Run, limit: float) -> dict[RiskName, Risk]:
    """Return those of an assessment's risks that a simulation can answer."""
    asked: dict[RiskName, Risk] = {}
    if risks.lasting(run) or run.whole_run_unscored:
        asked["make-up"] = risks.make_up(run, limit)
    for name in ("membership", "reconstruction"):
        unplayed = risks.untested(run.defense, name, "it was not asked")
        risk = risks.with_bound(unplayed, run.bound_on(name), MAX_MEMBERSHIP)
        if risk.status == "bounded":
            asked[name] = risk
    if "labels" in run.unprotected:
        asked["labels"] = risks.with_bound(risks.in_the_clear(run.defense, "labels"), None, limit)
    return asked


def _single_messages(run: Run) -> list[Leakage]:
    return [leak for leak in run.leakage if leak.risk == "secret"]


def _single_answer(run: Run, risk: Risk, who: str) -> str:
    if risk.status == "leaks":
        return leak_in_words(_single_messages(run), who)
    if risk.status == "inconclusive":
        return f"Single messages could not be judged: {risk.reason}."
    if risk.status == "bounded":
        return f"It is proved that one message keeps {who} within the limit, but messages add up."
    return f"Our attack as {who} learned no secret from one message alone, but messages add up."


def _choice(result: Result, who: str) -> Iterator[str]:
    chosen = result.recommended if isinstance(result, Comparison) else None
    if run := next((run for run in result.runs if run.defense == chosen), None):
        covers = "the whole run" if result.study.get("max_run_gain") else "one message only"
        yield (
            f"The best configuration that keeps {who} within the limit that you gave is "
            f"{name_of(run.defense)}, with {METRIC_NAMES[run.metric]} "
            f"{in_metric(run, run.merit())}. That limit covers {covers}."
        )
        if not is_limit_proved(result, run):
            yield LIMIT_NOT_PROVED
    elif result.gate:
        yield f"For {who}, the limit that you gave is {'met' if result.gate.passed else 'NOT met'}."
    else:
        yield "We recommend no configuration here; fedlpl assess looks for one."
