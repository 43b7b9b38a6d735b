"""The worked example, and seeded random problems."""

import numpy as np
import pytest


class Draw:
    """Random tables, skewed so that nearly deterministic rows turn up."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def rows(self, *shape, zeros=0.0):
        table = self.rng.random(shape) ** self.rng.choice([1, 4]) + 0.02
        kept = (self.rng.random(shape) >= zeros) | (table == table.max(axis=-1, keepdims=True))
        return table * kept / (table * kept).sum(axis=-1, keepdims=True)

    def joint(self, inputs=None, labels=None, zeros=0.0):
        inputs, labels = inputs or self.size(), labels or self.size(3)
        return self.rows(inputs * labels, zeros=zeros).reshape(inputs, labels)

    def problem(self, zeros=0.0, by_label=False):
        """With no zeros, Assumption A holds."""
        joint = self.joint(zeros=zeros)
        rows = joint.shape if by_label else joint.shape[:1]
        return joint, self.rows(*rows, self.size(), zeros=self.rng.choice([0, 0.4]))

    def size(self, most=5):
        return int(self.rng.integers(2, most + 1))


@pytest.fixture
def draw():
    return Draw(seed=0)


@pytest.fixture
def example():
    joint = np.array([[0.45, 0.05], [0.12, 0.18], [0.02, 0.18]])
    return joint, np.array([[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]])
