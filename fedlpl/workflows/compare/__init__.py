"""Sweeps defenses over strengths and seeds, and says which to ship."""
