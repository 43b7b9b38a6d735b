"""Which of a study's settings cannot go together."""

import re
from collections.abc import Callable, Iterator

from fedlpl.attacks.registry import ATTACKS, own_attacker
from fedlpl.common.words import not_found
from fedlpl.config.study import Study
from fedlpl.core import Game
from fedlpl.errors import InputError
from fedlpl.games.probes import MIN_PROBES
from fedlpl.games.registry import GAMES
from fedlpl.models.network import LOSSES
from fedlpl.models.pretrained import is_pretrained
from fedlpl.preparation.secrets import game_spec, kind_of
from fedlpl.sharing.ways import SHARINGS, Sharing

_EVERY_ROUND = "no --clients-per-round and no --drop-out"
_A_SECRET = "a secret in --sensitive"
_AMONG_CLIENTS = "an attacker among the clients"


def conflicts(study: Study) -> Iterator[str]:
    """Say which settings cannot go together, each with its remedy."""
    game, sharing = kind_of(study), study.sharing
    named, own_client = f"--game {game_spec(study)}", study.own_client is not None
    full = study.sampled >= study.clients and not study.drop_out
    secret = study.sensitive not in ((), ("none",))

    def in_games(fits: Callable[[type[Game]], bool]) -> tuple[str, bool]:
        names = [name for name, each in GAMES.items() if each.usage and fits(each)]
        return f"--game {' or '.join(names)}", bool(game.usage) and fits(game)

    def taken(setting: str) -> tuple[str, bool]:
        return in_games(lambda each: setting in each.takes)

    def in_sharings(fits: Callable[[Sharing], object]) -> tuple[str, bool]:
        shares = dict.fromkeys(each.share for each in SHARINGS.values() if fits(each))
        return f"--share {' or '.join(shares)}", bool(fits(sharing))

    split = any(each.split for each in SHARINGS.values() if each.setting == study.setting)
    finds = ATTACKS[study.attacker].finds if study.attacker in ATTACKS else None
    try:
        finds = own.finds if (own := own_attacker(study.attacker)) else finds
    except InputError as error:
        yield from error.problems
    # What is asked, whether it is, what it needs, and whether that is so.
    needs: list[tuple[str, object, str, bool]] = [
        ("--span", study.span > 1, _EVERY_ROUND, full),
        ("--window", study.window, _EVERY_ROUND, full),
        (
            f"--clients-per-round {study.clients_per_round}",
            study.clients_per_round,
            "at least as many --clients",
            study.sampled <= study.clients,
        ),
        (
            _AMONG_CLIENTS,
            own_client,
            "--clients-per-round 2 or more",
            study.clients_per_round != 1 or study.clients == 1,
        ),
        (
            f"--share {study.share}",
            sharing.activations,
            "no --model linear",
            study.model != "linear",
        ),
        ("--lora", study.lora, "--model hf:NAME", is_pretrained(study.model)),
        ("--max-tokens", study.max_tokens, "--text COLUMN", study.text is not None),
        ("--ray-address", study.ray_address, "--engine ray", study.engine == "ray"),
        ("--local-steps", study.local_steps, *in_sharings(lambda each: each.local_steps)),
        ("--local-epochs", study.local_epochs, *in_sharings(lambda each: each.local_steps)),
        ("--local-epochs", study.local_epochs, "no --local-steps", not study.local_steps),
        ("--prox", study.prox, *in_sharings(lambda each: each.local_steps)),
        (
            f"--metric {study.metric}",
            study.metric,
            f"--objective {' or '.join(n for n, x in LOSSES.items() if study.metric in x.metrics)}",
            study.metric in LOSSES[study.objective].metrics,
        ),
        ("--reuse-model", study.reuse_model, "no --keep-local", not study.keep_local),
        ("--setting", study.setting, *in_sharings(lambda each: each.setting)),
        (f"--share {study.share}", sharing.activations, *in_games(lambda each: each.per_record)),
        (named, game.per_record, *in_sharings(lambda each: not each.local_steps)),
        (f"--attacker {study.attacker}", finds, *in_games(lambda each: each.asks == finds)),
        ("--witness search", study.witness == "search", *taken("witness")),
        ("--reuse-model", study.reuse_model, *taken("reuse_model")),
        ("--reuse-model", study.reuse_model, f"no --setting {study.setting}", not split),
        ("--reuse-model", study.reuse_model, "no --keep-trace", not study.keep_trace),
        ("--span", study.span > 1, *taken("span")),
        ("--span", study.span > 1, "no --window", study.window is None),
        ("--window", study.window, *taken("window")),
        ("--max-gain", study.max_gain is not None, _A_SECRET, secret),
        ("--max-run-gain", study.max_run_gain is not None, _A_SECRET, secret),
        ("--max-run-gain", study.max_run_gain is not None, "--probes above 0", study.probes > 0),
        ("--active", study.active, "a game on batches", not game.per_record),
        ("--active", study.active, _A_SECRET, secret),
        ("--observer participant", study.observer == "participant", *taken("observer")),
        (_AMONG_CLIENTS, own_client, "--clients 2 or more", study.clients > 1),
    ]
    asked_for = {each.asks for each in GAMES.values() if each.usage}
    attackers = ["stack", *(n for n, each in ATTACKS.items() if each.finds in asked_for - {n})]
    if study.attacker in ATTACKS and study.attacker not in attackers:
        yield f"--attacker: {not_found('attacker', study.attacker, attackers)}"
    if 0 < study.probes < MIN_PROBES:
        yield f"--probes is {study.probes}; a score needs {MIN_PROBES} or more, and 0 skips it"
    for asked, given, needed, met in needs:
        if given and not met:
            yield f"{asked} needs {needed}; change one of the two"


def parse_window(spec: str, rounds: int) -> range:
    """Return the rounds that `--window` names.

    >>> parse_window("100-200", 300)
    range(100, 201)
    """
    match = re.fullmatch(r"\s*(\d{1,9})\s*-\s*(\d{1,9})\s*", spec)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= rounds:
        raise InputError(f"--window is {spec!r}; write FIRST-LAST, within rounds 1 to {rounds}")
    return range(int(match[1]), int(match[2]) + 1)
