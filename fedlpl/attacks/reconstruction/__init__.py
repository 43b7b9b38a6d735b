"""Attacks that rebuild the records behind a message."""
