"""Attribute inference: one record's secret, from its own activation or gradient."""
