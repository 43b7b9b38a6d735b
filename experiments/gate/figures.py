"""Reads the gate's figures from a command's JSON, by the fields that the manual shows."""

from typing import NamedTuple

CANNOT_LEAK = {"coin", "echo"}  # the columns that inputs.py adds


class Figure(NamedTuple):
    """One number of one run, with what it would be without the messages, and its verdict."""

    value: float
    baseline: float | None = None
    verdict: str | None = None


def figures_of(result):
    """Return the result's figures, by defense and name."""
    if "epsilon_lower" in result:
        return {(result["defense"], "lower bound on ε"): Figure(result["epsilon_lower"])}
    if "results" in result:
        return {
            (entry["defense"], f"`{entry['attack']}`: `{entry['metric']}`"): Figure(
                entry["score"], entry["baseline"], _own_verdict(entry)
            )
            for entry in result["results"]
        }
    return {
        (run["defense"], name): figure for run in result["runs"] for name, figure in _of_run(run)
    }


def _of_run(run):
    yield "accuracy", Figure(run["accuracy"], run["majority_accuracy"])
    # Of several guarantees with one scope the first is the defense's own, so it is given last.
    for guarantee in reversed(run["guarantees"]):
        if not guarantee["staged"]:
            yield f"ε of the {guarantee['scope']}", Figure(guarantee["epsilon"])
    for victims, leaks in (("real clients", run["leakage"]), ("probes", run["whole_run"])):
        for leak in leaks:
            about = f"{leak['attribute']}, on {victims}"
            yield f"AUC for {about}", Figure(leak["auc"], leak["label_only_auc"], leak["verdict"])
            yield f"proved bits for {about}", Figure(leak["gain_bound_bits"])
    nulls = [x for x in run["leakage"] + run["whole_run"] if x["attribute"] in CANNOT_LEAK]
    if nulls:
        yield (
            "share of runs with a false alarm",
            Figure(any(leak["verdict"] == "leaks" for leak in nulls)),
        )
        excess = [leak["auc"] - leak["label_only_auc"] for leak in nulls]
        yield "AUC beyond the labels, where nothing leaks", Figure(sum(excess) / len(excess))


def _own_verdict(entry):
    """A row leaks if any of its metrics does, and a check is of one metric."""
    by_others = entry.get("shown_by") and entry["metric"] not in entry["shown_by"]
    return "not shown" if by_others else entry["verdict"]
