"""The base of the attacks that solve linear equations for one image."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.matching import GradientMatcher

_IMAGES_FOR_THE_MEAN = 64


class ClosedForm(MessageAttack):
    """An attack that solves at several ridges, and keeps the image whose gradient fits best.

    A ridge pulls towards the attacker's mean image, which is what noise in the message calls for.
    """

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        usual = known.sample(_IMAGES_FOR_THE_MEAN).inputs.mean(dim=0, keepdim=True)
        solutions = torch.stack([*self._solutions(seen.message, usual, known)])
        images = known.space.nearest(solutions.nan_to_num())
        matcher = GradientMatcher(known.client, seen.message, known.recipe)
        targets = known.targets(recovered_labels(seen.message, known), len(images))
        return Guess(images[matcher.cosine(images, targets).nan_to_num(2.0).argmin()])

    def _solutions(
        self, message: Tensor, usual: Tensor, known: MessageKnowledge
    ) -> Iterator[Tensor]:
        """Yield a batch of one image for each ridge. `usual` is the mean image, as such a batch."""
        raise NotImplementedError
