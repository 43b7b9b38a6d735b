"""Records from many local steps, after the surrogate model extension (Zhu et al., 2023).

Nothing is unrolled, so the cost does not grow with the steps. The update is taken for one gradient
of all the records, at a point between the first weights and the last.
"""

from fedlpl.attacks.base import Guess, Intercept
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.attacks.reconstruction.searches import Restarts, Search, Steps

_SHADOWS = 6
_POSITIONS = 11


class Sme(Search):
    steps: Steps = 600
    restarts: Restarts = 12

    def guess(self, seen: Intercept, known: MessageKnowledge) -> Guess:
        raise NotImplementedError
