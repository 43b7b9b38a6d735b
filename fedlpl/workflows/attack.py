"""`fedlpl attack`: a stored trace, through the pipeline."""

from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.models.random_layers import global_seed
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Result
from fedlpl.runtime.threads import single_threaded
from fedlpl.sources.base import Source
from fedlpl.sources.registry import SOURCES
from fedlpl.storage import container
from fedlpl.workflows import trace_bench
from fedlpl.workflows.pipeline import Pipeline, Progress


def open_trace(settings: AttackSettings) -> Source:
    """Return the trace as a source, or raise whatever would stop or falsify the attack."""
    folder, header = container.find(settings.folder)
    if header.origin not in SOURCES:
        raise InputError(f"{folder} is of a kind that this fedlpl does not know; upgrade fedlpl")
    trace_bench.attacks_of(settings)
    with single_threaded(), global_seed(settings.seed):  # a user's own code may draw on it
        return SOURCES[header.origin].open(folder, header, settings)


def attack(source: Source, progress: Progress = lambda doing, done: None) -> Result:
    with global_seed(source.scenario.study.seed):
        return Pipeline.of(source).measure(progress)


def bench(
    source: Source, settings: AttackSettings, progress: Progress = lambda doing, done: None
) -> Benchmark:
    with global_seed(source.scenario.study.seed):
        return trace_bench.benchmark(source, settings, progress)
