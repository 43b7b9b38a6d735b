"""`fedlpl attack`: a stored trace, through the pipeline."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from fedlpl.attacks.registry import own_attacker
from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.models.random_layers import global_seed
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result
from fedlpl.runtime.hangs import watched
from fedlpl.runtime.threads import single_threaded
from fedlpl.sources.base import Source
from fedlpl.sources.registry import SOURCES
from fedlpl.storage import container
from fedlpl.storage.output import folder_problems
from fedlpl.workflows import trace_bench
from fedlpl.workflows.pipeline import Pipeline, Progress

# Given how many steps there are, it yields what to tell of them.
Showing = Callable[[int], AbstractContextManager[Progress]]


def unshown(steps: int) -> AbstractContextManager[Progress]:
    return nullcontext(lambda doing, done: None)


def open_trace(settings: AttackSettings) -> Source:
    """Return the trace as a source, or raise whatever would stop or falsify the attack."""
    folder, header = container.find(settings.folder)
    if header.origin not in SOURCES:
        raise InputError(f"{folder} is of a kind that this fedlpl does not know; upgrade fedlpl")
    trace_bench.attacks_of(settings)
    own_attacker(settings.attacker or "stack")
    with single_threaded(), global_seed(settings.seed):  # a user's own code may draw on it
        return SOURCES[header.origin].open(folder, header, settings)


def attack_trace(settings: AttackSettings, showing: Showing = unshown) -> Result | Benchmark:
    source = checked_trace(settings)
    with watched(settings.timeout), showing(source.steps) as progress:
        return bench(source, settings, progress) if settings.attack else attack(source, progress)


def checked_trace(settings: AttackSettings) -> Source:
    """As `open_trace`, and its result must have somewhere to go."""
    if problems := list(folder_problems(settings.out, settings.force)):
        raise InputError(problems)
    with watched(settings.timeout, InputError):
        return open_trace(settings)


def attack(source: Source, progress: Progress = lambda doing, done: None) -> Result:
    with global_seed(source.scenario.study.seed):
        return Pipeline.of(source).measure(progress)


def bench(
    source: Source, settings: AttackSettings, progress: Progress = lambda doing, done: None
) -> Benchmark:
    with global_seed(source.scenario.study.seed):
        return trace_bench.benchmark(source, settings, progress)
