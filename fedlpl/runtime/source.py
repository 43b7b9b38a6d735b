"""Identifies this copy of fedlpl by its source, since a checkout changes without its version."""

import hashlib
from pathlib import Path


def of_source() -> str:
    """Return a digest of every Python file in the package."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
