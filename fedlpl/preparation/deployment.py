"""A proved system in the terms that its real app needs, and the file that carries them.

`recommended.toml` is a study file. Its table `[deploy]` has these keys:

- `unit` and `records-a-person` say whose gradient is clipped, and how many records a person counts
  as.
- `max-grad-norm`, `noise-multiplier` and `expected-batch-size` are as Opacus has them. Under
  `shared-dp-sgd` the multiplier is that of the sum, and each site gives Opacus
  `site-noise-multiplier` and `sample-rate`.
- `bands`, under `dp-sgd`, gives the `noise-multiplier` of a site with at least `min-records`.
- `message-norm` and `site-noise` are for whole messages that are clipped and noised, in units of a
  mean gradient.
- `secure-aggregation`, `sites`, `sites-per-round`, `min-sites`, `max-turns`, `rounds`,
  `local-steps` and `local-epochs` say who sends what, and how often.
- `epsilon` and `delta` follow from those.
- `model`, `optimizer`, `learning-rate`, `momentum` and `average` are what the score rests on, and
  the proof does not.
- `classes` and `columns` are a table's encoding: each column's `mean`, `scale` and `limit`, or its
  `categories`, where "" is a missing value.
"""

from dataclasses import asdict
from typing import Any

import tomli_w

from fedlpl.config.fields import Given, Trait
from fedlpl.config.optimizers import Momentum, optimizer_name
from fedlpl.config.study import DEPLOY, Study
from fedlpl.data.encoding import Encoding, Number
from fedlpl.defenses.aggregation import DistributedDp
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.shared_dp_sgd import SharedDpSgd
from fedlpl.federation.base import Federation
from fedlpl.federation.bounds import Bounds
from fedlpl.preparation.prepared import PreparedStudy

_HEADER = """\
# The system that fedlpl assess recommends. Both simulate and assess take it as --study.
# [deploy] is for the real app, whose noise must not be seeded. It lists the columns' categories,
# which the proof takes as public.

"""
_NOT_THE_SYSTEM = ("seed", "effort", "probes", "examples", "device")


def terms(prepared: PreparedStudy, spec: str) -> dict[str, Any]:
    """Return all that a defense's proof rests on, and then what its model does. None has none."""
    federation = prepared.federation(spec)
    if not (guarantees := Bounds(federation).privacy.guarantees):
        return {}
    plan, defense, optimizer = federation.plan, federation.protocol.defense, federation.optimizer
    rules, stated = defense.at_server.turn_rules(), guarantees[0]
    found = {
        "unit": stated.unit,
        **_of_the_noise(federation),
        "secure-aggregation": defense.at_server.hides_single_messages,
        "sites": plan.clients,
        "sites-per-round": prepared.study.clients_per_round,
        "min-sites": rules.fewest + plan.dishonest if rules else None,
        "max-turns": plan.turns if plan.turns < plan.rounds else None,
        "rounds": plan.rounds,
        "local-steps": None if plan.epochs else plan.steps,
        "local-epochs": plan.epochs,
        "epsilon": stated.epsilon,
        "delta": stated.delta,
        "model": prepared.study.model,
        "optimizer": optimizer_name(optimizer),
        "learning-rate": federation.protocol.learning_rate,
        "momentum": optimizer.momentum if isinstance(optimizer, Momentum) else 0.0,
        "average": federation.average,
    }
    return {name: value for name, value in found.items() if value is not None}


def _of_the_noise(federation: Federation) -> dict[str, Any]:
    plan, defense = federation.plan, federation.protocol.defense
    if isinstance(link := defense.on_gradient, DpSgd):
        found: dict[str, Any] = {
            "noise-multiplier": link.noise,
            "max-grad-norm": link.clip,
            "records-a-person": link.records,
            "expected-batch-size": plan.batch_size,
        }
        if isinstance(link, SharedDpSgd):
            own = link.noise / link.sharers**0.5
            return found | {"site-noise-multiplier": own, "sample-rate": plan.pooled_rate}
        bands = ((plan.min_rows, link.noise), *link.larger_sites)
        return found | {"bands": [{"min-records": x, "noise-multiplier": y} for x, y in bands]}
    if isinstance(summed := defense.at_server, DistributedDp):
        return {"message-norm": summed.clip, "site-noise": summed.message_noise(plan)}
    clips = (link.model_dump().get("clip") for link in defense.links if link.is_private)
    return {"message-norm": next(clips, None), "site-noise": defense.message_noise(plan) or None}


def study_file(study: Study, prepared: PreparedStudy) -> str:
    """Return the text of `recommended.toml`, for a study with one defense."""
    given = {name: x for name, x in study.given().items() if not isinstance(x, Given)}
    if any(isinstance(spec, Given) for spec in study.defense or ()):
        del given["defense"]
    kept = given.keys() - {*_NOT_THE_SYSTEM, *Study.having(Trait.MACHINE)}
    settings = study.model_dump(mode="json", include=kept)
    deploy = terms(prepared, *prepared.defenses) | {"classes": [*prepared.data.labels.classes]}
    if isinstance(encoding := prepared.data.encoding, Encoding):
        deploy["columns"] = [
            {name: asdict(column)[name] for name in ("name", "mean", "scale", "limit")}
            if isinstance(column, Number)
            else {
                "name": column.name,
                "categories": [category or "" for category in column.categories],
                "pooled": column.pooled,
            }
            for column in encoding.columns
        ]
    keys = {name.replace("_", "-"): value for name, value in settings.items()}
    return _HEADER + tomli_w.dumps(keys | {DEPLOY: deploy})
