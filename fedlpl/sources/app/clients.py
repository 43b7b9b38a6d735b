"""Lists the clients of an app's trace, for whoever must write its `--truth`."""

from collections import Counter
from typing import NamedTuple

from fedlpl.config.attack import AttackSettings
from fedlpl.errors import InputError
from fedlpl.sources.app.run import choose_run
from fedlpl.storage import container


class Client(NamedTuple):
    """`client` is what `--truth` calls it, and `examples` the num-examples of its last reply."""

    client: str
    node: int
    rounds: int
    examples: int | None


def clients_of(given: AttackSettings) -> list[Client]:
    """Return those of the run that would be attacked."""
    folder, header = container.find(given.folder)
    if header.origin == "simulation":
        raise InputError(f"--list-clients is for an app's trace, and {folder} is a simulation's")
    run = choose_run(folder, given.run)
    turns = Counter(client for _, client in run.replies)
    examples = {client: reply.examples for (_, client), reply in sorted(run.replies.items())}
    named = enumerate(zip(run.names, run.nodes, strict=True))
    return [Client(name, node, turns[at], examples[at]) for at, (name, node) in named]
