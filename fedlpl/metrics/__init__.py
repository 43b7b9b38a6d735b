"""Guesses and truth in; gains and intervals out."""
