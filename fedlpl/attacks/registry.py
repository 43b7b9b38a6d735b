"""The registry of attacks, and the reader of `--attack NAME:key=value` or `FILE.py:ClassName`."""

from typing import TypeGuard

from fedlpl.attacks.attribute.inference import AttributeAttack, ForestAttack
from fedlpl.attacks.base import NEEDS, Attack
from fedlpl.attacks.custom import CustomAttack
from fedlpl.attacks.fedmia import FedMia
from fedlpl.attacks.labels import LabelInference
from fedlpl.attacks.membership import Membership
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.reconstruction.analytic import Analytic, Imprint, TrapWeights
from fedlpl.attacks.reconstruction.decoder import Decoder
from fedlpl.attacks.reconstruction.searches import Dlg, Idlg, InvertingGradients
from fedlpl.attacks.reconstruction.sme import Sme
from fedlpl.attacks.reconstruction.sratta import Sratta
from fedlpl.attacks.reconstruction.tableak import Cosine, TabLeak
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.common.validation import choices
from fedlpl.config import plugins
from fedlpl.config.specs import configured
from fedlpl.errors import InputError

ATTACKS: dict[str, type[Attack]] = {
    "property": PropertyAttack,
    "attribute": AttributeAttack,
    "forest": ForestAttack,
    "labels": LabelInference,
    "analytic": Analytic,
    "dlg": Dlg,
    "idlg": Idlg,
    "inverting-gradients": InvertingGradients,
    "cosine": Cosine,
    "tableak": TabLeak,
    "tableak-plus": TabLeakPlus,
    "decoder": Decoder,
    "sme": Sme,
    "sratta": Sratta,
    "membership": Membership,
    "fedmia": FedMia,
    "imprint": Imprint,
    "trap-weights": TrapWeights,
}


def _is_attack(value: object) -> TypeGuard[type[Attack]]:
    return isinstance(value, type) and issubclass(value, Attack) and value is not CustomAttack


_OWN = plugins.Kind("an attack", "a subclass of fedlpl.CustomAttack", _is_attack, "fedlpl.attacks")


def attack_for(goal: str, attacker: str) -> Attack:
    """Return what `--attacker` names. Our own for each goal goes by the goal's name."""
    return ATTACKS[goal if attacker == "stack" else attacker]()


def parse_attack(spec: str) -> Attack:
    try:
        offered = {name: kind for name, kind in ATTACKS.items() if kind.in_bench}
        attack = configured(spec.strip(), "attack", offered, _OWN)
        needs = attack.needs
        if isinstance(needs, str) or len({"gradients", "activations"} & {*needs}) != 1:
            raise InputError('`needs` should be a tuple with one of "gradients" and "activations"')
        if unknown := [need for need in needs if need not in NEEDS]:
            raise InputError(
                f"it needs {unknown[0]!r}, which is unknown; {choices(unknown[0], NEEDS)}"
            )
        if isinstance(attack, CustomAttack) and type(attack).recover is CustomAttack.recover:
            raise InputError("it has no `recover` method; define one")
    except InputError as error:
        raise InputError(f"--attack {spec}: {fault}" for fault in error.problems) from None
    return attack
