"""Writes the gate's figures as Markdown, for the terminal and for docs/measurements.md."""

import math
import statistics
import textwrap
from pathlib import Path

FILE = Path(__file__).parents[2] / "docs/measurements.md"
MARK = "<!-- experiments/gate/run.py --write replaces all that follows. -->\n"


def section(row, checks):
    """Return the row's heading, its command, and a table of its figures beside their limits."""
    header = [row.cases, "figure", f"mean of {row.seeds} seeds (range)", "baseline", "`leaks`"]
    cells = [[*header, "limit"], ["---"] * 6, *map(_cells, checks)]
    filled = [at for at in range(6) if any(line[at] for line in cells[2:])]
    table = [f"| {' | '.join(line[at] for at in filled)} |" for line in cells]
    about = textwrap.fill(" ".join(row.about.split()), 100, break_on_hyphens=False)
    lines = [f"## {row.title}", "", about, "", "```sh", _command(row), "```", "", *table]
    return "\n".join(lines) + "\n"


def rewrite(checked):
    """Put the rows that the manual shows in its page, given every row with its checks."""
    tables = "\n".join(section(row, checks) for row, checks in checked if row.in_manual)
    kept = FILE.read_text()
    FILE.write_text(f"{kept[: kept.index(MARK)]}{MARK}\n{tables}")


def _command(row):
    """Return it in lines that a shell joins, each of which starts with a flag."""
    first, *flags = " ".join(row.command.split()).replace("CASE", row.cases.upper()).split(" --")
    lines = [f"fedlpl {first}"]
    for flag in flags:
        if len(lines[-1]) + len(flag) < 96:
            lines[-1] += f" --{flag}"
        else:
            lines.append(f"    --{flag}")
    return " \\\n".join(lines)


def _cells(check):
    limit = _limit(check.limit) + ("" if check.passed else ": **MISSED**")
    if not check.is_measured:
        return [f"`{check.case}`", check.name, "not measured", "", "", limit]
    values, baselines, verdicts = zip(*check.figures, strict=True)
    mean, low, high = (_number(x(values)) for x in (statistics.fmean, min, max))
    spread = low != high and not isinstance(values[0], bool)
    return [
        f"`{check.case}`",
        check.name,
        f"{mean} ({low} to {high})" if spread else mean,
        "" if None in baselines else _number(statistics.fmean(baselines)),
        "" if None in verdicts else f"{verdicts.count('leaks')} of {len(verdicts)}",
        limit,
    ]


def _limit(limit):
    if limit.known is not None:
        return f"= {limit.known:g}"
    sides = (("≥", limit.at_least), ("≤", limit.at_most))
    parts = [f"{sign} {value:g}" for sign, value in sides if math.isfinite(value)]
    return ", ".join([*parts, "`leaks`"] if limit.leaks else parts).replace("-", "−")


def _number(value):
    return f"{value:.3f}".replace("-", "−")
