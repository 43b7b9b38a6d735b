"""The base of the attacks that solve linear equations for one image."""

from collections.abc import Iterator

from torch import Tensor

from fedlpl.attacks.base import Guess, Intercept, MessageAttack
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.labels import recovered_labels
from fedlpl.attacks.matching import GradientMatcher

_IMAGES_FOR_THE_MEAN = 64
_EXACT = 1e-8  # one minus the cosine, at which no search would fit the message better


class ClosedForm(MessageAttack):
    """An attack that solves at several ridges, and keeps the image whose gradient fits best.

    A ridge pulls towards the attacker's mean image, which is what noise in the message calls for.
    """

    def is_certain(self, seen: Intercept, known: MessageKnowledge) -> bool:
        return next(self._fitted(seen, known))[0] < _EXACT

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        found = []
        for misfit, image in self._fitted(seen, known):
            found.append((misfit, image))
            if misfit < _EXACT:
                break
        return Guess(min(found, key=lambda each: each[0])[1])

    def _fitted(self, seen: Intercept, known: MessageKnowledge) -> Iterator[tuple[float, Tensor]]:
        """Yield how far each ridge's image is from giving the message, and that image."""
        usual = known.sample(_IMAGES_FOR_THE_MEAN).inputs.mean(dim=0, keepdim=True)
        matcher = GradientMatcher(known.client, seen.message, known.recipe)
        targets = known.targets(recovered_labels(seen.message, known))
        for solution in self._solutions(seen.message, usual, known):
            image = known.space.nearest(solution.nan_to_num())
            yield float(matcher.fine_cosine(image[None], targets).detach().nan_to_num(2.0)), image

    def _solutions(
        self, message: Tensor, usual: Tensor, known: MessageKnowledge
    ) -> Iterator[Tensor]:
        """Yield a batch of one image for each ridge, the least first. `usual` is the mean image."""
        raise NotImplementedError
