"""How well one attribute can be guessed from the label, from what is shared, and from both."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedlpl.theory.quantities import label_and_output, min_entropy_utility, ratio_bits
from fedlpl.theory.tables import (
    MAX_PRODUCTS,
    MAX_TABLE_CELLS,
    Table,
    as_attribute,
    as_problem,
    given_label,
)

_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class AttributeLeakage:
    """The accuracy of four best guesses of an attribute, and their ratios in bits."""

    blind_accuracy: float
    label_accuracy: float
    output_accuracy: float
    label_and_output_accuracy: float
    fundamental_bits: float
    unconditional_bits: float
    gain_bits: float
    delta_adv_bits: float


def attribute_leakage(
    joint: ArrayLike, channel: ArrayLike, attribute: ArrayLike
) -> AttributeLeakage:
    """What the label and the channel's output reveal about `attribute`.

    `attribute` is each input's value, or P(s | x), or P(s | x, y). Given the input and the
    label, it is independent of the output.

    >>> attribute_leakage([[0.25, 0.25], [0.25, 0.25]], [[1, 0], [0, 1]], ["f", "m"]).gain_bits
    1.0
    """
    joint, channel = as_problem(joint, channel)
    attribute = as_attribute(attribute, joint)
    _check_size(joint, channel, attribute)
    by_label = label_and_output(joint, attribute)
    blind, from_label = float(by_label.sum(axis=0).max()), float(by_label.max(axis=1).sum())
    from_output, from_both = _accuracies_with_output(joint, channel, attribute)
    gain = ratio_bits(from_both, from_label)
    return AttributeLeakage(
        blind_accuracy=blind,
        label_accuracy=from_label,
        output_accuracy=from_output,
        label_and_output_accuracy=from_both,
        fundamental_bits=ratio_bits(from_label, blind),
        unconditional_bits=ratio_bits(from_output, blind),
        gain_bits=gain,
        delta_adv_bits=gain - min_entropy_utility(label_and_output(joint, channel)),
    )


def _check_size(joint: Table, channel: Table, attribute: Table) -> None:
    (inputs, labels), outputs, values = joint.shape, channel.shape[-1], attribute.shape[-1]
    entries = int(np.count_nonzero(attribute)) * (labels if attribute.ndim == 2 else 1)
    products = (entries + labels * (inputs + values)) * outputs
    if products > MAX_PRODUCTS or labels * values > MAX_TABLE_CELLS:
        raise ValueError(
            f"an attribute with {values:,} values is too large to score over {labels:,} labels "
            f"and {outputs:,} outputs: the limits are {MAX_TABLE_CELLS:,} for labels × values "
            f"and {MAX_PRODUCTS:,} multiplications; merge values, labels or outputs"
        )


def _accuracies_with_output(joint: Table, channel: Table, attribute: Table) -> tuple[float, float]:
    """acc(S | Z) and acc(S | Y, Z), without ever holding all of P(s, y, z)."""
    from scipy.sparse import csr_array

    labels, values = joint.shape[1], attribute.shape[-1]
    if attribute.ndim == 2:
        to_values = [csr_array(attribute.T)] * labels
    else:
        to_values = [csr_array(attribute[:, label].T) for label in range(labels)]
    from_output = from_both = 0.0
    width = max(1, _CELLS_AT_ONCE // values)
    for start in range(0, channel.shape[-1], width):
        columns = channel[..., start : start + width]
        over_labels = np.zeros((values, columns.shape[-1]))
        for label in range(labels):
            mass = to_values[label] @ (joint[:, label, None] * given_label(columns, label))
            from_both += float(mass.max(axis=0).sum())
            over_labels += mass
        from_output += float(over_labels.max(axis=0).sum())
    return from_output, from_both
