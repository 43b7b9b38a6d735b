"""The front door for Python programs."""

from pathlib import Path

from fedlpl import output
from fedlpl.pipeline import simulate
from fedlpl.preparation import prepare
from fedlpl.result import Result
from fedlpl.study import Study


def run(study: Study) -> Result:
    """Simulate and attack. If the study names an `out` folder, also save the result there.

    Raises InputError before any long work if the study is unsound, and RunError if a run fails.
    """
    result = simulate(prepare(study))
    if study.out is not None:
        save(result, study.out, study.force)
    return result


def save(result: Result, folder: Path, force: bool) -> Path:
    from fedlpl.report.html import render

    return output.save(
        folder, force, {output.RESULT: result.to_json(), output.REPORT: render(result)}
    )
