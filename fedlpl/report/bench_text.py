"""A benchmark in words and rows, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fedlpl.report.tables import Column
from fedlpl.results.base import Interval
from fedlpl.results.benchmark import Benchmark, Condition, Entry

if TYPE_CHECKING:
    from fedlpl.federation.scenario import Scenario

COLUMNS = (
    Column("attack", numeric=False, wraps=True),
    Column("defense", numeric=False, wraps=True),
    Column("metric", numeric=False, wraps=True),
    Column("score"),
    Column("blind"),
    Column("excess, 95%"),
    Column("trials"),
    Column("verdict", numeric=False),
)
PAGE_COLUMNS = (*COLUMNS[:4], Column("95% interval"), *COLUMNS[4:])
SERVERS = {"honest": "A server that follows the protocol", "malicious": "A malicious server"}
_CURIOUS = "A curious site, which sees only the shared models"
WARNING = (
    "This result holds private data: records of the clients, beside what the attacks recovered. "
    "Leave out --examples, or add --no-examples, before you pass it on."
)

_MEANINGS = {
    "cell_accuracy": "the share of cells right; a number, within 0.319 standard deviations",
    "exact_rows": "the share of rows all right, with numbers within 0.001 standard deviations",
    "whole_rows": "the share of rows with every cell right",
    "confident_cell_accuracy": "cell accuracy on the quarter of cells that the guess is surest of",
    "column_accuracy": "cell accuracy in one column",
    "rebuilt_rows": "the share of a client's rows rebuilt at some time in the run",
    "correlation": "of a signal with the true one, each channel without its mean; at most 1",
    "psnr": "peak signal-to-noise ratio in dB, at most 100",
    "ssim": "structural similarity, at most 1",
    "exact_images": "the share of images with every pixel right",
    "exact_signals": "the share of signals with every value within 0.01 standard deviations",
    "token_f1": "the F1 of the set of tokens in a batch, whichever text they are in",
    "rouge_l": "the F1 of a text's longest run of tokens in the right order, with gaps allowed",
    "rouge_1": "the F1 of a text's tokens",
    "rouge_2": "the F1 of a text's pairs of neighboring tokens",
    "exact_texts": "the share of texts with every token right",
    "label_accuracy": "the share of a batch's labels recovered, in any order",
    "tpr_at_1%_fpr": "the share of members found while 1% of others are accused",
    "tpr_at_0.1%_fpr": "the same while 0.1% are",
    "auc": "how well the attacker ranks yes above no (chance is 0.5)",
    "gain_bits": "bits that the message adds to the labels",
}


def setting(condition: Condition) -> str:
    sent = f"{condition.layer} activations" if condition.layer else condition.share
    stage = f"after {condition.rounds:,} rounds" if condition.rounds else "untrained"
    seed = f", seed {condition.seed}" * bool(condition.seed)
    return (
        f"{condition.data}, {condition.model} {stage}: {sent}, batch {condition.batch_size}{seed}"
    )


def boards(result: Benchmark, headlines: bool) -> dict[str, dict[str, list[Entry]]]:
    """Group the entries by kind of server and by setting, with each defense's best first."""
    found: dict[str, dict[str, list[Entry]]] = {server: {} for server in SERVERS}
    for entry in result.results:
        if entry.headline or not headlines:
            found[entry.server].setdefault(setting(entry), []).append(entry)
    defenses = list(dict.fromkeys(entry.defense for entry in result.results))
    metrics = list(_MEANINGS)

    def rank(entry: Entry) -> tuple[float, ...]:
        kind = metrics.index(entry.metric) if entry.metric in metrics else len(metrics)
        return defenses.index(entry.defense), kind, entry.score is None, -(entry.score or 0)

    titles = SERVERS if result.attacker() == "server" else {"honest": _CURIOUS}
    return {
        titles[server]: {name: sorted(each, key=rank) for name, each in settings.items()}
        for server, settings in found.items()
        if settings
    }


def row(entry: Entry, with_interval: bool = False) -> list[str]:
    digits = 1 if entry.metric == "psnr" else 3

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    def span(interval: Interval | None, sign: str) -> str:
        return " to ".join(f"{end:{sign}z.{digits}f}" for end in interval or ())

    summed = f" ({entry.records} records)" * (entry.records != entry.batch_size)
    return [
        entry.attack,
        entry.defense + summed,
        entry.metric + (f"\n{entry.about}" if entry.about else ""),
        number(entry.score) + f"\n≤ {number(entry.bound)}" * (entry.bound is not None),
        *[span(entry.interval, "")] * with_interval,
        number(entry.baseline),
        span(entry.excess_interval, "+"),
        f"{entry.trials}" + f"\n({entry.failed_trials} failed)" * bool(entry.failed_trials),
        entry.verdict,
    ]


def legend(result: Benchmark, headlines: bool) -> list[tuple[str, str]]:
    shown = {entry.metric for entry in result.results if entry.headline or not headlines}
    return [
        *((metric, meaning) for metric, meaning in _MEANINGS.items() if metric in shown),
        *[("≤", "what no attack can exceed, by the defense's proof")]
        * any(x.bound for x in result.results),
        ("blind", "the best guess that never saw the message, scored in the same way"),
        ("leaks", "the excess over it is above 0 at 95%, for this row alone"),
        ("not shown", "this attack did not do better, which does not make the defense safe"),
    ]


def remarks(result: Benchmark) -> list[str]:
    failures = [
        f"Failed: {x.attack} under {x.defense} ({setting(x)}), in {x.failed_trials} of "
        f"{x.failed_trials + x.trials} trials: {x.cause}."
        for x in result.results
        if x.failed_trials
    ]
    # A few exact records are a leak even where the rest drag the headline below a blind guess.
    unshown = {_condition(x) for x in result.results if x.headline and x.verdict != "leaks"}
    exact = [
        f"{x.attack} under {x.defense} ({setting(x)}) recovered {x.score:.1%} of the records "
        "exactly, though its headline score shows no leak."
        for x in result.results
        if x.metric.startswith("exact_")
        and _condition(x) in unshown
        and (x.verdict == "leaks" or (x.score and not x.baseline))
    ]
    unsure = (x for x in result.results if x.headline and x.verdict == "inconclusive" and x.trials)
    doubts = [f"Inconclusive: {x.inconclusive_reason}." for x in unsure]
    skipped = [
        f"Not run: {x.attack} on {x.data}{f' under {x.defense}' * bool(x.defense)}: {x.reason}."
        for x in result.skipped
    ]
    return list(
        dict.fromkeys(
            [*failures, *exact, *doubts, *skipped, *(f"Note: {x}." for x in result.notices)]
        )
    )


def _condition(entry: Entry) -> tuple[object, ...]:
    return tuple(getattr(entry, name) for name in Condition.model_fields)


def threat_model(
    conditions: Sequence[Condition], scenarios: Sequence["Scenario"], of_the_run: bool = False
) -> list[str]:
    run = ["In a game about the whole run, it gets every round of an ordinary training."]
    return list(dict.fromkeys([*_threat_model(conditions, scenarios), *run * of_the_run]))


def _threat_model(
    conditions: Sequence[Condition], scenarios: Sequence["Scenario"]
) -> Iterator[str]:
    yield (
        "The attacker is the server. In each trial it gets one message that a Flower client sent "
        "after its defense, or under secure aggregation the sum of all the clients' messages."
    )
    yield (
        "It knows the model, the encoding of its inputs, the batch size, the learning rate and the "
        "defense. It is not told the clients' noise, their private layers, or a batch's labels "
        "(but for the property attack, which is scored beyond them)."
    )
    for scenario in scenarios:
        yield (
            f"Of {scenario.dataset.name} it has {len(scenario.split.attacker):,} records of its "
            "own, none of them a client's. The blind guesses have the same."
        )
    if any(condition.server == "malicious" for condition in conditions):
        yield (
            "A malicious server also chooses the weights (trap-weights) or adds a layer (imprint), "
            "and the client does not check. Those results are listed apart."
        )
