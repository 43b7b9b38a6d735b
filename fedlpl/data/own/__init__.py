"""Decides what the user's own data means: its classes, its people and its sites."""
