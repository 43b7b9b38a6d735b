"""What an attack on an app rests on: whose view it is, and why finding nothing may mean nothing."""

from collections.abc import Iterator

from fedlpl.attacks.reconstruction.searches import Search
from fedlpl.common.words import listed
from fedlpl.config.attack import AttackSettings
from fedlpl.core import Game, Question, Truth
from fedlpl.federation.data import FederatedData
from fedlpl.games.messages import MAX_RECORDS
from fedlpl.metrics.judge import GOOD_AGREEMENT
from fedlpl.models.app_losses import NO_TARGETS, PositionLoss
from fedlpl.sources.app.data import Rows
from fedlpl.sources.app.gaps import uneven_arrays, unread_numbers
from fedlpl.sources.app.imitation import Imitation
from fedlpl.sources.app.model import AppModel
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import AppRun
from fedlpl_record.files import in_units

_MAX_LENGTH = 2.0  # of the real updates over the imitation's, or the other way round
_BY_CHANCE = 0.25  # how far an agreement may fall short of what is attainable
_MAX_NAMED = 3
VIEWS = {
    None: "The attacker is the server, which follows the protocol but studies each reply.",
    "mean": (
        "The attacker is the server, under secure aggregation. It sees each round's mean update "
        "and who took part, and no single client's update."
    ),
    "plain": (
        "This is NOT the server's view. The updates were recorded on the clients before secure "
        "aggregation masked them, so the result is what someone who gets past the masks would "
        "learn. For the server's view, wrap its strategy in Recording."
    ),
}


def assumptions(run: AppRun, model: AppModel, rounds: Rounds) -> Iterator[str]:
    """Say whose view it is, and what the attacker takes the replies and the rest of a model for."""
    yield VIEWS[run.secure]
    yield from model.assumptions()
    main, *more = rounds.channels
    if not main.holds_weights:
        form = "old weights minus new, or gradients" if main.factor > 0 else "new weights minus old"
        yield f"The replies are taken for {form}."
    if more:
        names = ", ".join(channel.name for channel in rounds.channels)
        yield (
            f"Each reply has several records of the model's shape ({names}). The attacker merges "
            "them, and trusts most the one that is most like a gradient."
        )


def on_properties(truth: Truth, probes: int) -> Iterator[str]:
    """Say what the secret is, and what an attacker on the clients' make-up has."""
    holder = "a client's records in one round hold" if truth.by_round else "a client holds"
    yield f"The secret is whether {holder} more of the property than the clients do together."
    yield (
        "The attacker knows the model and the encoding of its inputs. It trains shadow clients on "
        f"{len(truth.data.split.attacker):,} records of its own, which are taken to be no client's."
    )
    if truth.known:
        yield (
            "It is also told each client's task labels, and how labels and secrets go together at "
            "all clients. The label-only attacker makes the best guess from that alone; a leak is "
            "only what the updates add."
        )
    else:
        yield "It is told nothing of the clients' labels, so its guesses may rest on them."
    if probes:
        yield (
            f"{probes:,} probe clients with the same labels answer the recorded weights, and train "
            "as the shadows do. Half of them have the property in half their records, and the rest "
            "in none."
        )


def on_records(game: Game, data: FederatedData, imitation: Imitation) -> Iterator[str]:
    """Say what an attacker on labels, members or records has."""
    yield (
        "It knows the model, the encoding of its inputs, and how many records are behind a "
        f"message. It has {len(data.split.attacker):,} records of its own, as the blind "
        f"guesses do, and its shadows train by {imitation.description}."
    )
    if game.asks.startswith("members"):
        yield (
            "Non-members are records of --data that the attacker does not have. Where a client's "
            "records can be told from those without any message, the result is inconclusive."
        )


def obstacles(question: Question, data: FederatedData, rows: Rows, records: int) -> Iterator[str]:
    """Say why this cannot be asked of an app's messages of so many `records`."""
    game = question.game
    if game.asks == "absent values":  # weights that stand still speak for themselves
        return
    if game.asks.startswith("label") and isinstance(data.records.loss, PositionLoss):
        yield "it looks for one label a record, and this app has one for each pixel or token"
    if not len(data.split.training):
        yield "it is scored on the clients' records; add --truth"
    if game.asks not in ("labels", "label rates") and len(data.records) < len(data.units):
        yield (
            "it is scored on the clients' inputs, and --truth has none; pass --truth "
            "FILE.py:function, which returns them as --data does, with a column client"
        )
    if not game.asks.startswith("records"):
        return
    shape = rows.inputs.shape[1:]
    if rows.calling.fields:
        yield "it rebuilds one tensor, and the inputs are a dict"
    if len(shape) > 1 and (len(shape) != 3 or shape[0] not in (1, 3)):
        yield f"it rebuilds rows and images of 1 or 3 colors, and a record's shape is {list(shape)}"
    if isinstance(question.attack, Search) and not data.records.loss.predicts_labels:
        yield NO_TARGETS
    if records > MAX_RECORDS and not game.follows_training:
        yield (
            f"a message is about {records:,} records, over the limit of {MAX_RECORDS:,} to "
            "rebuild; try membership or rare-holder"
        )


def doubts(
    given: AttackSettings, run: AppRun, model: AppModel, rounds: Rounds, imitation: Imitation
) -> Iterator[str]:
    """Give each reason, with its remedy, why a real server might find what this attacker misses."""
    if run.gaps:
        yield (
            f"{', and '.join(run.gaps)}; attack a whole trace, with one reply a round from each "
            "client that was asked"
        )
    numbers, matter = unread_numbers(run.met)
    if matter:
        yield (
            f"the replies' metrics and configs hold {numbers}, which the attacker does not read; "
            "leave out what the server does not need, and send the rest as arrays"
        )
    remedy = advice(given, run, model, imitation)
    if not imitation.noisy and (
        imitation.attainable - _BY_CHANCE < imitation.agreement < GOOD_AGREEMENT
        and imitation.attainable < GOOD_AGREEMENT
    ):
        yield (
            f"the imitation cannot be checked: its agreement is {imitation.agreement:.2f}, but "
            f"the first updates have so little in common that a perfect one would reach only about "
            f"{imitation.attainable:.2f}; record more clients in the first round"
        )
    elif imitation.agreement < GOOD_AGREEMENT:
        yield f"the imitation is poor, with an agreement of {imitation.agreement:.2f}; {remedy}"
    elif not 1 / _MAX_LENGTH < (length := imitation.length) < _MAX_LENGTH:
        yield f"the imitation is poor: real updates are {length:.2g} times as long; {remedy}"
    if not imitation.of_predictions:
        yield (
            "the clients' loss is not one on the model's predictions, whose gradients the attacker "
            "looks for; only what it learns from the shadows of --train applies"
        )
    if model.doubt:
        yield model.doubt
    if rounds.others and not rounds.reads_others:
        how = "have --train return them" if given.train else "pass a --train that returns them"
        yield (
            f"the replies also hold {listed(list(rounds.others), _MAX_NAMED)}, which the attacker "
            f"cannot imitate and does not read; {how}, in that order"
        )
    if uneven := uneven_arrays(run.replies.values()):
        yield f"only some replies hold {uneven}, which the attacker may not read; send them in all"
    if opaque := max(reply.opaque for reply in run.replies.values()) * (run.secure is None):
        yield (
            f"a reply also holds up to {in_units(opaque)} of bytes that are no arrays, which the "
            "attacker does not read; send them as arrays"
        )
    if model.centers_unseen:
        yield (
            "the clients' own BatchNorm takes out each batch's mean, so that an update shows how "
            "mixed a client is, and hardly which kind is the commoner; more --data and more "
            "clients would help"
        )
    if run.secure == "mean" and (rounds.statistics or rounds.reads_others):
        yield (
            "in a sum the attacker reads the weights alone, and not BatchNorm's statistics or "
            "other arrays; keep those on the clients"
        )


def advice(given: AttackSettings, run: AppRun, model: AppModel, imitation: Imitation) -> str:
    """Say what might make the attack stronger, of what the user has not already done."""
    if run.secure == "mean":
        return (
            "the sums may hide single clients, most of all where the same ones always take part. "
            "To test the attacker itself, record with RecordingMod after secaggplus_mod"
        )
    if imitation.surrogate.noise and given.train:
        return (
            "the updates carry more than --train gives them, as added noise or another optimizer "
            "would; check that --train does all that a client does, its defense included"
        )
    if imitation.noisy:
        return (
            "the clients' noise may hide the property, or just blind this attacker. To tell which, "
            "record a run without it; more rounds would also give the attacker more to add up"
        )
    checks = ["check that --data is encoded as in the app, and that its inputs show the property"]
    if len(model.local) > 1 or model.unseen:
        checks.append("have --model build the layers that are never sent as the clients do")
    if not given.truth and not given.client_records:
        checks.append("if num-examples is not a client's records, give --client-records")
    if given.train:
        checks.append("check that --train does all that a client does, its defense included")
    elif given.recipe():
        checks.append(f"check {', '.join(given.recipe())}, or pass the app's training with --train")
    else:
        checks.append(
            "give the recipe with --optimizer and --local-epochs, or all of it with --train"
        )
    return "; ".join(checks)
