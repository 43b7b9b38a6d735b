"""The front door for Python programs."""

from pathlib import Path
from typing import Any, TypeVar

from fedlpl.config.attack import AttackSettings
from fedlpl.config.bench import Bench
from fedlpl.config.parts import OutputSettings
from fedlpl.config.study import Assess, AssessApp, Study, Sweep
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
def assess(study: Study | str | Path, **settings: Any) -> Assessment:
    """As `compare`, for `fedlpl assess`: of a study, or of the folder of a recorded app.

    The `settings` are further flags, such as the limits.
    """
    from fedlpl.workflows import assess as workflow
    from fedlpl.workflows.assess_app import assess_app

    if not isinstance(study, Study):
        return _saved(assess_app(app := AssessApp(folder=study, **settings)), app)
    own = Assess(**study.given() | settings)
    return _saved(workflow.assess(workflow.plan(own)), own)


@exhaustion_named()
def run_bench(bench: Bench) -> Benchmark:
    """As `run`, for `fedlpl bench`. An attack that fails is listed as failed, with no score."""
    from fedlpl.workflows.bench import plan, run

    return _saved(run.run(plan.plan(bench)), bench)


@exhaustion_named()
def attack(folder: str | Path, **settings: Any) -> Any:
    """As `run`, for `fedlpl attack`, whose flags are the settings.

    Returns a `Result`, or a `Benchmark` if `attack` is set.
    """
    from fedlpl.workflows import attack as workflow

    given = AttackSettings(folder=folder, **settings)
    return _saved(workflow.attack_trace(given), given)


def _saved(result: R, settings: OutputSettings | AttackSettings) -> R:
    if settings.out is not None:
        from fedlpl.report.delivery import save

        try:
            save(result, settings.out, settings.force)
        except RunError as error:
            raise SaveError(f"{error}, or take this error's `result`", result) from None
    return result
