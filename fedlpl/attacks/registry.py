"""The registry of attacks, and the reader of `--attack NAME:key=value` or `FILE.py:ClassName`."""

from typing import TypeGuard

from fedlpl.attacks.absence import Absence
from fedlpl.attacks.attribute import AttributeAttack, ForestAttack
from fedlpl.attacks.base import NEEDS, Attack
from fedlpl.attacks.best import Best
from fedlpl.attacks.custom import CustomAttack
from fedlpl.attacks.label_rate import LabelRate
from fedlpl.attacks.labels import LabelInference
from fedlpl.attacks.membership import FedMia, Membership, PersonMember
from fedlpl.attacks.person import PersonAttribute, PersonLabel
from fedlpl.attacks.property.custom import CustomPropertyAttack
from fedlpl.attacks.property.inference import PropertyAttack
from fedlpl.attacks.reconstruction.analytic import Analytic, Imprint, Sratta, TrapWeights
from fedlpl.attacks.reconstruction.april import April
from fedlpl.attacks.reconstruction.decoder import Decoder
from fedlpl.attacks.reconstruction.r_gap import RGap
from fedlpl.attacks.reconstruction.rare_holder import RareHolder
from fedlpl.attacks.reconstruction.searches import Dlg, Idlg, InvertingGradients
from fedlpl.attacks.reconstruction.sme import Sme
from fedlpl.attacks.reconstruction.tableak import Cosine, TabLeak
from fedlpl.attacks.reconstruction.tableak_plus import TabLeakPlus
from fedlpl.attacks.reconstruction.unmix import Unmix
from fedlpl.attacks.text import Dager, HiddenStates, TokenRecovery
from fedlpl.common.words import choices
from fedlpl.config import plugins
from fedlpl.config.fields import Given
from fedlpl.config.specs import configured
from fedlpl.errors import InputError

ATTACKS: dict[str, type[Attack]] = {
    "property": PropertyAttack,
    "attribute": AttributeAttack,
    "forest": ForestAttack,
    "labels": LabelInference,
    "best": Best,
    "analytic": Analytic,
    "dlg": Dlg,
    "idlg": Idlg,
    "inverting-gradients": InvertingGradients,
    "april": April,
    "r-gap": RGap,
    "cosine": Cosine,
    "tableak": TabLeak,
    "tableak-plus": TabLeakPlus,
    "unmix": Unmix,
    "decoder": Decoder,
    "sme": Sme,
    "sratta": Sratta,
    "rare-holder": RareHolder,
    "membership": Membership,
    "fedmia": FedMia,
    "person-member": PersonMember,
    "person-label": PersonLabel,
    "person-attribute": PersonAttribute,
    "label-rate": LabelRate,
    "absence": Absence,
    "imprint": Imprint,
    "trap-weights": TrapWeights,
    "tokens": TokenRecovery,
    "dager": Dager,
    "hidden-states": HiddenStates,
}


def _is_attack(value: object) -> TypeGuard[type[Attack]]:
    bases = CustomAttack, CustomPropertyAttack
    return isinstance(value, type) and issubclass(value, Attack) and value not in bases


def _is_attacker(value: object) -> TypeGuard[type[Attack]]:
    return _is_attack(value) and value.beside_ours


_OWN = plugins.Kind("an attack", "a subclass of fedlpl.CustomAttack", _is_attack, "fedlpl.attacks")
_OWN_ATTACKER = plugins.Kind(
    "a property attacker",
    "a subclass of fedlpl.CustomPropertyAttack",
    _is_attacker,
    "fedlpl.attackers",
)


def attack_for(goal: str, attacker: str = "stack") -> Attack:
    """Return ours for a goal: the one that `--attacker` names if it fits, or else the default."""
    fits = attacker in ATTACKS and ATTACKS[attacker].finds == goal
    return ATTACKS[attacker if fits else goal]()


def own_attacker(spec: str) -> Attack | None:
    """Return the user's own attacker, if `--attacker` names one."""
    if not isinstance(spec, Given) and spec in ("stack", *ATTACKS):
        return None
    try:
        offered = {"stack": PropertyAttack, "forest": ForestAttack}
        return _complete(configured(_given(spec), "attacker", offered, _OWN_ATTACKER))
    except InputError as error:
        raise InputError(f"--attacker {spec}: {fault}" for fault in error.problems) from None


def parse_attack(spec: str) -> Attack:
    """Return the attack that `--attack` names. Raises InputError if it cannot be used."""
    try:
        offered = {name: kind for name, kind in ATTACKS.items() if kind.in_bench}
        attack = _complete(configured(_given(spec), "attack", offered, _OWN))
        needs = attack.needs
        if isinstance(needs, str) or len({"gradients", "activations"} & {*needs}) != 1:
            raise InputError('`needs` should be a tuple with one of "gradients" and "activations"')
        if unknown := [need for need in needs if need not in NEEDS]:
            raise InputError(
                f"it needs {unknown[0]!r}, which is unknown; {choices(unknown[0], NEEDS)}"
            )
    except InputError as error:
        raise InputError(f"--attack {spec}: {fault}" for fault in error.problems) from None
    return attack


def _given(spec: str) -> str | Attack:
    if isinstance(spec, Given) and len(spec.value) > 1:
        raise InputError("attacks cannot be chained; give one")
    given: str | Attack = spec.value[0] if isinstance(spec, Given) else spec.strip()
    return given


def _complete(attack: Attack) -> Attack:
    for base, method in ((CustomAttack, "recover"), (CustomPropertyAttack, "read")):
        if isinstance(attack, base) and getattr(type(attack), method) is getattr(base, method):
            raise InputError(f"it has no `{method}` method; define one")
    return attack
