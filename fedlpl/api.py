"""The front door for Python programs."""

from pathlib import Path

from fedlpl.config.bench import Bench
from fedlpl.config.study import Study, Sweep
from fedlpl.preparation.prepare import prepare
from fedlpl.results.base import RESULT
from fedlpl.results.benchmark import Benchmark
from fedlpl.results.simulation import Comparison, Result
from fedlpl.storage import output
from fedlpl.workflows.compare import sweep as stages
from fedlpl.workflows.simulate import simulate


def run(study: Study) -> Result:
    """Simulate and attack. If the study names an `out` folder, also save the result there.

    Raises InputError before any long work if the study is unsound, and RunError if a run fails.
    """
    result = simulate(prepare(study))
    if study.out is not None:
        save(result, study.out, study.force)
    return result


def compare(sweep: Sweep) -> Comparison:
    """As `run`, for `fedlpl compare`. A configuration that fails is listed in `failures`."""
    result = stages.compare(stages.plan(sweep))
    if sweep.out is not None:
        save(result, sweep.out, sweep.force)
    return result


def run_bench(bench: Bench) -> Benchmark:
    """As `run`, for `fedlpl bench`. An attack that fails is listed as failed, with no score."""
    from fedlpl.workflows.bench import plan, run

    result = run.run(plan.plan(bench))
    if bench.out is not None:
        save(result, bench.out, bench.force)
    return result


def save(result: Result | Benchmark, folder: Path, force: bool) -> Path:
    from fedlpl.report import app, bench_views, comparison_views, html

    if isinstance(result, Benchmark):
        page = bench_views.render(result)
    elif isinstance(result, Comparison):
        page = comparison_views.render(result)
    else:
        page = app.render(result) if result.attack else html.render(result)
    return output.save(folder, force, {RESULT: result.to_json(), output.REPORT: page})


def show(result: Result | Benchmark) -> None:
    from fedlpl.report import app, bench_views, comparison_views, terminal

    if isinstance(result, Benchmark):
        bench_views.show(result)
    elif isinstance(result, Comparison):
        comparison_views.show(result)
    elif result.attack:
        app.show(result)
    else:
        terminal.show(result)
