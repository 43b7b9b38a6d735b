"""Kinds of record: how each is encoded, guessed, scored and shown."""
