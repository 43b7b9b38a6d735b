"""Attacks that recover texts, or their tokens."""
