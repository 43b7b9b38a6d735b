"""The front door for Python programs."""

from typing import TypeVar

from fedlpl.config.bench import Bench
from fedlpl.config.parts import OutputSettings
from fedlpl.config.study import Assess, Study, Sweep
from fedlpl.errors import RunError, SaveError
from fedlpl.preparation.prepare import prepare
from fedlpl.results.assessment import Assessment
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.runtime.memory import exhaustion_named
from fedlpl.workflows.checkpoints import resumed
from fedlpl.workflows.compare import sweep as stages
from fedlpl.workflows.simulate import simulate

R = TypeVar("R", bound=Result | Benchmark)


@exhaustion_named()
def run(study: Study) -> Result:
    """Simulate and attack. If the study names an `out` folder, also save the result there.

    Raises InputError before any long work if the study is unsound, and RunError if a run fails.
    If only the saving fails, the error is a SaveError, which carries the result.
    """
    return _saved(simulate(prepare(resumed(study))), study)


@exhaustion_named()
def compare(sweep: Sweep) -> Comparison:
    """As `run`, for `fedlpl compare`. A configuration that fails is listed in `failures`."""
    return _saved(stages.compare(stages.plan(sweep)), sweep)


@exhaustion_named()
def assess(study: Study) -> Assessment:
    """As `compare`, for `fedlpl assess`. An `Assess` is a study that also has its limits."""
    from fedlpl.workflows import assess as workflow

    settings = study if isinstance(study, Assess) else Assess(**study.given())
    return _saved(workflow.assess(workflow.plan(settings)), settings)


@exhaustion_named()
def run_bench(bench: Bench) -> Benchmark:
    """As `run`, for `fedlpl bench`. An attack that fails is listed as failed, with no score."""
    from fedlpl.workflows.bench import plan, run

    return _saved(run.run(plan.plan(bench)), bench)


def _saved(result: R, settings: OutputSettings) -> R:
    if settings.out is not None:
        from fedlpl.report.delivery import save

        try:
            save(result, settings.out, settings.force)
        except RunError as error:
            raise SaveError(f"{error}, or take this error's `result`", result) from None
    return result
