"""The people behind a mean, in words: how many, and which of them fare worst."""

from collections.abc import Iterator, Sequence

from fedlpl.metrics.judge import is_above_zero
from fedlpl.report.blocks import Column, Heading, ReportBlock, ReportTable, note, text_column
from fedlpl.report.words import QUESTIONS, name_of, plainest
from fedlpl.results.benchmark import People, Score

_COLUMNS = (
    *map(text_column, ("defense", "question", "attack")),
    *map(Column, ("people", "by chance")),
    text_column("worst off"),
)
_DONE = {"reconstruction": "rebuilt whole", "membership": "found"}
_EXPOSED = "guessed rightly, of those whom the rest of their record does not give away"


def people_in_words(scores: Sequence[Score]) -> Iterator[str]:
    """Say how many people the leak that reaches most of them reaches, and who fares worst."""
    counted = [(x, x.people) for x in scores if x.people and x.people.count and is_telling(x)]
    if not counted:
        return
    score, people = max(counted, key=lambda each: each[1].count - each[1].by_chance)
    done = _DONE.get(score.risk, _EXPOSED)
    leaks = [x for x in scores if x.verdict == "leaks"]
    is_another = leaks and getattr(plainest(leaks), "attack", None) != score.attack
    of, were = (
        "By another attack, of" if is_another else "Of",
        "was" if people.count == 1 else "were",
    )
    yield (
        f"{of} {people.among:,} people, {people.count:,} {were} {done}; chance would give "
        f"{people.by_chance:,.0f}."
    )
    if worst := worst_off_in_words(people):
        yield f"Worst off are those with {worst}."


def is_telling(score: Score) -> bool:
    """Say whether its count of people is more than chance, by its own test or else its mean's."""
    own = score.people and score.people.excess_interval
    return is_above_zero([own or score.excess_interval])


def worst_off_in_words(people: People) -> str | None:
    """Name the group that fares worst with its share, if that is above everyone's."""
    worst = people.worst_off
    if worst is None or worst.score <= people.count / people.among:
        return None
    return f"{worst.group}: {worst.score:.0%} of them"


def people_table(scores: Sequence[tuple[str, Score]]) -> Iterator[ReportBlock]:
    """Tabulate the people behind each of these scores, which come with their defenses."""
    rows = [
        [
            name_of(defense),
            QUESTIONS[score.risk] + (f"\n{score.about}" if score.about else ""),
            score.attack or "",
            f"{people.count:,} of {people.among:,}",
            f"{people.by_chance:,.1f}",
            (is_telling(score) and worst_off_in_words(people)) or "",
        ]
        for defense, score in scores
        if (people := score.people)
    ]
    if rows:
        yield Heading("The people behind the means", 3)
        yield ReportTable.of(_COLUMNS, rows)
        yield note(
            "People who were rebuilt whole, found at 1% false alarms, or guessed rightly though "
            "the rest of their record does not give them away. The worst-off group is chosen on "
            "half of them, and scored on the other half."
        )
