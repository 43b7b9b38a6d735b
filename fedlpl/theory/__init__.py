"""Exact utility and leakage of finite channels, in bits. See docs/theory.md.

X is the input, Y the task label, Z what is shared and S an attribute. `joint[x][y]` is P(x, y),
and `channel[x][z]` is P(z | x), or `channel[x][y][z]` is P(z | x, y). Bad input raises ValueError.
"""

from fedlpl.theory.channels import best_channel, randomized_response
from fedlpl.theory.leakage import analyze, attribute_leakage, worst_attribute

__all__ = ["analyze", "attribute_leakage", "best_channel", "randomized_response", "worst_attribute"]
