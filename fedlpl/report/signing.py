"""The parts of an assessment's page that are signed: the system, its settings, and its worth."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedlpl.report.advice import as_flags
from fedlpl.report.blocks import (
    Bullets,
    Column,
    Folded,
    Heading,
    Paragraph,
    ReportBlock,
    ReportTable,
    Signatures,
    note,
    text_column,
)
from fedlpl.report.screen import ALONE
from fedlpl.report.words import METRIC_NAMES, QUESTIONS, in_metric, joined, title_of
from fedlpl.results.assessment import Assessment

_MAX_SITES = 30
# What each term means, and where it goes in Opacus or Flower.
_TERMS = {
    "unit": ("What the noise hides: one", "what is drawn, and whose gradient is clipped"),
    "noise-multiplier": ("Noise, over the clipping norm", "Opacus's noise_multiplier"),
    "site-noise-multiplier": ("One site's part of that noise", "each site's noise_multiplier"),
    "bands": ("The same, by a site's records", "each site's noise_multiplier"),
    "max-grad-norm": ("Clipping norm of one gradient", "Opacus's max_grad_norm"),
    "records-a-person": ("Records that a person counts as", "multiplies the noisy sum"),
    "sample-rate": ("Chance of being in a batch", "DPDataLoader's sample_rate, at every site"),
    "expected-batch-size": (
        "What a site divides its sum by",
        "DPOptimizer's expected_batch_size, if the server weighs sites equally",
    ),
    "message-norm": ("Clipping norm of a site's message", "in units of a mean gradient"),
    "site-noise": ("Noise that a site adds to each number", "a standard deviation, in those units"),
    "secure-aggregation": (
        "The server sees only the sum",
        "Flower's secaggplus_mod and SecAggPlusWorkflow",
    ),
    "sites": ("Sites", ""),
    "sites-per-round": ("Sites asked in a round", ""),
    "min-sites": ("A round with fewer is abandoned", "SecAgg+'s reconstruction_threshold"),
    "max-turns": ("Most rounds of one site", ""),
    "rounds": ("Rounds", "Flower's num_rounds"),
    "local-steps": ("Steps in a round", ""),
    "local-epochs": ("Epochs in a round", ""),
    "epsilon": ("ε", "by record or person, as Opacus's accountant counts it"),
    "delta": ("δ", ""),
}
_OF_THE_MODEL = ("model", "optimizer", "learning-rate", "momentum", "average")
_IN_A_SUM = ("Noise in the sum, over the clipping norm", "what Opacus's accountant is given")
_ASSUMED = (
    "The server and the sites follow the protocol. One that cheats, or is broken into and made "
    "to, is not covered.",
    "The real app does all of the above, with fresh noise that nobody can predict. This page has "
    "not checked it.",
    "It trains once. Every further training on the same people adds to the leak.",
    "All of a person's records are known to be theirs, at every site.",
    "The sites' sizes and the list of columns and categories are public, and scales come from "
    "public data.",
)


def system(result: Assessment) -> Iterator[ReportBlock]:
    """Name the system, and date the page."""
    name = result.study.get("name") or f"{', '.join(result.study['task'])} on {result.data.name}"
    if result.attack and not result.study.get("name"):
        name = f"the recorded run {result.attack.run}"
    yield Paragraph(f"System: {name}." + (f" Assessed on {result.date}." if result.date else ""))


def decision(result: Assessment) -> Iterator[ReportBlock]:
    """Show what the proof of the recommended system rests on and implies, with a place to sign."""
    spec = result.recommended or result.offered
    if spec and (terms := result.terms.get(spec)):
        yield Heading(f"What the proof of {title_of(result, spec)} rests on")
        columns = map(text_column, ("setting", "value", "in Opacus and Flower"))
        yield ReportTable.of([*columns], _rows(terms))
        rest = ", ".join(f"{name} {terms[name]}" for name in _OF_THE_MODEL)
        yield note(f"The model's score also rests on these, but the proof does not: {rest}.")
        yield Paragraph("These are assumed, and no simulation can check them:")
        yield Bullets([*_ASSUMED, *_assumed_of(result, spec)])
        yield Paragraph(
            "The trained model is made from these messages alone. So under these assumptions, each "
            "bound also holds for whoever gets the model. The model still tells what is true "
            "of people in general, as it is meant to."
        )
    yield Heading("Decision")
    said = (
        "No system is recommended. The undersigned have read what leaks, and approve no training."
    )
    if result.recommended:
        said = f"The undersigned approve {title_of(result, result.recommended)} as set out above"
        accepted = [QUESTIONS[name].lower() for name in result.accepted()]
        said += f", and accept that it does not hide {joined(accepted)}." if accepted else "."
        said += " They have read the assumptions, the limits, and below what was not tested."
    yield Paragraph(said)
    yield Signatures()


def _rows(terms: Mapping[str, Any]) -> Iterator[list[str]]:
    shared = {"noise-multiplier": _IN_A_SUM} if "site-noise-multiplier" in terms else {}
    for name, (meaning, where) in (_TERMS | shared).items():
        match terms.get(name):
            case None | [_]:
                continue
            case bool() as yes:
                value, where = ("yes", where) if yes else ("no", "")
            case list() as bands:
                value = "\n".join(
                    f"{x['noise-multiplier']:.4g} from {x['min-records']:,}" for x in bands
                )
            case float() as number:
                value = f"{number:.4g}"
            case other:
                value = str(other)
        yield [meaning, value, where]


def _assumed_of(result: Assessment, spec: str) -> Iterator[str]:
    if result.terms[spec]["secure-aggregation"]:
        curious = next(run for run in result.runs if run.defense == spec).settings.get("curious")
        sites = f"No more than {curious:,} of the sites" if curious else "No other site"
        yield f"The secure sum is sound. {sites} tells the attacker its noise."
    if result.attack:
        yield "Each of the app's records is a different person."
    if result.search:
        yield (
            "The search for these settings trained on the sites' records, and no proof covers "
            "that. It must run where those may be pooled, or on stand-in data."
        )


def usefulness(result: Assessment) -> Iterator[ReportBlock]:
    """Show how good each model is: overall, for each secret's groups, and for each site."""
    if not result.usefulness:
        return
    first, models = result.runs[0], result.usefulness

    def cell(score: float | None) -> str:
        return "-" if score is None else in_metric(first, score)

    titles = [Column(title_of(result, each.defense)) for each in models]
    rows = [
        ["everyone", *(cell(x.score) for x in models)],
        ["95% interval", *(" to ".join(map(cell, x.interval)) for x in models)],
        *([name, *(cell(x.by_group.get(name)) for x in models)] for name in models[0].by_group),
    ]
    yield Heading(f"How good the model is: its {METRIC_NAMES[first.metric]}")
    yield ReportTable.of([text_column("for"), *titles], rows)
    alone = {each.site: each for each in result.alone}
    count = len(result.data.client_rows)
    sites = sorted(alone if count > _MAX_SITES else range(count), key=result.data.site)
    columns = [text_column("site"), *titles, Column("alone"), Column("alone, for everyone")]
    by_site = (
        [
            result.data.site(site),
            *(cell(each.by_site[site]) for each in models),
            *map(cell, (own.own_score, own.score) if (own := alone.get(site)) else (None, None)),
        ]
        for site in sites
    )
    yield Folded("For people like each site's own", [ReportTable.of(columns, by_site)], True)
    yield note(
        f"On {result.data.held_out_rows:,} held-out records, as the mean of up to "
        f"{max(len(each.by_seed) for each in models)} trainings. The interval allows for the luck "
        "of both. All models are scored on the same records, so their differences are surer than "
        f"that; a single site's figure is less sure. With {ALONE}, a site keeps its best model "
        "by the tuning rows."
    )
    if search := result.search:
        found = (f"{spec} {as_flags(changes)}" for spec, changes in search.changes.items())
        yield note(
            f"The search trained {search.trainings:,} systems, and chose among them on the "
            f"attacker's records. Its best: {'; '.join(found) or 'none could be proved'}."
        )
