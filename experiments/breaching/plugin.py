"""The attacks of breaching (Geiping et al.; version 0.1.2), as a plug-in for `bench`.

fedlpl bench --data lfwa --attack experiments/breaching/plugin.py:Breaching:seconds=10
"""

import importlib
import importlib.util
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import hydra
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import nn

from fedlpl import CustomAttack

WHITE = 2.0  # our models take pixels from -2 to 2
LOSS = 1000.0  # the squared length of a usual gradient of LeNet
PROBE = 0.05  # the least share of the time on which the cost of an iteration is measured


class Breaching(CustomAttack):
    """One of breaching's searches, with as many iterations as fit in `seconds` of CPU time.

    `config` names one of its attack files, in which `rate`, `tv` and `boxed` replace the step size,
    total variation and clamping. With `bn`, it gets the batch's statistics, at that weight.
    """

    needs = ("gradients", "image")

    seconds: PositiveFloat = 10
    config: str = "modern"
    rate: PositiveFloat | None = None
    tv: NonNegativeFloat | None = None
    bn: NonNegativeFloat | None = None
    boxed: bool | None = None

    def recover(self, view) -> torch.Tensor:
        spread, mean = torch.std_mean(view.own_inputs[:256], dim=(0, 2, 3), keepdim=True)
        search = self._search(view, mean, spread)
        search(1)  # the first call is slower, and would cost it iterations
        iterations, spent = 1, 0.0
        while spent < PROBE * self.seconds:
            iterations, started = 2 * iterations, time.process_time()
            search(iterations)
            spent = time.process_time() - started
        return mean + spread * search(max(round(iterations * self.seconds / spent), 1))

    def _search(self, view, mean, spread):
        """Return a function from a number of iterations to images, in standard units."""
        attacks, settings = _attacks(), self._settings()
        if settings.objective.type == "euclidean":  # or L-BFGS stops at once on a small gradient
            settings.objective.scale = LOSS / float(view.message.square().sum())
        model = nn.Sequential(_Unstandardize(mean, spread), view.model)
        weights = list(model.parameters())
        pieces = view.message.split([weight.numel() for weight in weights])
        statistics = view.statistics() if self.bn is not None else {}
        for name, (batch_mean, variance) in statistics.items():
            layer = view.model.get_submodule(name)
            layer.running_mean, layer.running_var = batch_mean, variance
        # Given buffers, it runs the model in evaluation mode. Given none, in training mode.
        trains = any(isinstance(x, nn.BatchNorm2d) and x.training for x in model.modules())
        images = SimpleNamespace(
            modality="vision",
            shape=view.own_inputs.shape[1:],
            mean=((mean + WHITE) / (2 * WHITE)).flatten(),
            std=(spread / (2 * WHITE)).flatten(),
        )
        buffers = None if trains and not statistics else list(model.buffers())
        sent_out = {"parameters": weights, "buffers": buffers, "metadata": images}
        reply = {
            "gradients": [x.view_as(weight) for x, weight in zip(pieces, weights, strict=True)],
            "buffers": None,
            "metadata": {
                "num_data_points": view.records,
                "labels": view.labels(),
                "local_hyperparams": None,
            },
        }
        seed = int(torch.randint(2**31, (), generator=view.generator))

        def search(iterations: int) -> torch.Tensor:
            settings.optim.max_iterations = iterations
            settings.optim.warmup = min(warmup, iterations // 10)
            attacker = attacks.prepare_attack(model, nn.CrossEntropyLoss(), settings)
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                return attacker.reconstruct([sent_out], [reply], {})[0]["data"]

        warmup = settings.optim.warmup
        return search

    def _settings(self):
        changes = {
            "optim.step_size": self.rate,
            "optim.boxed": self.boxed,
            "regularization.total_variation.scale": self.tv,
            "regularization.deep_inversion.scale": self.bn,
        }
        overrides = [f"++{key}={value}" for key, value in changes.items() if value is not None]
        with hydra.initialize_config_dir(str(_folder() / "config/attack"), version_base="1.3"):
            return hydra.compose(self.config, overrides)


class _Unstandardize(nn.Module):
    """Its settings are made for images with mean 0 and deviation 1 in each color."""

    def __init__(self, mean, spread):
        super().__init__()
        self.mean, self.spread = mean, spread

    def forward(self, images):
        return self.mean + self.spread * images


def _folder() -> Path:
    return Path(importlib.util.find_spec("breaching").origin).parent


def _attacks() -> ModuleType:
    """Import its attacks alone. The rest needs torchvision, and can download data and weights."""
    for name in ("breaching", "breaching.cases", "breaching.cases.models"):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    return importlib.import_module("breaching.attacks")
