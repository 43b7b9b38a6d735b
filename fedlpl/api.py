"""The front door for Python programs."""

from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from fedlpl.commands import compare as stages
from fedlpl.commands.checkpoints import resumed
from fedlpl.commands.simulate import simulate
from fedlpl.common.words import check_type
from fedlpl.config.attack import AttackSettings
from fedlpl.config.bench import Bench
from fedlpl.config.parts import OutputSettings
from fedlpl.config.study import Assess, AssessApp, Study, Sweep
from fedlpl.errors import InputError, RunError, SaveError
from fedlpl.preparation.prepare import prepare
from fedlpl.results.assessment import Assessment
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.runtime.memory import exhaustion_named

R = TypeVar("R", bound=Result | Benchmark)


@exhaustion_named()
def run(study: Study) -> Result:
    """Simulate and attack. If the study names an `out` folder, also save the result there.

    Raises InputError before any long work if the study is unsound, and RunError if a run fails.
    If a defense diverges, the others are saved, and are that error's `result`.
    If only the saving fails, the error is a SaveError, which carries the result too.
    """
    check_type(study, Study, "run takes a Study, as in run(Study(data=...))")
    _check_command(study, "run", Study)
    return _whole(_saved(simulate(prepare(resumed(study))), study))


@exhaustion_named()
def compare(sweep: Sweep) -> Comparison:
    """As `run`, for `fedlpl compare`. A configuration that fails is listed in `failures`."""
    check_type(sweep, Sweep, "compare takes a Sweep, as in compare(Sweep(data=...))")
    return _saved(stages.compare(stages.plan(sweep)), sweep)


@exhaustion_named()
def assess(study: Study | str | Path, **settings: Any) -> Assessment:
    """As `compare`, for `fedlpl assess`: of a study, or of the folder of a recorded app.

    The `settings` are further flags, such as the limits.
    """
    from fedlpl.commands import assess as workflow

    check_type(study, Study | str | PathLike, "assess takes a Study, or a recorded app's folder")
    if not isinstance(study, Study):
        return _saved(workflow.assess_app(app := AssessApp(folder=study, **settings)), app)
    _check_command(study, "assess", Study, Assess)
    own = Assess(**study.given() | settings)
    return _saved(workflow.assess(workflow.plan(own)), own)


@exhaustion_named()
def run_bench(bench: Bench) -> Benchmark:
    """As `run`, for `fedlpl bench`. An attack that fails is listed as failed, with no score."""
    from fedlpl.commands.bench import run
    from fedlpl.commands.bench_plan import plan

    check_type(bench, Bench, "run_bench takes a Bench, as in run_bench(Bench(data=...))")
    return _saved(run(plan(bench)), bench)


@exhaustion_named()
def attack(folder: str | Path, **settings: Any) -> Any:
    """As `run`, for `fedlpl attack`, whose flags are the settings.

    Returns a `Result`, or a `Benchmark` if `attack` is set.
    """
    from fedlpl.commands import attack as workflow

    check_type(folder, str | PathLike, "attack takes the folder of a trace")
    given = AttackSettings(folder=folder, **settings)
    found = _saved(workflow.attack(workflow.open_trace(given), given), given)
    return _whole(found) if isinstance(found, Result) else found


def _check_command(study: Study, function: str, *kinds: type[Study]) -> None:
    """Every command's settings are a `Study`, but another's would be misread."""
    if study.COMMAND not in [kind.COMMAND for kind in kinds]:
        raise InputError(
            f"{function} takes a Study, and got the settings of fedlpl {study.COMMAND}; "
            "pass them to that command's function"
        )


def _whole(result: Result) -> Result:
    if result.failures:
        first = result.failures[0]
        raise RunError(
            f"under --defense {first.defense}, {first.cause}; this error's `result` has the others",
            result,
        )
    return result


def _saved(result: R, settings: OutputSettings | AttackSettings) -> R:
    if settings.out is not None:
        from fedlpl.report.delivery import save_as_asked

        try:
            save_as_asked(result, settings)
        except RunError as error:
            raise SaveError(f"{error}, or take this error's `result`", result) from None
    return result
