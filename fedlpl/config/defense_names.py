"""What the defenses are called. It needs no torch, so that a misspelled one is refused at once."""

import re
from importlib.metadata import entry_points

from fedlpl.common.validation import not_found

ENTRY_POINT_GROUP = "fedlpl.defenses"

# Each one's module in this package, and its class.
HOMES = {
    "none": "base:NoDefense",
    "dp-sgd": "dp_sgd:DpSgd",
    "ldp": "ldp:GaussianLdp",
    "central-dp": "central_dp:CentralDp",
    "distributed-dp": "distributed_dp:DistributedDp",
    "rr": "ldp:RandomizedResponse",
    "laplace": "ldp:Laplace",
    "duchi": "ldp:Duchi",
    "privunit": "ldp:PrivUnit",
    "narrow": "narrow:Narrow",
    "grad": "censoring:GradientReversal",
    "ml-arl": "censoring:MlArl",
    "maxent": "censoring:MaxEnt",
    "focal": "focal:Focal",
    "ceb": "censoring:Ceb",
    "leace": "leace:Leace",
    "topk": "heuristics:TopK",
    "sign": "heuristics:Sign",
    "qsgd": "heuristics:Qsgd",
    "dropout": "heuristics:DropUnits",
    "noise": "heuristics:RelativeNoise",
    "secagg": "secagg:SecureAggregation",
}


def misspelling(spec: str) -> str | None:
    """Return the complaint if a spec names one defense, and no file, by an unknown name."""
    if not (plain := re.fullmatch(r"([\w-]+)(:[\w=,-]*)?", spec)) or plain[1] in HOMES:
        return None
    known = [*HOMES, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]
    if plain[1] in known:
        return None
    return f"--defense {spec}: {not_found('defense', plain[1], known)}"
