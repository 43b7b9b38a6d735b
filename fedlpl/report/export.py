"""A result as tables: DataFrames, and CSV and LaTeX in which users' text stays text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedlpl.common.words import choices, printable
from fedlpl.errors import InputError
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import Interval
from fedlpl.results.benchmark import Benchmark, Condition, Entry
from fedlpl.results.simulation import Compared, Leakage, Result, Run, Seeded
from fedlpl_record.files import write_whole

Row = dict[str, Any]

_OURS, _WHOLE, _ONE = "ours", "whole run", "one message"
_KEYS = ["defense", "attacker", "scope", "secret"]
_FIELDS = (
    *("game", "trials", "auc", "label_only_auc", "attack_accuracy", "label_only_accuracy"),
    *("gain_bits", "gain_bound_bits", "fundamental_bits", "delta_adv_bits"),
)
_STARTS_A_FORMULA = ("=", "+", "-", "@")
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a row's end would take them for its options
)


def frame(result: Result | Benchmark, by: str) -> pd.DataFrame:
    """Return a row for each secret, seed, trial or risk."""
    kinds = ["secret", "seed", "trial"]
    if isinstance(result, Assessment):
        kinds.append("risk")
    if by not in kinds:
        raise InputError(f"a table by {by!r} cannot be made of this result; {choices(by, kinds)}")
    if isinstance(result, Benchmark):
        return _of_benchmark(result, by)
    if isinstance(result, Assessment) and by == "risk":
        return pd.DataFrame(risk.model_dump(exclude={"scores", "example"}) for risk in result.risks)
    rows: list[Row] = []
    for run in result.runs:
        seeds: Sequence[tuple[int, Run | Seeded]] = [(result.study["seed"], run)]
        if isinstance(run, Compared) and by != "secret":
            seeds = [(seeded.seed, seeded) for seeded in run.seeds]
        for seed, seeded in seeds:
            common = {"defense": run.defense} | ({} if by == "secret" else {"seed": seed})
            rows += [common | row for row in _rows(run, seeded, by)]
    if not rows:
        remedy = "with a secret, and with --examples if its trials are rows of your own data"
        raise InputError(f"this result holds no scores by {by}; run it again {remedy}")
    return pd.DataFrame(rows)


def _rows(run: Run, seeded: Run | Seeded, by: str) -> list[Row]:
    """Return the rows of one training. With no secret at all, one row still holds its metrics."""
    if by == "trial":
        return [keys | row for keys, leak in _scores(seeded) for row in _trials(leak)]
    rows = [*(keys | _score(leak) for keys, leak in _scores(seeded)), *_unscored(run)]
    metrics = seeded.metrics or {"accuracy": run.accuracy}
    return [row | metrics for row in rows or [{}]]


def for_a_paper(result: Result | Benchmark, by: str) -> pd.DataFrame:
    """Return the few columns that fit a page, with each interval beside its figure."""
    if by in ("trial", "risk"):
        return frame(result, by).drop(columns="reason", errors="ignore")
    full = frame(result, by)
    if isinstance(result, Benchmark):
        kept = ["attack", "defense", "data", "batch_size", "rounds", "metric", "about"]
        full = full[full["headline"]].dropna(axis=1, how="all")
        if any(entry.batch_norm not in (None, "none") for entry in result.results):
            kept += ["batch_norm", "statistics_given"]
        if any(entry.labels_given for entry in result.results):
            kept.append("labels_given")
        score = _with_interval(full, "score", "score", 3)
        table = full.filter(kept).assign(score=score, blind=full.get("baseline"))
        return table.assign(verdict=full["verdict"])
    keys = full.filter([*_KEYS, "seed", result.runs[0].metric])
    if "auc" not in full:
        return keys.join(full.filter(["verdict"]))
    if keys["attacker"].nunique() == 1:
        keys = keys.drop(columns="attacker")
    gain = _with_interval(full, "gain_bits", "gain", 2)
    columns: Row = {"AUC": full["auc"], "labels only": full["label_only_auc"], "gain in bits": gain}
    return keys.assign(**columns, verdict=full["verdict"])


def _with_interval(table: pd.DataFrame, value: str, ends: str, digits: int) -> list[str]:
    def cell(figure: float, low: float, high: float) -> str:
        interval = "" if pd.isna(low) else f" ({low:z.{digits}f} to {high:z.{digits}f})"
        return "" if pd.isna(figure) else f"{figure:z.{digits}f}{interval}"

    columns = table.reindex(columns=[value, f"{ends}_low", f"{ends}_high"])
    return [cell(*row) for row in columns.itertuples(index=False)]


def _scores(run: Run | Seeded) -> Iterator[tuple[Row, Leakage]]:
    custom = [(run.own_attack.attacker, run.own_attack)] if run.own_attack else []
    for attacker, findings in ((_OURS, run), *custom):
        for leak in (*findings.whole_run, *findings.leakage):
            count = leak.messages_per_trial
            scope = _WHOLE if leak.game == _WHOLE else _ONE if count == 1 else f"{count} messages"
            yield {"attacker": attacker, "scope": scope, "secret": leak.property}, leak


def _score(leak: Leakage) -> Row:
    return {
        **{name: getattr(leak, name) for name in _FIELDS},
        **_ends("gain", leak.gain_interval),
        **_ends("excess_auc", leak.excess_auc_interval),
        "verdict": leak.verdict,
        "reason": leak.inconclusive_reason,
    }


def _unscored(run: Run) -> Iterator[Row]:
    """These get a row too, or a secret that could not be tested would pass for a safe one."""
    for scope, entries in ((_WHOLE, run.whole_run_unscored), (_ONE, run.unscored)):
        for entry in entries:
            keys = {"attacker": _OURS, "scope": scope, "secret": entry.property}
            yield keys | {"verdict": "not scored", "reason": entry.reason}


def _trials(leak: Leakage) -> Iterator[Row]:
    columns = dict(leak.by_trial or {})
    for trial, values in enumerate(zip(*columns.values(), strict=True)):
        yield {"trial": trial, **dict(zip(columns, values, strict=True))}


def _of_benchmark(result: Benchmark, by: str) -> pd.DataFrame:
    def keys(entry: Entry) -> Row:
        return entry.model_dump(include={*Condition.model_fields, "metric", "about", "headline"})

    if by == "trial":
        return pd.DataFrame(
            keys(entry) | {"trial": trial, "score": score}
            for entry in result.results
            for trial, score in enumerate(entry.by_trial)
        )
    return pd.DataFrame(
        keys(entry)
        | entry.model_dump(include={"score", "baseline", "bound", "trials", "failed_trials"})
        | _ends("score", entry.interval)
        | _ends("excess", entry.excess_interval)
        | {"verdict": entry.verdict}
        for entry in result.results
    )


def _ends(name: str, interval: Interval | None) -> Row:
    return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))


def has_examples(result: Result | Benchmark) -> bool:
    """Say whether it holds records, or was allowed to. Only its owner may then read its files."""
    if result.study.get("examples"):
        return True
    if isinstance(result, Assessment):
        return any(risk.example for risk in result.risks)
    return isinstance(result, Benchmark) and bool(result.examples)


def write(result: Result | Benchmark, text: str, path: Path) -> None:
    """Write one of the result's tables."""
    try:
        if has_examples(result) and (path.is_file() or not path.exists()):  # not /dev/stdout
            write_whole(path.resolve(), text, private=True)
        else:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from None


def csv(table: pd.DataFrame) -> str:
    r"""Return it as CSV, with a quote before each cell that a spreadsheet would run as a formula.

    >>> csv(pd.DataFrame({"site": ["=1+1"], "gain": [-0.5]}))
    "site,gain\n'=1+1,-0.5\n"
    """

    def as_text(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        quote = "'" if cell.lstrip().startswith(_STARTS_A_FORMULA) else ""
        return quote + printable(cell)

    return table.map(as_text).to_csv(index=False, lineterminator="\n")


def latex(table: pd.DataFrame) -> str:
    """Return a `tabular`, which needs the package booktabs."""

    def line(cells: tuple[Any, ...]) -> str:
        texts = (
            "" if pd.isna(x) else f"{x:z.3f}" if isinstance(x, float) else printable(str(x))
            for x in cells
        )
        return " & ".join(text.translate(_LATEX) for text in texts) + r" \\"

    sides = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    head = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", line(tuple(table.columns)), r"\midrule"]
    rows = map(line, table.itertuples(index=False, name=None))
    return "\n".join([*head, *rows, r"\bottomrule", r"\end{tabular}", ""])
