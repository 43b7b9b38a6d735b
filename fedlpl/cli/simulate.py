"""`fedlpl simulate`"""

import sys
from typing import Any

from fedlpl import output
from fedlpl.cli.common import JsonFlag
from fedlpl.cli.study_flags import with_study_flags
from fedlpl.report.text import printable
from fedlpl.study import salvage


@with_study_flags
def simulate(settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Train a federation under each defense, attack it, and report what leaks beyond the label."""
    from fedlpl.preparation import prepare

    study, problems = salvage(settings)
    if study.out is None:
        problems += output.folder_problems(output.new_folder_name(), force=False)
    scenario = prepare(study, problems)

    from fedlpl import api, pipeline
    from fedlpl.cli.progress import progress_bar
    from fedlpl.report.terminal import show

    with progress_bar(study.rounds * len(scenario.defenses)) as progress:
        result = pipeline.simulate(scenario, progress)
    try:
        folder = api.save(result, study.out or output.new_folder_name(), study.force)
    finally:  # a full disk must not cost the user the answer
        print(result.to_json()) if as_json else show(result)
    saved = f"Saved {folder / output.RESULT} and {folder / output.REPORT}"
    print(printable(saved), file=sys.stderr if as_json else sys.stdout)
