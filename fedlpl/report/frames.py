"""A result as DataFrames, with a row for each secret, seed, trial or risk."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from fedlpl.common.validation import choices
from fedlpl.errors import InputError
from fedlpl.results.assessment import Assessment
from fedlpl.results.base import Interval
from fedlpl.results.benchmark import Benchmark, Condition, Entry
from fedlpl.results.simulation import Compared, Leakage, Result, Run, Seeded

Row = dict[str, Any]

_OURS, _WHOLE, _ONE = "ours", "whole run", "one message"
_KEYS = ["defense", "attacker", "scope", "secret"]
_FIELDS = (
    *("game", "trials", "auc", "label_only_auc", "attack_accuracy", "label_only_accuracy"),
    *("gain_bits", "gain_bound_bits", "fundamental_bits", "delta_adv_bits"),
)


def frame(result: Result | Benchmark, by: str) -> pd.DataFrame:
    kinds = ["secret", "seed", "trial", *["risk"] * isinstance(result, Assessment)]
    if by not in kinds:
        raise InputError(f"a table by {by!r} cannot be made of this result; {choices(by, kinds)}")
    if isinstance(result, Benchmark):
        return _of_benchmark(result, by)
    if isinstance(result, Assessment) and by == "risk":
        return pd.DataFrame(x.model_dump(exclude={"scores", "example"}) for x in result.risks)
    rows: list[Row] = []
    for run in result.runs:
        seeds: Sequence[tuple[int, Run | Seeded]] = [(result.study["seed"], run)]
        if isinstance(run, Compared) and by != "secret":
            seeds = [(each.seed, each) for each in run.seeds]
        for seed, own in seeds:
            common = {"defense": run.defense} | ({} if by == "secret" else {"seed": seed})
            metrics = own.metrics or {"accuracy": run.accuracy}
            for keys, leak in _scores(own):
                each = _trials(leak) if by == "trial" else [_score(leak) | metrics]
                rows += [common | keys | row for row in each]
            if by != "trial":
                found = list(_unscored(run)) or [{}] * (not any(_scores(own)))
                rows += [common | row | metrics for row in found]
    if not rows:
        remedy = "with a secret, and with --examples if its trials are rows of your own data"
        raise InputError(f"this result holds no scores by {by}; run it again {remedy}")
    return pd.DataFrame(rows)


def for_a_paper(result: Result | Benchmark, by: str) -> pd.DataFrame:
    """Return the few columns that fit a page, with each interval beside its figure."""
    if by in ("trial", "risk"):
        return frame(result, by).drop(columns="reason", errors="ignore")
    full = frame(result, by)
    if isinstance(result, Benchmark):
        kept = ["attack", "defense", "data", "batch_size", "rounds", "metric", "about"]
        full = full[full["headline"]].dropna(axis=1, how="all")
        score = _with_interval(full, "score", "score", 3)
        table = full.filter(kept).assign(score=score, blind=full.get("baseline"))
        return table.assign(verdict=full["verdict"])
    keys = full.filter([*_KEYS, "seed", result.runs[0].metric])
    if "auc" not in full:
        return keys.join(full.filter(["verdict"]))
    keys = keys.drop(columns=["attacker"] * (keys["attacker"].nunique() == 1))
    gain = _with_interval(full, "gain_bits", "gain", 2)
    columns: Row = {"AUC": full["auc"], "labels only": full["label_only_auc"], "gain in bits": gain}
    return keys.assign(**columns, verdict=full["verdict"])


def _with_interval(table: pd.DataFrame, value: str, ends: str, digits: int) -> list[str]:
    def cell(x: float, low: float, high: float) -> str:
        interval = "" if pd.isna(low) else f" ({low:z.{digits}f} to {high:z.{digits}f})"
        return "" if pd.isna(x) else f"{x:z.{digits}f}{interval}"

    own = table.reindex(columns=[value, f"{ends}_low", f"{ends}_high"])
    return [cell(*row) for row in own.itertuples(index=False)]


def _scores(run: Run | Seeded) -> Iterator[tuple[Row, Leakage]]:
    own = [(run.own_attack.attacker, run.own_attack)] if run.own_attack else []
    for attacker, found in ((_OURS, run), *own):
        for leak in (*found.whole_run, *found.leakage):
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
        for each in entries:
            keys = {"attacker": _OURS, "scope": scope, "secret": each.property}
            yield keys | {"verdict": "not scored", "reason": each.reason}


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
        keys(x)
        | x.model_dump(include={"score", "baseline", "bound", "trials", "failed_trials"})
        | _ends("score", x.interval)
        | _ends("excess", x.excess_interval)
        | {"verdict": x.verdict}
        for x in result.results
    )


def _ends(name: str, interval: Interval | None) -> Row:
    return dict(zip((f"{name}_low", f"{name}_high"), interval or (None, None), strict=True))
