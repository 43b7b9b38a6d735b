"""A benchmark in the terminal, and as a page."""

from rich.text import Text

from fedlpl.report import bench_text, html, terminal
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


def render(result: Benchmark) -> str:
    return html.page("bench.html", result=result, text=bench_text, datasets=result.data)
