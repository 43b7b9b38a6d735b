"""Tells by its name and its values whether a column holds ids or personal data, and whose."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fedlpl.data.readers import values
from fedlpl.data.readers.values import Spellings, Texts

MIN_IDENTIFIERS = 20
_MAX_CATEGORIES = 100
_ROWS_FOR_A_CATEGORY = 5
_NAMES_AN_ID = re.compile(
    r"(^|[\W_])(?i:id|uuid|guid|identifier|ssn|mrn|e-?mail|phone)($|[\W_])|[a-z](Id|ID)$"
)
_NAMES_AN_IMAGE = r"\.(jpe?g|png|bmp|gif|tiff?|webp)$"

# These match a header as `words` gives it. Of two columns, the earlier role is whose record it is.
_SUBJECTS = (
    *("patient", "subject", "participant", "person", "individual", "respondent", "volunteer"),
    *("customer", "user", "student", "learner", "employee", "member", "beneficiary", "donor"),
    *("applicant", "borrower", "cardholder", "policyholder", "subscriber", "passenger"),
    *("speaker", "writer", "reviewer", "author", "player"),
)
_ID = r"(id|uid|uuid|guid|identifier|no|nr|nbr|num|number|code|key|ref|hash|index|idx)"
_SUBJECT = "|".join(_SUBJECTS)
_HEADS_SUBJECTS = re.compile(
    rf"(id )?({_SUBJECT})|(.+ )?({_SUBJECT}) ?({_ID}|name|e ?mail)|usubjid|subj|eid|seqn"
    rf"|(.+ )?(pat|pt|subj|cust|emp|bene|enrol) ?{_ID}"
    rf"|(mrn|ssn|nhs|medical record|social security|national|passport) ?{_ID}|(.+ )?(mrn|ssn)"
)
_OTHERS = (
    "client|account|acct|household|family|device|card|case|record|recording|session|visit|stay|"
    "encounter|admission|order|doctor|physician|provider|nurse|teacher|manager|agent|driver|owner|"
    "buyer|seller|sender|worker|annotator|rater|child|mother|parent|guest|visitor|pid|uid|sid|"
    "rid|hh"
)
_HEADS_OTHERS = re.compile(rf"(.+ )?({_OTHERS})( ?{_ID})?")
_HEADS_AN_ID = re.compile(
    r"(.+ )?(id|uuid|guid|identifier|nbr|key|hash|pseudonym)|.+ (no|nr|number)|id .+"
    r"|(study |trial |anon )?code"
)
PLACES = (
    "site|center|centre|hospital|clinic|ward|department|store|shop|branch|school|location|region|"
    "country|state|province|county|district|city|town|village|suburb|neighbou?rhood|zone|street|"
    "road|station|zip|post|postal"
)
_HEADS_THINGS = re.compile(
    r"(.+ )?(type|status|category|class|label|kind|level|source|disposition|reason|method|"
    r"diagnosis|procedure|drug|product|item|movie|book|brand|model|plan|channel|campaign|activity|"
    rf"course|race|gender|language|day|week|month|{PLACES})( ?{_ID})?"
)
_HEADS_A_PART_OF_A_NAME = re.compile(r".*(first|last|given|family|middle|sur|fore) ?(name)?")
_A_SUBJECTS_ID = rf"^(mrn|ssn|nhs|pat|pt|sub|subj|usr|cust|{_SUBJECT})[-_ #:]?\d+$"
_WHOLE = r"^-?\d+(\.0+)?$"
_OPAQUE = r"^([0-9a-f]{12,}|[0-9a-f-]{36}|[1-9]\d{8,}|\d{3}-\d\d-\d{4})$"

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


@dataclass(frozen=True)
class PersonSign:
    """A sign that a column names people: `plainly`, or only possibly. The lowest `rank` is best."""

    plainly: bool = False
    rank: tuple[int, int] = (len(_SUBJECTS), 0)


def words(name: str) -> str:
    """Return a header in lower case, with single spaces between its words.

    >>> words("PatientID"), words("patient_nbr.")
    ('patient id', 'patient nbr')
    """
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def sign_of_people(spellings: Spellings, personal: str | None) -> PersonSign | None:
    """Return the sign that a column's header and values give of naming people, if any.

    `personal` is what `personal_data` says of the column.
    """
    header, sample, distinct = words(spellings.name), spellings.sample, len(spellings.distinct)

    def mostly(pattern: str) -> bool:
        return bool(values.matches(sample, pattern).mean() > 0.9)

    if distinct < 3 or (not personal and values.matches(sample, r"^-?\d*[.,]\d*[1-9]").any()):
        return None
    by_name = _HEADS_SUBJECTS.fullmatch(header)
    if by_name or mostly(_A_SUBJECTS_ID) or (personal == "e-mail addresses" and "mail" in header):
        coded = bool(personal) or mostly(r"\d")
        if distinct < MIN_IDENTIFIERS:  # too few to study apart; as words, they are kinds of people
            return PersonSign() if coded else None
        if ("subject" in header and not coded) or (not by_name and _names_others(header)):
            return PersonSign()
        role = next((at for at, role in enumerate(_SUBJECTS) if role in header), len(_SUBJECTS))
        complete = 2 * spellings.counts.sum() > len(spellings.codes)
        return PersonSign(bool(complete) and not restarts(spellings), (role, header.count(" ")))
    if distinct < MIN_IDENTIFIERS or _HEADS_THINGS.fullmatch(header) or restarts(spellings):
        return None
    if personal:
        return None if _HEADS_A_PART_OF_A_NAME.fullmatch(header) else PersonSign()
    one_prefix = len(pc.unique(pc.utf8_rtrim(sample, "0123456789"))) == 1
    numbered = one_prefix and mostly(r"^[a-z]+[-_ ]?\d+$")
    long = mostly(_OPAQUE) and np.ptp(pc.utf8_length(sample).to_numpy()) == 0
    named = _HEADS_AN_ID.fullmatch(header) or re.fullmatch(rf"({_OTHERS})( ?{_ID})?", header)
    return PersonSign() if named or numbered or long else None


def sign_of_any_identifier(spellings: Spellings) -> PersonSign | None:
    """Return a weak sign, unless the identifier names things or numbers each file's rows."""
    return None if names_things(spellings.name) or restarts(spellings) else PersonSign()


def _names_others(header: str) -> bool:
    """Whether it is about someone else, as doctor_email is."""
    return bool(re.match(rf"({_OTHERS}) (?!{_ID}$)", header))


def heads_people(name: str) -> bool:
    """Say whether a header is one for people's ids, as `patient_id` is."""
    return bool(_HEADS_SUBJECTS.fullmatch(words(name)))


def is_a_persons_id(text: str) -> bool:
    """Say whether a text looks like a person's id, as `subject_12` does."""
    return bool(re.match(_A_SUBJECTS_ID, text.lower()))


def names_things(name: str) -> bool:
    """Say whether a header is one for kinds or places, as `product_code` is."""
    return bool(_HEADS_THINGS.fullmatch(words(name)))


def numbers_categories(spellings: Spellings) -> bool:
    """Say whether ids stand for a few things that many rows share, as in discharge_type_id."""
    header, distinct = words(spellings.name), len(spellings.distinct)
    if not header.endswith(" id") or _HEADS_SUBJECTS.fullmatch(header):
        return False
    most = MIN_IDENTIFIERS - 1 if _HEADS_OTHERS.fullmatch(header) else _MAX_CATEGORIES
    rows = 2 if names_things(header) else _ROWS_FOR_A_CATEGORY
    return distinct <= min(most, spellings.counts.sum() / rows)


def restarts(spellings: Spellings) -> bool:
    """Say whether each of several joined files numbers its own rows."""
    distinct = len(spellings.distinct)
    if spellings.counts.max() > 1 or not MIN_IDENTIFIERS <= distinct < len(spellings.texts):
        return False
    if not values.matches(spellings.distinct, _WHOLE).all():
        return False
    return bool(np.ptp(values.numbers(spellings.distinct).values) < 1.1 * distinct)


def is_numeric_identifier(cells: pd.Series) -> bool:
    """Say whether whole numbers are ids: by the header, by counting up, or by their length."""
    present = cells.dropna().to_numpy()
    if not len(present) or (present != present.round()).any() or present.min() < 0:
        return False
    if (distinct := len(pd.unique(present))) < MIN_IDENTIFIERS:
        return False
    counts_up = np.ptp(present) < (2 if (np.diff(present) > 0).all() else 1.1) * distinct
    # A measure may well differ in every row, but then it is neither a count nor all of one length.
    long = present.min() >= 1e8 and present.max() < 10 * present.min()
    named = _NAMES_AN_ID.search(str(cells.name))
    return bool(named or (distinct == len(present) and (counts_up or long)))


def text_identifier(spellings: Spellings) -> tuple[str, str] | None:
    """Return its kind and what to say of it, if its texts differ too much to be categories."""
    present = int(spellings.counts.sum())
    distinct = len(pc.unique(pc.utf8_lower(spellings.texts)))
    if distinct < MIN_IDENTIFIERS:
        return None
    length = np.mean([text.count(" ") + 1 for text in spellings.sample.to_pylist()])
    if length >= 4 and (distinct > present / 5 or length >= 8):
        return "free text", f"{distinct:,} different texts"
    if distinct > present / 2 and values.matches(spellings.sample, _NAMES_AN_IMAGE).all():
        return "identifier", "names of images; to use those, pass --images FOLDER"
    if distinct > present / 2 or _NAMES_AN_ID.search(spellings.name):
        return "identifier", about_identifier(spellings)
    return None


def about_identifier(spellings: Spellings) -> str:
    """Describe a column of ids, with the remedy if they may be people's."""
    distinct = len(spellings.distinct)
    detail = f"{distinct:,} different values"
    if distinct < 0.9 * spellings.counts.sum() and not restarts(spellings):
        detail += f" that repeat; if they are people, pass --group {spellings.name}"
    return detail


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
    firsts = {name[0] for name in parts if 0 < len(name) <= 5}
    if len(firsts) < _MIN_GIVEN_NAMES or np.mean([len(name) > 5 for name in parts]) > 0.5:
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
