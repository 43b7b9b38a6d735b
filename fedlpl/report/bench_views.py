"""A benchmark in the terminal, and as a page."""

from matplotlib.figure import Figure
from rich.text import Text

from fedlpl.report import bench_text, charts, html, screens, terminal
from fedlpl.report.text import printable
from fedlpl.results.benchmark import Benchmark


def show(result: Benchmark) -> None:
    out = terminal.console()
    for server, settings in bench_text.boards(result, headlines=True).items():
        out.print(server, style="bold underline", end="\n\n")
        for setting, entries in settings.items():
            board = terminal.table(bench_text.COLUMNS, map(bench_text.row, entries))
            out.print(Text(printable(setting), style="bold"), board, "")
    terminal.show_legend(out, bench_text.legend(result, headlines=True))
    warning = [bench_text.WARNING] * bool(result.examples)
    terminal.show_paragraphs(out, [*bench_text.remarks(result), *warning])


def figures(result: Benchmark) -> dict[str, Figure]:
    """Return one for each headline metric."""
    scored = [entry for entry in result.results if entry.headline and entry.score is not None]
    metrics = dict.fromkeys(entry.metric for entry in scored)
    return {name: charts.scores([x for x in scored if x.metric == name]) for name in metrics}


def render(result: Benchmark) -> str:
    screen = screens.of_benchmark(result)
    return html.page(
        "bench.html", result=result, screen=screen, text=bench_text, datasets=result.data
    )
