"""Data sets, and how their rows are split, encoded and staged."""
