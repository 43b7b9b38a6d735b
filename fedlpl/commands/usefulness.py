"""How good a system's model is, with nobody attacking; and how good a site's is by itself."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev

import numpy as np
from pydantic import BaseModel
from scipy.stats import norm
from scipy.stats import t as student
from torch import Tensor

from fedlpl.common.arrays import Ints
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.split import positions_by_part
from fedlpl.errors import DivergenceError
from fedlpl.measure import measure
from fedlpl.metrics.utility import METRICS, by_guessing
from fedlpl.models.catalog import learning_rate_of, weights_used
from fedlpl.models.network import Network, Records, accuracy_and_loss
from fedlpl.models.stack import stack_of
from fedlpl.preparation.prepare import prepare
from fedlpl.preparation.prepared import PreparedStudy
from fedlpl.results.assessment import SiteAlone, Usefulness
from fedlpl.runtime.devices import CPU
from fedlpl.runtime.randomness import numpy_rng, torch_rng
from fedlpl.sources.app.twin import Twin
from fedlpl.sources.budget import step_work
from fedlpl.sources.live import Simulation
from fedlpl.training.alone import checkpoints_alone

_RESAMPLES = 40
_UPPER = 0.975
_A_TURN = 2e6  # what a client's turn costs beside its arithmetic, in weights times records
_A_RECORD = 3000  # the least that a record costs, in weights
_BY_RECORD = 3  # times as long, where each record's gradient is formed
_MAX_SITES, _MIN_SITES = 20, 3
_WORK_ALONE = 6e10
_STEPS_ALONE, _BATCH_ALONE = 256, 64
_ROWS_TO_CHOOSE, _HEAVY_ROWS_TO_CHOOSE = 4000, 500
_FASTER = 8  # times the usual rate, which is also tried where training is cheap

Subject = Dataset | Twin


class Scores(BaseModel):
    """One training's scores on the rows that it was not trained on, at the `rate` that it took."""

    score: float
    guessing: float
    loss: float
    rate: float
    deviation: float = 0.0  # of the score, from the luck of those rows
    by_site: list[float | None] = []
    by_group: dict[str, float | None] = {}


class SitesAlone(BaseModel):
    """Some sites' models of one kind, and the scores on the attacker's rows that chose them."""

    sites: list[SiteAlone]
    chosen_by: list[float]


def laid_out(subject: Subject, study: Study) -> PreparedStudy:
    """Return a study of this data, or of this app."""
    return subject.prepare(study) if isinstance(subject, Twin) else prepare(study, dataset=subject)


def training_work(prepared: PreparedStudy) -> float:
    """Return about what a training costs, in weights times records."""
    plan, data = prepared.plan, prepared.data
    weights = max(weights_used(prepared.model, data.records), _A_RECORD)
    stacked = stack_of(Network(prepared.model, CPU), data.records) is not None
    step = step_work(weights, plan.batch_size, data.modality, stacked)
    if not stacked and any(defense.on_gradient for defense in prepared.defenses.values()):
        step *= _BY_RECORD
    return plan.rounds * plan.senders * (plan.steps * step + _A_TURN)


def on_tuning_rows(subject: Subject, study: Study) -> Scores:
    """Train, and score on the attacker's rows. The held-out ones are never looked at."""
    prepared = laid_out(subject, study)
    split = prepared.data.split
    return _trained(prepared.with_data(split=replace(split, held_out=split.attacker)))[0]


def on_held_out_rows(subject: Subject, job: tuple[Study, int]) -> Scores:
    """Train with another seed for the batches and the noise.

    The split stays, or rows that tuned the system would come to score it.
    """
    study, seed = job
    prepared = laid_out(subject, study)
    data, reseeded = prepared.data, prepared.study.model_copy(update={"seed": seed})
    trained, outputs = _trained(replace(prepared, study=reseeded))
    rows, metric = data.split.held_out, _metric(prepared)
    on = partial(_on_part, metric, outputs, data.records.subset(rows))
    by_group = {}
    for secret in prepared.probes.secrets:
        by_group[secret.rule] = on(np.flatnonzero(secret.holds[rows]))
        by_group[f"not {secret.rule}"] = on(np.flatnonzero(~secret.holds[rows]))
    scores = [x for x in map(on, _resampled(data.units[rows], seed)) if x is not None]
    further = {
        "deviation": stdev(scores) if len(scores) > 1 else 0.0,
        "by_site": [*map(on, _like_each_site(prepared))],
        "by_group": by_group,
    }
    return trained.model_copy(update=further)


def pooled(defense: str, attacked: float, others: Sequence[Scores]) -> Usefulness:
    """Return the mean of the score of the training that was attacked, and of some others."""
    scores = [attacked, *(each.score for each in others)]
    of_seeds = student.ppf(_UPPER, len(others)) * stdev(scores) / math.sqrt(len(scores))
    margin = math.hypot(of_seeds, norm.ppf(_UPPER) * fmean(each.deviation for each in others))
    return Usefulness(
        defense=defense,
        score=fmean(scores),
        interval=(fmean(scores) - margin, min(fmean(scores) + margin, 1.0)),
        by_seed=scores,
        by_site=[*map(_mean, zip(*(each.by_site for each in others), strict=True))],
        by_group={x: _mean([each.by_group[x] for each in others]) for x in others[0].by_group},
    )


def sites_to_train(prepared: PreparedStudy) -> list[int]:
    """Return the sites that train alone: as many as are affordable, spread over their sizes."""
    data = prepared.data
    step = step_work(weights_used(prepared.model, data.records), _BATCH_ALONE, data.modality)
    count = np.clip(
        prepared.study.effort * _WORK_ALONE / step / _STEPS_ALONE, _MIN_SITES, _MAX_SITES
    )
    by_size = np.argsort([*map(len, data.partitions)], kind="stable")
    parts = np.array_split(by_size, min(int(count), len(by_size)))
    return sorted(int(part[len(part) // 2]) for part in parts)


def alone(subject: Subject, job: tuple[Study, Sequence[int]]) -> SitesAlone:
    """Train the study's model at each of these sites. The attacker's rows say when to stop."""
    study, sites = job
    prepared = laid_out(subject, study)
    data, metric, like = prepared.data, _metric(prepared), _like_each_site(prepared)
    heavy, model = data.modality.heavy, str(prepared.study.model)
    most = _HEAVY_ROWS_TO_CHOOSE if heavy else _ROWS_TO_CHOOSE
    tuning = data.records.subset(
        numpy_rng(study.seed, "tuning").permutation(data.split.attacker)[:most]
    )
    held_out, rate = data.records.subset(data.split.held_out), learning_rate_of(model, study.lora)
    steps = min(_STEPS_ALONE, prepared.plan.rounds * prepared.plan.steps) if heavy else _STEPS_ALONE
    found = SitesAlone(sites=[], chosen_by=[])
    for site in sites:
        own, best = data.records.subset(data.partitions[site]), None
        for factor in (1,) if heavy else (1, _FASTER):
            network = Network(prepared.model, prepared.device)
            network.draw_from(torch_rng(study.seed, "alone", site, device=prepared.device))
            rng = numpy_rng(study.seed, "alone", site)
            with suppress(DivergenceError):
                for _ in checkpoints_alone(network, own, factor * rate, steps, _BATCH_ALONE, rng):
                    score = _score(metric, network.outputs(tuning), tuning)
                    if best is None or score > best[0]:
                        best = score, network.weights.clone(), network.statistics.clone()
        if best is None:
            continue
        network.load(*best[1:])
        outputs = network.outputs(held_out)
        on_own = _on_part(metric, outputs, held_out, like[site])
        score = _score(metric, outputs, held_out)
        found.sites.append(SiteAlone(site=site, model=model, score=score, own_score=on_own))
        found.chosen_by.append(best[0])
    return found


def best_alone(kinds: Sequence[SitesAlone]) -> list[SiteAlone]:
    """Return each site's best model of all kinds."""
    every = (pair for kind in kinds for pair in zip(kind.chosen_by, kind.sites, strict=True))
    best = {found.site: found for _, found in sorted(every, key=lambda pair: pair[0])}
    return [best[site] for site in sorted(best)]


def _trained(prepared: PreparedStudy) -> tuple[Scores, Tensor]:
    (defense,), metric = prepared.defenses, _metric(prepared)
    source = Simulation(prepared.unstaged()).source(defense)
    outputs, records, _ = measure(source, []).predictions
    scores = Scores(
        score=_score(metric, outputs, records),
        guessing=by_guessing(records, prepared.data.classes).get(metric, 0.0),
        loss=accuracy_and_loss(outputs, records)[1],
        rate=source.federation.protocol.learning_rate,
    )
    return scores, outputs


def _metric(prepared: PreparedStudy) -> str:
    return prepared.study.metric or prepared.data.records.loss.metrics[0]


def _score(metric: str, outputs: Tensor, records: Records) -> float:
    """As in a run, accuracy stands in where the rows do not define the metric."""
    score = METRICS[metric](outputs, records)
    return accuracy_and_loss(outputs, records)[0] if score is None else score


def _on_part(metric: str, outputs: Tensor, records: Records, part: Ints) -> float | None:
    return METRICS[metric](outputs[part], records.subset(part)) if len(part) else None


def _like_each_site(prepared: PreparedStudy) -> list[Ints]:
    data = prepared.data
    return positions_by_part(data.held_out_owners(prepared.study.seed), len(data.partitions))


def _resampled(units: Ints, seed: int) -> Iterator[Ints]:
    """Yield bootstrap samples of the places, in which one unit's rows stay together."""
    named, unit = np.unique(units, return_inverse=True)
    rng = numpy_rng(seed, "resampled")
    for _ in range(_RESAMPLES):
        times = rng.multinomial(len(named), np.full(len(named), 1 / len(named)))
        yield np.repeat(np.arange(len(units)), times[unit])


def _mean(scores: Sequence[float | None]) -> float | None:
    defined = [score for score in scores if score is not None]
    return fmean(defined) if defined else None
