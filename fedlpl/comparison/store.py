"""Answers cells from the cache where it can, and from the workers where it cannot."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import ValidationError

from fedlpl.comparison import fingerprints
from fedlpl.comparison.cells import Cell, Outcome, compute
from fedlpl.data import cache
from fedlpl.errors import InputError, RunError
from fedlpl.files import write_whole
from fedlpl.scenario import Scenario
from fedlpl.scheduling import Tasks

# These say where a cell runs or its data lies, and do not change what it finds.
_UNKEYED = {"engine", "workers", "data_dir", "device"}


class CellStore:
    def __init__(self, scenario: Scenario, tasks: Tasks) -> None:
        self._tasks = tasks
        self._shared = [
            fingerprints.of_software(),
            fingerprints.of_data(scenario.dataset),
            scenario.device.type,
        ]
        self.computed = self.reused = 0

    def outcomes(self, cells: Sequence[Cell], finished: Callable[[], None]) -> list[Outcome]:
        """In order. Each is saved as it ends, so an interrupted comparison loses little."""
        known = {place: found for place, cell in enumerate(cells) if (found := self._recall(cell))}
        self.reused += len(known)
        for _ in known:
            finished()
        missing = {place: cell for place, cell in enumerate(cells) if place not in known}
        for place, answer in self._tasks.map(compute, missing):
            known[place] = (
                Outcome(failure=_cause(answer))
                if isinstance(answer, Exception)
                else Outcome(run=answer)
            )
            self._keep(cells[place], known[place])
            self.computed += 1
            finished()
        return [known[place] for place in range(len(cells))]

    def _name(self, cell: Cell) -> str:
        settings = cell.study.model_dump_json(exclude=_UNKEYED)
        parts = [*self._shared, cell.plug_ins, cell.purpose, repr(cell.factor), settings]
        return f"{fingerprints.digest(parts)}.json"

    def _recall(self, cell: Cell) -> Outcome | None:
        with suppress(OSError, RuntimeError, ValidationError):  # a damaged cell is made again
            found = Outcome.model_validate_json(
                (cache.folder("cells") / self._name(cell)).read_bytes()
            )
            return found if found.run or found.failure else None
        return None

    def _keep(self, cell: Cell, outcome: Outcome) -> None:
        if outcome.lasts:
            with suppress(OSError, RuntimeError):  # no cache is slower, but no less right
                write_whole(cache.folder("cells") / self._name(cell), outcome.model_dump_json())


def _cause(error: Exception) -> str:
    known = isinstance(error, RunError | InputError)
    return "; ".join(str(error).splitlines()) if known else f"{type(error).__name__}: {error}"
