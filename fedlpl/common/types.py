"""The check of what a program passes to a public function."""

from types import UnionType

from fedlpl.errors import InputError


def check_type(value: object, kind: type | UnionType, wanted: str) -> None:
    """Raise InputError unless it is of this kind. The message names its type, and not its content.

    >>> check_type(3, str, "load takes a path")
    Traceback (most recent call last):
    fedlpl.errors.InputError: load takes a path, and got a value of type int
    """
    if not isinstance(value, kind):
        got = f"a value of type {type(value).__name__}"
        if isinstance(value, type):
            got = f"the class {value.__name__} itself"
        raise InputError(f"{wanted}, and got {got}")
