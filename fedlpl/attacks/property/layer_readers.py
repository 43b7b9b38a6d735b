"""Readers of a property in one layer's gradient. They are exact, so much noise defeats them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedlpl.attacks.linalg import add_ridge, whitening
from fedlpl.attacks.property.knowledge import LabelMeans, PropertyKnowledge, Sample
from fedlpl.common.state import Stateful
from fedlpl.defenses.selection import Selection
from fedlpl.models.network import Network
from fedlpl.models.per_sample import Bag, Lookup, Shares
from fedlpl.models.stages import sequence_parameters

_MAX_SPANS = 2
_SPAN_MEMORY = 0.8
_SHRINKAGE = 0.1  # of the mean variance, so that rare inputs are not blown up
_RIDGE = 1e-3
_MAX_WHITENED = 512  # wider inputs are only rescaled
_ENOUGH_UNITS = 256  # any that outnumber the records span the same inputs
_UNITS_A_RECORD, _FEWEST_UNITS = 3, 96
_TINY = 1e-30
_FIXED = 0.1  # of its variance, below which a quota's cells decide a value

_MEMORY = 0.9
_ZERO = 1e-4  # of the longest column; a difference of weights leaves rounding where it is zero
_FLOOR = 1e-3

_SMOOTHING = 0.03  # of the texts; a rarer token's link to the property is mostly luck
_MAX_EMBEDDING_WIDTH = 128  # features; more are cut

_THIN = 3  # an adapter's long side is at least so many times its rank
_MAX_RANK = 128
_MAX_FEATURES = 768  # of the long side; the last are kept, which in GPT-2 are the values'
# Shares of the mean variance, below which a direction is not blown up.
_RANK_DAMPING, _FEATURE_DAMPING, _RECORD_DAMPING, _MESSAGE_DAMPING = 0.01, 0.2, 0.3, 0.1


class LayerReader(Stateful, ABC):
    """A score of each property from one kind of layer, learned on each fold apart."""

    name: str
    trusted = False  # without shadows, as on texts, where the filter is weak

    @abstractmethod
    def learn(self, samples: Sequence[Sample]) -> None:
        """Learn from each fold's sample, at one round's weights."""

    @abstractmethod
    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return [fold, message, property], from messages shaped like the parameters."""


def layer_readers(network: Network, knowledge: PropertyKnowledge) -> list[LayerReader]:
    """Return the readers that suit this network."""
    layers, batch_size = network.dense_layers(), knowledge.batching.size
    wide = [layer for layer in layers if layer.outputs > batch_size // 4][:_MAX_SPANS]
    records = batch_size * knowledge.batching.steps
    exact = not (knowledge.other_clients or knowledge.seen_noise or knowledge.protocol.surrogate)
    readers: list[LayerReader] = [InputSpan(x.name, x.position, records, exact) for x in wide]
    if layers:
        readers += [ColumnRule(name, layers[0].position) for name in _COLUMN_RULES]
    if wide and (selection := knowledge.protocol.selection):
        readers.append(FreeInputs(wide[0].position, records, selection))
    takes_ids = not knowledge.auxiliary.records.blank.is_floating_point()
    if takes_ids and (position := network.embedding()) is not None:
        readers.append(TokenCounts(position, len(network.parameters[position])))
    if adapters := _adapters_of(network):
        optimizer = knowledge.protocol.recipe.optimizer
        readers.append(AdapterSpans(network, adapters, bool(optimizer and optimizer.adapts)))
    return readers


class InputSpan(LayerReader):
    """A reader of a batch's average input to a dense layer, from that layer's gradient.

    The weight gradient is the sum of error_i * input_i, and the bias gradient the sum of error_i.
    The errors differ wildly in size and sign, which is what makes a gradient a poor average. But
    where the layer is wider than the batch, the shortest u with (weight gradient) u = (bias
    gradient) satisfies input_i . u = 1 for every record, whatever its error. In whitened
    coordinates that u points at about the plain mean of the inputs, so a linear probe on it counts
    the records with a property.
    """

    STATE = ("_covariance", "_shifts", "_mean", "_whitening", "_probes")

    def __init__(self, name: str, position: int, records: int, exact: bool = False) -> None:
        """The layer's weight is parameter number `position`, and its bias the next.

        A message is about so many `records`. It is `exact` if it holds nothing else.
        """
        self._units = max(_ENOUGH_UNITS, 2 * records)
        self._units_if_wide = (
            max(_UNITS_A_RECORD * records, _FEWEST_UNITS) if exact else self._units
        )
        self.name = f"input span of {name}"
        self._position = position
        self._covariance: Tensor | float = 0.0
        self._shifts: Tensor | float = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        by_fold = [sample.dense_inputs[self._position] for sample in samples]
        inputs = torch.cat(by_fold)
        self._mean = inputs.mean(dim=0)
        centered = inputs - self._mean
        narrow = inputs.shape[1] <= _MAX_WHITENED
        fresh = centered.T @ centered if narrow else centered.square().sum(dim=0)
        self._covariance = covariance = _SPAN_MEMORY * self._covariance + fresh
        if narrow:
            shrunk = add_ridge(covariance.clone(), _SHRINKAGE)
            factor = torch.linalg.cholesky_ex(shrunk).L
            identity = torch.eye(len(factor), device=factor.device)
            self._whitening = torch.linalg.solve_triangular(factor, identity, upper=False).T
        else:
            self._whitening = (covariance + _SHRINKAGE * covariance.mean() + _TINY).rsqrt()
        shifts = [self._shift(sample, rows) for sample, rows in zip(samples, by_fold, strict=True)]
        self._shifts = _SPAN_MEMORY * self._shifts + torch.stack(shifts)
        self._probes = normalize(self._whitened(self._shifts), dim=2, eps=_TINY)

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        weight, bias = parameters[self._position], parameters[self._position + 1][:, :, None]
        if weight.shape[2] > self._units:  # the cost is the cube of the shorter side
            weight, bias = weight[:, : self._units], bias[:, : self._units]
        if weight.shape[2] > _MAX_WHITENED and weight.shape[1] > self._units_if_wide:
            # Many units are off for a whole batch. Those that moved most span the same inputs.
            moved = torch.linalg.vector_norm(weight, dim=2).topk(self._units_if_wide).indices
            each = torch.arange(len(weight), device=weight.device)[:, None]
            weight, bias = weight[each, moved], bias[each, moved]
        scale = bias.norm(dim=1, keepdim=True) + _TINY
        system = self._whitened(torch.addcmul(weight, bias, self._mean, value=-1).div_(scale))
        shortest = _shortest(system, bias / scale)
        return torch.nan_to_num(normalize(shortest, dim=1, eps=_TINY) @ self._probes.mT, 0, 0, 0)

    def _shift(self, sample: Sample, inputs: Tensor) -> Tensor:
        return sample.contrasts @ inputs

    def _whitened(self, rows: Tensor) -> Tensor:
        whiten = torch.matmul if self._whitening.dim() == 2 else torch.mul
        return whiten(rows, self._whitening)


class FreeInputs(InputSpan):
    """The same reader, on only the inputs that a quota leaves free.

    A site with many holders of a hidden property tends to have much of what goes with it, also
    among the records that it keeps. The usual probe would look at the property's own input alone.
    """

    NAME = "the inputs that a quota leaves free"

    def __init__(self, position: int, records: int, selection: Selection) -> None:
        super().__init__("", position, records)
        self.name, self._selection = self.NAME, selection

    def _shift(self, sample: Sample, inputs: Tensor) -> Tensor:
        cells = torch.from_numpy(self._selection.cells(sample.pool.records)).to(inputs.device)
        return super()._shift(sample, inputs) * varies_within(cells, inputs)


def varies_within(cells: Tensor, rows: Tensor) -> Tensor:
    """Say of each column whether the rows' cells leave it more than a trace of its variance."""
    named, codes = cells.unique(return_inverse=True)
    return LabelMeans(codes, len(named)).centered(rows).var(dim=0) > _FIXED * rows.var(dim=0)


def _shortest(system: Tensor, wanted: Tensor) -> Tensor:
    """Solve each system by ridge, on whichever of its two sides is shorter."""
    _, rows, columns = system.shape
    if rows <= columns:
        mixture = torch.linalg.solve_ex(add_ridge(system @ system.mT, _RIDGE), wanted).result
        shortest: Tensor = (mixture.mT @ system)[:, 0]
    else:
        # The same ridge as above, until it would be lost in rounding.
        gram = add_ridge(system.mT @ system, _RIDGE * columns / min(rows, _ENOUGH_UNITS))
        shortest = torch.linalg.solve_ex(gram, system.mT @ wanted).result[..., 0]
    return shortest


# From the lengths of the column that goes with a property, and of the one that goes against it.
_COLUMN_RULES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "zero column": lambda column, sibling: (column > _ZERO).to(column),
    "column length over its sibling's": lambda column, sibling: (
        (column + _FLOOR) / (column + sibling + 2 * _FLOOR)
    ),
}


class ColumnRule(LayerReader):
    """A plain rule on the first dense layer, whose gradient has one column for each input.

    An input that no record has leaves its column exactly zero, however many steps were taken. And
    the more records have it, the longer its column is beside that of the input which they then
    lack.

    For each fold and property, it learns the input that goes most with it, and most against.
    """

    STATE = ("_correlations",)

    def __init__(self, name: str, position: int) -> None:
        self.name, self._position = name, position
        self._correlations: Tensor | float = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        fresh = [input_correlations(sample, self._position) for sample in samples]
        self._correlations = _MEMORY * self._correlations + torch.stack(fresh)

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        assert isinstance(self._correlations, Tensor)
        lengths = parameters[self._position].square().sum(dim=1).sqrt()  # quicker than a norm
        lengths = lengths / (lengths.amax(dim=1, keepdim=True) + 1e-30)
        column, sibling = self._correlations.argmax(dim=2), self._correlations.argmin(dim=2)
        return _COLUMN_RULES[self.name](lengths[:, column], lengths[:, sibling]).transpose(0, 1)


def input_correlations(sample: Sample, position: int) -> Tensor:
    """Return [property, input]: how a dense layer's inputs go with each, within the labels."""
    inputs = sample.labels.centered(sample.dense_inputs[position])
    return sample.contrasts @ inputs / (inputs.square().sum(dim=0).sqrt() + 1e-9)


class TokenCounts(LayerReader):
    """A reader of how many of a batch's texts have each token, from the embedding's gradient.

    A token's row is a sum of the errors of the texts that have it. Errors differ wildly in size and
    sign, but once they are whitened each text's has the same length and they are at right angles.
    The row's squared length then counts the texts, and a linear score of the counts tells the
    property.
    """

    name, trusted = "token counts in the embedding", True

    STATE = ("_shifts", "_uses", "_texts", "_scales", "_probes")

    def __init__(self, position: int, height: int) -> None:
        """The embedding is parameter number `position`, and has `height` rows."""
        self._position, self._height = position, height
        self._shifts: Tensor | float = 0.0
        self._uses: Tensor | float = 0.0
        self._texts = 0.0

    def learn(self, samples: Sequence[Sample]) -> None:
        shifts, uses = [], []
        for sample in samples:
            block, contrasts = sample.gradients.blocks[self._position], sample.contrasts
            records = tokens = contrasts.new_zeros(0, dtype=torch.long)
            if isinstance(block, Bag | Lookup):  # or else the clients keep it
                records, tokens = block.tokens()
            zeros = contrasts.new_zeros(len(contrasts), self._height)
            shifts.append(zeros.index_add_(1, tokens, contrasts[:, records]))
            uses.append(torch.bincount(tokens, minlength=self._height))
        self._shifts = _MEMORY * self._shifts + torch.stack(shifts)
        self._uses = _MEMORY * self._uses + torch.stack(uses).sum(dim=0)
        self._texts = _MEMORY * self._texts + sum(len(sample.gradients) for sample in samples)
        shares = self._uses / self._texts
        # The commonest tokens are in every text, and would decide the whitening alone.
        self._scales = (1 - shares).clamp(min=0.05)
        self._probes = normalize(
            self._shifts / (shares * (1 - shares) + _SMOOTHING), dim=2, eps=_TINY
        )

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        rows = parameters[self._position][..., :_MAX_EMBEDDING_WIDTH] * self._scales[:, None]
        rows = rows / (torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True) + _TINY)
        gram = rows.mT @ rows
        gram.diagonal(dim1=1, dim2=2).add_(_RIDGE / gram.shape[1])
        counts = (rows @ torch.linalg.inv_ex(gram).inverse).mul_(rows).sum(dim=2)
        shares = normalize(counts / self._scales.square(), dim=1, p=1, eps=_TINY)
        return torch.nan_to_num(self._height * shares @ self._probes.mT, 0, 0, 0)


def _adapters_of(network: Network) -> list[int]:
    """Return the positions of the thin matrices of linear layers that see every token."""
    linear = sequence_parameters(network.module) & {
        id(layer.weight)
        for layer in network.module.modules()
        if isinstance(layer, torch.nn.Linear) and layer.bias is None
    }
    return [
        position
        for position, weight in enumerate(network.parameters)
        if id(weight) in linear and min(weight.shape) <= min(_MAX_RANK, max(weight.shape) / _THIN)
    ]


class AdapterSpans(LayerReader):
    """A reader of the directions that a LoRA adapter's update spans.

    Errors have opposite signs for the two labels, so a property's shift cancels in a batch's
    gradient, and a linear filter finds little. But an adapter of rank r sends r mixtures of its
    tokens' features, and their span has no sign. This asks whether the span lies nearer to those of
    the attacker's texts that have the property, or of those that do not.
    """

    name, trusted = "spans of the adapters", True

    STATE = ("_scales", "_left", "_right", "_forms")

    def __init__(self, network: Network, positions: Sequence[int], adapts: bool) -> None:
        """If the clients' optimizer `adapts`, it divides each weight's step by its usual size."""
        self._shapes = {position: network.parameters[position].shape for position in positions}
        self._adapts = adapts
        self._scales: list[Tensor] = []
        self._left: list[Tensor] = []
        self._right: list[Tensor] = []
        self._forms: list[Tensor] = []

    def learn(self, samples: Sequence[Sample]) -> None:
        for kept in (self._scales, self._left, self._right, self._forms):
            kept.clear()
        for position, shape in self._shapes.items():
            gradients = torch.cat([_spelled_out(sample, position) for sample in samples])
            spans = _wide(gradients.view(-1, *shape))
            usual = spans.square().mean(dim=0).sqrt()
            spans = _unit(spans)
            columns = spans.mT.flatten(0, 1)
            left = whitening(columns.T @ columns, _RANK_DAMPING).T
            spans = _orthonormal(left @ spans, _RECORD_DAMPING)
            rows = spans.flatten(0, 1)
            right = whitening(rows.T @ rows, _FEATURE_DAMPING)
            spans = _orthonormal(spans @ right, _RECORD_DAMPING)
            by_fold = spans.split([len(sample.gradients) for sample in samples])
            forms = [*map(_quadratic_forms, samples, by_fold)]
            self._scales.append(usual if self._adapts else usual.new_ones(1))
            self._left.append(left)
            self._right.append(right)
            self._forms.append(_unit(torch.stack(forms)))

    def read(self, parameters: Sequence[Tensor]) -> Tensor:
        scores = []
        for at, position in enumerate(self._shapes):
            scaled = _unit(_wide(parameters[position]) * self._scales[at])
            spans = _orthonormal(self._left[at] @ scaled @ self._right[at], _MESSAGE_DAMPING)
            scores.append(torch.einsum("mab,fpab->fmp", spans.mT @ spans, self._forms[at]))
        return torch.stack(scores).nan_to_num(0, 0, 0).sum(dim=0) * spans.shape[2]


def _quadratic_forms(sample: Sample, spans: Tensor) -> Tensor:
    """Return [property, feature, feature]: the holders' projectors less the others'."""
    weighted = (spans * contrast[:, None, None] for contrast in sample.contrasts)
    return torch.stack([rows.flatten(0, 1).T @ spans.flatten(0, 1) for rows in weighted])


def _spelled_out(sample: Sample, position: int) -> Tensor:
    block, scale = sample.gradients.blocks[position], sample.gradients.scale
    rows = scale.new_empty(len(scale), block.width)
    block.mix(Shares(scale.diag()), rows)
    return rows


def _wide(matrices: Tensor) -> Tensor:
    """Return [..., rank, feature], of an A or a B."""
    wide = matrices.mT if matrices.shape[-2] > matrices.shape[-1] else matrices
    return wide[..., -_MAX_FEATURES:]


def _unit(matrices: Tensor) -> Tensor:
    return normalize(matrices.flatten(-2), dim=-1, eps=_TINY).view(matrices.shape)


def _orthonormal(matrices: Tensor, damping: float) -> Tensor:
    """Return rows with the same span, at right angles and alike in length but for the damping."""
    gram = (unit := _unit(matrices)) @ unit.mT
    gram.diagonal(dim1=1, dim2=2).add_(damping / gram.shape[1])
    factor = torch.linalg.cholesky_ex(gram).L
    return _unit(torch.linalg.solve_triangular(factor, unit, upper=False))
