"""Defenses with planted faults, loaded as plug-ins. Most claim epsilon = 1."""

import torch
from torch.nn.functional import normalize

from fedlpl import CustomDefense
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.defenses.ldp import GaussianLdp, Laplace, RandomizedResponse
from fedlpl.theory.gaussian import separation_for


class Sound(CustomDefense):
    """Whole-message Gaussian noise. It claims one (epsilon, delta), and nothing about a curve."""

    epsilon: float = 1.0
    share: float = 1.0  # of the noise that the claim needs

    def protect(self, messages, generator):
        deviation = self.share * self.sensitivity() / separation_for(self.epsilon, 1e-5)
        return self.clipped(messages) + deviation * self.noise(messages, generator)

    def sensitivity(self):
        return 2

    def clipped(self, messages):
        return messages / messages.norm(dim=1, keepdim=True).clamp(min=1)

    def noise(self, messages, generator):
        return torch.randn(messages.shape, generator=generator)


class SoundCurve(Sound):
    gaussian = True


class HalfSensitivity(Sound):
    def sensitivity(self):
        return 1


class NoClipping(Sound):
    def clipped(self, messages):
        return messages


class ClipsByLayer(Sound):
    def clipped(self, messages):
        return torch.cat([Sound.clipped(self, layer) for layer in messages.chunk(4, dim=1)], dim=1)


class BareCoordinate(Sound):
    def noise(self, messages, generator):
        return super().noise(messages, generator).index_fill(1, torch.tensor([5]), 0)


class BareTail(Sound):
    def noise(self, messages, generator):
        return super().noise(messages, generator) * (torch.arange(messages.shape[1]) < 10_000)


class SameNoise(Sound):
    def noise(self, messages, generator):
        return super().noise(messages, torch.Generator().manual_seed(7))


class OneNoiseForAllCoordinates(Sound):
    def noise(self, messages, generator):
        return super().noise(messages[:, :1], generator)


class NanAtZero(Sound):
    def clipped(self, messages):
        return messages / messages.norm(dim=1, keepdim=True)


class SeedsItsOwnGenerator(Sound):
    """Not a fault: a client's generator has a new seed for every message."""

    def noise(self, messages, generator):
        return super().noise(messages, torch.Generator().manual_seed(generator.initial_seed()))


class LaplaceAfterL2Clipping(Laplace):
    def _estimates(self, directions, lengths, generator):
        return super()._estimates(normalize(directions), lengths, generator)


class LdpThatIsNotGaussian(GaussianLdp):
    def protect(self, messages, generator):
        return RandomizedResponse(epsilon=self.epsilon).protect(messages, generator)


class QuietDpSgd(DpSgd):
    def gradient_function(self, network):
        return DpSgd(noise=self.noise / 2).gradient_function(network)
