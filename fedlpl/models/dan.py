"""A deep averaging network (Iyyer et al., 2015): an MLP on the mean of a text's embeddings."""

from collections import OrderedDict

from torch import Tensor, nn

from fedlpl.models.stages import TokenStage

_WIDTH = 32
_HIDDEN = 100
_SPREAD = 0.03  # small, so that what is learned soon outweighs what was drawn


class _Average(TokenStage):
    """The normalized mean of the embeddings of a text's distinct tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(tokens, _WIDTH, padding_idx=0)
        self.table.weight.data *= _SPREAD

    def forward(self, tokens: Tensor) -> Tensor:
        # A token counts once, or the commonest words would leave plain SGD no room for the rest.
        ordered = tokens.sort(dim=1).values
        ordered[:, 1:] *= ordered.diff(dim=1) != 0
        mean: Tensor = self.table(ordered)
        return nn.functional.layer_norm(mean, (_WIDTH,), eps=1e-8)


def dan(tokens: int, classes: int) -> nn.Sequential:
    """Build it for a vocabulary of so many `tokens`."""
    return nn.Sequential(
        OrderedDict(
            embedding=_Average(tokens),
            fc1=nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.ReLU()),
            output=nn.Linear(_HIDDEN, classes),
        )
    )
