"""The Sharing contract, and its members: what a client sends, and what the server makes of it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Sharing:
    """What a client sends, and what the server makes of it.

    Unless a member says otherwise, a client sends one gradient and the server steps along it.
    """

    share: str  # the values of --share and --setting that choose it
    setting: str | None = None
    game = "planted"  # the default one
    local_steps: int | None = None  # the default, if it takes any
    activations = False  # the defense and the attacker get a row for each record
    split = False  # the server runs the layers past the cut in training
    unprotected: tuple[str, ...] = ()  # whatever the defense

    def reply(self, weights: "Tensor", gradients: "Tensor", learning_rate: float) -> "Tensor":
        """Return what clients send, from each one's defended sum of gradients."""
        return gradients

    def message(self, weights: "Tensor", replies: "Tensor") -> "Tensor":
        """Return what the replies say beyond the weights that were sent out."""
        return replies

    def scale(self, learning_rate: float) -> float:
        """Return a message's size over that of the gradients in it."""
        return 1.0

    def server_step(self, learning_rate: float) -> float | None:
        """Return the server's step along the mean reply, or None if that is the new model."""
        return learning_rate

    def traffic(self, batch_size: int, steps: str, layer: str | None) -> str:
        """Complete "each client sends"."""
        return f"the gradient of one batch of {batch_size} records"


class Gradients(Sharing):
    """FedSGD: a client sends the gradient of one batch."""

    share = "gradients"


class Updates(Sharing):
    """FedAvg: a client sends its weights after some local steps."""

    share = "updates"
    local_steps = 4
    game = "matched"  # over many steps, the labels alone would give a planted secret away

    def reply(self, weights: "Tensor", gradients: "Tensor", learning_rate: float) -> "Tensor":
        return weights - learning_rate * gradients

    def message(self, weights: "Tensor", replies: "Tensor") -> "Tensor":
        return weights - replies

    def scale(self, learning_rate: float) -> float:
        return learning_rate

    def server_step(self, learning_rate: float) -> None:
        return None

    def traffic(self, batch_size: int, steps: str, layer: str | None) -> str:
        return f"its weights after {steps} on batches of {batch_size} records"


class Inference(Sharing):
    """The model is trained by FedSGD, and then clients send new records' activations."""

    share, setting, game = "activations", "inference", "record"
    activations = True
    unprotected = ("labels",)


class SplitLearning(Inference):
    """Clients send activations in training, and get the gradient at the cut back."""

    setting = "split"
    split = True

    def traffic(self, batch_size: int, steps: str, layer: str | None) -> str:
        return (
            f"the labels of {batch_size} records and their activations at layer {layer}. It gets "
            "the gradient at that layer back, and sends the gradient of its own layers"
        )


SHARINGS: dict[str, Sharing] = {
    "gradients": Gradients(),
    "updates": Updates(),
    "inference": Inference(),
    "split": SplitLearning(),
}


def sharing_of(share: str, setting: str | None = None) -> Sharing:
    """Return the member that the flags choose. A setting that it lacks is checked elsewhere."""
    named = [each for each in SHARINGS.values() if each.share == share]
    return next((each for each in named if each.setting == setting), named[0])


def values_of(flag: str) -> list[str]:
    """Return the values that `--share` or `--setting` can take.

    >>> values_of("setting")
    ['inference', 'split']
    """
    return list(dict.fromkeys(filter(None, (getattr(each, flag) for each in SHARINGS.values()))))
