"""`fedlpl attack`: the questions of `simulate` or of `bench`, put to stored rounds."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from fedlpl.attacks.registry import own_attacker
from fedlpl.commands import bench, checkpoints
from fedlpl.commands.runner import Progress, unheard
from fedlpl.commands.simulate import measure_system
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.models.random_layers import global_seed
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result
from fedlpl.runtime.gauges import heard_by
from fedlpl.runtime.hangs import watched
from fedlpl.runtime.threads import single_threaded
from fedlpl.sources.app.source import RecordedApp
from fedlpl.sources.base import System
from fedlpl.sources.stored import StoredSimulation
from fedlpl.storage import container
from fedlpl.storage.container import Header
from fedlpl.storage.output import folder_problems

# By the origin that a trace's header names.
OPENERS: dict[str, Callable[[Path, Header, AttackSettings], System]] = {
    "simulation": StoredSimulation.open,
    "flower": RecordedApp.open,
}
# Given how many steps there are, it yields what to tell of them.
Showing = Callable[[int], AbstractContextManager[Progress]]


def unshown(steps: int) -> AbstractContextManager[Progress]:
    """Show no progress."""
    return nullcontext(unheard)


def open_trace(settings: AttackSettings, showing: Showing = unshown) -> System:
    """Return the trace as a system, or raise whatever would stop or falsify the attack."""
    if problems := list(folder_problems(settings.out, settings.force)):
        raise InputError(problems)
    folder, header = container.find(settings.folder)
    if header.origin not in OPENERS:
        raise InputError(f"{folder} is of a kind that this fedlpl does not know; upgrade fedlpl")
    # A user's own code may draw on the global seed.
    with watched(settings.timeout, InputError), single_threaded(), global_seed(settings.seed):
        bench.attacks_of(settings)
        own_attacker(settings.attacker or "stack")
        with showing(1) as progress, heard_by(partial(progress, "setting up the attack")):
            return OPENERS[header.origin](folder, header, settings)


def attack(
    system: System,
    settings: AttackSettings,
    showing: Showing = unshown,
    folder: Path | None = None,
) -> Result | Benchmark:
    """Attack an opened trace. `folder`, by default the settings' `out`, gets checkpoints."""
    with global_seed(system.settings.seed):
        if settings.attack:
            with showing(1) as progress:
                return bench.of_trace(system, settings, progress)
        if settings.max_run_gain is not None and settings.probes == 0:
            raise InputError("--max-run-gain needs --probes above 0; change one of the two")
        kept = checkpoints.of(system, folder or settings.out, settings.resume, settings.force)
        with showing(system.rounds * len(system.defenses)) as progress:
            return measure_system(system, progress, kept)
