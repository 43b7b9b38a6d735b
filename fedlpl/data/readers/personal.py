"""Recognizes columns of people's names, e-mail addresses and phone numbers."""

import re
import unicodedata
from functools import cache
from importlib import resources

import numpy as np

from fedlpl.data.readers.identifiers import PLACES, words
from fedlpl.data.readers.values import Texts

_SAMPLE = 200
_MAX_LENGTH = 80  # of what is looked at in a cell
_LETTER = r"[^\W\d_]"
_MIN_GIVEN_NAMES = 8  # fewer could well be towns or colors
_SHARE_OF_COMMON_NAMES = 0.25  # the list has only the common ones, and towns have fewer
_MIN_UNLABELED = 20
_EMAIL = rf"[^\s@]@[^\s@]+\.{_LETTER}{{2}}"
_PHONE = (
    r"^(\+\d([ ().-]{0,2}\d){9,14}|(1[ .-])?(\(\d{3}\) ?|\d{3}[.-])\d{3}[ .-]\d{4}"
    r"|\(?0\d{1,4}\)?[ /]([ -]?\d){6,10}|0\d(\.\d\d){4})( ?(x|ext\.?) ?\d+)?$"
)
_DIGITS = r"^[+(]*\d([ ()./-]{0,3}\d){6,14}(\.0)?$"
_WORDS = rf"^{_LETTER}({_LETTER}|[ .,'\u2019-])+$"
_TITLED = rf"(^|, )(Mr|Mrs|Ms|Miss|Dr|Prof|Herr|Frau|Mme)\.? {_LETTER}"
_FULL_NAME = rf"^(?![a-z]){_LETTER}[^\s\d]*( [^\s\d]+){{1,3}}$"
_STREET = (
    r"(?i) (street|st|road|rd|avenue|ave|lane|ln|drive|dr|way|boulevard|blvd|place|pl|court|ct"
    r"|close|terrace|square|crescent|county|hospital|school)\.?$|(stra(ss|ß)e|str\.|weg|platz)$"
)

# These match a header in lower case, with single spaces between its words.
_ROLE = (
    "patient|customer|client|employee|student|person|user|member|owner|doctor|physician|nurse|"
    "teacher|manager|author|contact|applicant|passenger|respondent|participant|player|driver|"
    "mother|father|spouse|child|holder|buyer|seller|agent"
)
_HEADS_NAMES = re.compile(
    rf"(^| )((first|last|given|family|middle|full|maiden|sur|fore|nick|[fl]|{_ROLE})(s| s)? ?names?"
    r"|vorname|nachname|pr[eé]nom|apellidos?|cognome)( ?\d)?$"
)
_MAY_HEAD_NAMES = re.compile(r"names?|first|last|given|nom|nombre|nome|naam")
_HEADS_PEOPLE = re.compile(rf"(^| )({_ROLE}|by)$")
_HEADS_PLACES = re.compile(rf"(^| )({PLACES})( ?name)?$")
_HEADS_PHONES = re.compile(
    r"(^| )((tele|cell)?phone|tel|telefon[eo]?|mobile|cell|fax)( ?(number|num|no|nr|\d))?$"
)


def personal_data(name: str, texts: Texts, rows: int) -> str | None:
    """Say in words what personal data a column holds, given its distinct `texts`; else None."""
    header = words(name)
    sample = [text[:_MAX_LENGTH] for text in texts[:_SAMPLE].to_pylist()]

    def mostly(pattern: str) -> bool:
        return 2 * sum(map(bool, map(re.compile(pattern).search, sample))) > len(sample)

    if mostly(_EMAIL):
        return "e-mail addresses"
    if mostly(_PHONE) or (_HEADS_PHONES.search(header) and mostly(_DIGITS)):
        return "phone numbers"
    varied = len(texts) >= _MIN_UNLABELED or len(texts) > rows / 2
    is_places = _HEADS_PLACES.search(header) or mostly(_STREET)  # which are named for people
    # Of two values, such a column says whether there is a name.
    is_names = len(texts) > 2 and (
        (_HEADS_NAMES.search(header) and mostly(_LETTER))
        or (_MAY_HEAD_NAMES.fullmatch(header) and varied and mostly(f"^{_LETTER}{{2}}"))
        or (_HEADS_PEOPLE.search(header) and varied and mostly(_FULL_NAME))
        or mostly(_TITLED)
        or (mostly(_WORDS) and not is_places and _have_given_names(sample))
    )
    return "people's names" if is_names else None


def _have_given_names(texts: list[str]) -> bool:
    """Whether many start with a common given name, or have it after a comma."""
    parts = [_without_accents(text).rpartition(",")[2].replace("-", " ").split() for text in texts]
    firsts = {each[0] for each in parts if 0 < len(each) <= 5}
    if len(firsts) < _MIN_GIVEN_NAMES or np.mean([len(each) > 5 for each in parts]) > 0.5:
        return False
    known = len(firsts & _given_names())
    return known > _MIN_GIVEN_NAMES / 2 and known > _SHARE_OF_COMMON_NAMES * len(firsts)


def _without_accents(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold().replace("ł", "l"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


@cache
def _given_names() -> frozenset[str]:
    lines = (resources.files(__package__) / "given_names.txt").read_text("ascii").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())
