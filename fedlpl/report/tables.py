"""A result's tables as plain text, for the terminal and the page alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedlpl.results.guarantees import Attacker, Guarantee
from fedlpl.results.simulation import Data, Leakage, Result, Run, WholeRun


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True
    wraps: bool = False


TRAINING_COLUMNS = (
    Column("defense", numeric=False, wraps=True),
    Column("accuracy"),
    Column("utility"),
    Column("privacy spent (ε in nats)", numeric=False, wraps=True),
)
LEAKAGE_COLUMNS = (
    Column("secret", numeric=False, wraps=True),
    Column("model", numeric=False),
    Column("AUC"),
    Column("label\nAUC"),
    Column("funda-\nmental"),
    Column("gain"),
    Column("95% interval"),
    Column("proved\nbound"),
    Column("Δ_Adv"),
    Column("verdict", numeric=False),
)
WHOLE_RUN_COLUMNS = (
    Column("secret", numeric=False, wraps=True),
    Column("AUC"),
    Column("gain"),
    Column("95% interval"),
    Column("proved\nbound"),
    Column("share\nerror"),
    Column("by labels\nalone"),
    Column("verdict", numeric=False),
)
GROUP_COLUMNS = (
    Column("defense", numeric=False, wraps=True),
    Column("secret", numeric=False, wraps=True),
    Column("guessed", numeric=False, wraps=True),
    Column("attacker"),
    Column("labels only"),
)
READING_COLUMNS = (
    Column("column", numeric=False, wraps=True),
    Column("read as", numeric=False),
    Column("role", numeric=False),
    Column("values", numeric=False, wraps=True),
)

LEGEND = (
    ("AUC", "how well the attacker ranks yes above no (chance is 0.5); label AUC uses labels only"),
    ("fundamental", "bits that the labels alone give away, which no defense can remove"),
    ("gain", "bits that the message adds to the labels; 1 bit doubles the chance of a right guess"),
    ("utility", "the same measure for the task; Δ_Adv is gain minus utility"),
    ("leaks", "the gain or the excess in AUC is above 0, at 95% over all these tests together"),
)  # fmt: skip
WHOLE_RUN_LEGEND = (
    ("whole run", "by all its messages, does half of a client's data have the property, or none?"),
    ("share error", "points by which the attacker misses a real client's share of the property"),
    ("inconclusive", "no leak was shown, but the test had no power to show one"),
)  # fmt: skip

METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced-accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "f1": "F1",
    "r2": "R²",
}
_MAX_CLIENTS_LISTED = 30


def in_metric(run: Run, value: float) -> str:
    return f"{value:.1%}" if run.metric.endswith("accuracy") else f"{value:z.3f}"


def metric_table(result: Result) -> tuple[list[Column], list[list[str]]]:
    """Tabulate every metric, and the range of the chosen one over the clients."""
    first = result.runs[0]
    columns = [Column("defense", numeric=False, wraps=True)]
    columns += [Column(METRIC_NAMES[name].replace(" ", "\n")) for name in first.metrics]
    columns.append(Column(f"{METRIC_NAMES[first.metric]}\nby client"))

    def row(
        name: str, metrics: Mapping[str, float], clients: Sequence[Mapping[str, float]]
    ) -> list[str]:
        own = [each[first.metric] for each in clients if first.metric in each]
        spread = f"{min(own):z.3f} to {max(own):z.3f}" if own else "-"
        return [name, *(_cell(metrics, each) for each in first.metrics), spread]

    rows = [row(run.defense, run.metrics, run.client_metrics) for run in result.runs]
    return columns, [*rows, row("(guessing)", first.guessing_metrics, ())]


def client_table(result: Result) -> tuple[list[Column], list[list[str]]] | None:
    """Tabulate the chosen metric for each client, unless they are too many to read."""
    runs, sizes = [run for run in result.runs if run.client_metrics], result.data.client_rows
    if not runs or len(sizes) > _MAX_CLIENTS_LISTED:
        return None
    columns = [
        Column("site", numeric=False, wraps=True),
        Column("records"),
        *(Column(x.defense, wraps=True) for x in runs),
    ]
    return columns, [
        [
            result.data.site(client),
            f"{size:,}",
            *(_cell(x.client_metrics[client], x.metric) for x in runs),
        ]
        for client, size in enumerate(sizes)
    ]


def _cell(metrics: Mapping[str, float], name: str) -> str:
    return f"{metrics[name]:z.3f}" if name in metrics else "-"


def undefended(result: Result) -> Run | None:
    return next((run for run in result.runs if run.defense == "none"), None)


def by_attacker(result: Result) -> Result:
    """Return it with what the user's own attacker found as a further run after each."""
    runs = []
    for run in result.runs:
        runs.append(run)
        if own := run.own_attack:
            name = f"{run.defense}, by {own.attacker.rpartition('.py:')[2]}"
            found = {"defense": name, "leakage": own.leakage, "whole_run": own.whole_run}
            runs.append(run.model_copy(update=found | {"naive": [], "own_attack": None}))
    return result.model_copy(update={"runs": runs})


def heading(result: Result) -> str:
    study = result.study
    shared = study["share"]
    if shared == "activations":
        shared = f"{study['layer']} activations ({study['setting']})"
    return (
        f"{result.data.name} ({result.data.rows:,} rows), task {', '.join(study['task'])}: "
        f"{study['clients']:,} clients share {shared}, {study['rounds']:,} rounds"
    )


def leakage_title(result: Result) -> str:
    messages = max(leak.messages_per_trial for run in result.runs for leak in run.leakage)
    return (
        "What one message leaks"
        if messages == 1
        else f"What {messages:,} of a real client's messages leak"
    )


def reading_rows(data: Data) -> list[list[str]]:
    return [[column.name, column.kind, column.role, column.detail] for column in data.columns]


def bin_lines(data: Data) -> list[str]:
    return [f"{name} is binned: {'; '.join(classes)}" for name, classes in data.bins.items()]


def training_rows(result: Result) -> list[list[str]]:
    return [_training_row(run, result.attacker()) for run in result.runs]


def _training_row(run: Run, attacker: Attacker) -> list[str]:
    spent = [describe(guarantee) for guarantee in run.guarantees] or ["no guarantee"]
    if run.membership_bound is not None:
        found = at_most(run.membership_bound)
        unstaged = ", unstaged" if any(each.staged for each in run.guarantees) else ""
        spent.append(
            f"membership{unstaged}: the {attacker} finds at most {found} at 1% false alarms"
        )
    if run.utility_bound_bits is not None:
        spent.append(f"utility proved at most {run.utility_bound_bits:.2f} bits")
    if run.unprotected:
        spent.append(f"unprotected: {', '.join(run.unprotected)}")
    return [run.defense, f"{run.accuracy:.3f}", f"{run.utility_bits:.2f}", "\n".join(spent)]


def leakage_row(leak: Leakage) -> list[str]:
    low, high = leak.gain_interval
    return [
        leak.property if leak.values == 2 else f"{leak.property} ({leak.values} values)",
        "input" if leak.model_input else "withheld",
        f"{leak.auc:.3f}",
        f"{leak.label_only_auc:.3f}",
        f"{leak.fundamental_bits:.2f}",
        signed(leak.gain_bits),
        f"{signed(low)} to {signed(high)}",
        "-" if leak.gain_bound_bits is None else f"{leak.gain_bound_bits:.2f}",
        signed(leak.delta_adv_bits),
        leak.verdict,
    ]


def whole_run_row(leak: WholeRun) -> list[str]:
    row = dict(zip((column.title for column in LEAKAGE_COLUMNS), leakage_row(leak), strict=True))
    row["share\nerror"] = f"{100 * leak.errors()[0]:.1f}"
    row["by labels\nalone"] = f"{100 * leak.errors()[1]:.1f}"
    return [row[column.title] for column in WHOLE_RUN_COLUMNS]


def group_rows(result: Result) -> list[list[str]]:
    """Accuracy on the exact value, and on the values that `focal` treats as similar to it."""
    return [
        [run.defense, leak.property, what, f"{ours:.3f}", f"{theirs:.3f}"]
        for run in result.runs
        for leak in run.leakage
        if leak.groups
        for what, ours, theirs in (
            ("exactly", leak.attack_accuracy, leak.label_only_accuracy),
            *((x.group, x.attack_accuracy, x.label_only_accuracy) for x in leak.groups),
        )
    ]


def at_most(share: float) -> str:
    """Round a bound up, so that it still holds."""
    return f"{math.ceil(1000 * share) / 1000:.1%}"


def signed(bits: float) -> str:
    return f"{bits:+z.2f}"


def amount(epsilon: float) -> str:
    """
    >>> amount(2.0), amount(1.1428), amount(73.96), amount(12345.6)
    ('2', '1.14', '74', '12,346')
    """
    return f"{epsilon:.3g}" if epsilon < 999 else f"{epsilon:,.0f}"


def describe(guarantee: Guarantee) -> str:
    hidden = {
        ("message", "message"): "one message",
        ("message", "run"): "all of a client's messages, whole run",
        ("record", "message"): "one record, one message",
        ("record", "run"): "one record, whole run",
        ("person", "run"): "one person, whole run",
        ("client", "message"): "one client, one round",
        ("client", "run"): "one client, whole run",
        ("site", "run"): "one site with all its clients, whole run",
    }[guarantee.unit, guarantee.scope]
    delta = f", δ={guarantee.delta:g}" if guarantee.delta else ""
    against = "" if guarantee.against == "server" else f", only against {guarantee.against}"
    staged = ", as staged here" if guarantee.staged else ""
    zeroed = " (beside a zero gradient)" if guarantee.neighbors == "zero-out" else ""
    return f"ε={amount(guarantee.epsilon)}{delta}: {hidden}{staged}{zeroed}{against}"
