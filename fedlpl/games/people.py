"""Counts the people behind a mean, and finds the group of them that fares worst."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedlpl.attacks.imputation import features_of
from fedlpl.attacks.knowledge import MessageKnowledge
from fedlpl.common.arrays import Bools, Floats, Ints
from fedlpl.data.dataset import is_numeric
from fedlpl.data.encoding import Category, Encoding
from fedlpl.federation.data import FederatedData
from fedlpl.metrics.counts import beyond_chance, share_interval
from fedlpl.metrics.judge import judge
from fedlpl.metrics.means import Tally, TrialLog
from fedlpl.metrics.membership import HEADLINE, thresholds, two_samples_differ
from fedlpl.results.benchmark import People, Score, WorstOff

_RARE = 0.01  # the share of rows under which a value is pooled with its column's other rare ones
_TAIL = 0.1
_MAX_TO_LEARN_OWNERS = 10_000  # records
_MIN_GROUP = 10  # people, in each half


def scores_of(log: TrialLog, data: FederatedData) -> list[Score]:
    """Return the log's means, each with the people behind it if its trials counted them."""

    def tallies(score: Score) -> list[Tally]:
        counting = () if log.void else log.trials
        return [trial.people[score.metric] for trial in counting if score.metric in trial.people]

    return [with_people(score, tallies(score), data) for score in log.scores()]


def with_people(score: Score, tallies: Sequence[Tally], data: FederatedData) -> Score:
    """Return the score with its people. It leaks if they are more than chance would give."""
    rows = np.array([row for each in tallies for row in each.rows], dtype=np.int64)
    if not len(rows):
        return score
    hit_rows = [row for each in tallies for row in each.hits]
    owners = data.units if data.people is None else data.people
    # A person is hit if any of their rows is, and then stands for that row.
    rows = rows[np.argsort(~np.isin(rows, hit_rows), kind="stable")]
    rows = rows[np.unique(owners[rows], return_index=True)[1]]
    hits = np.isin(rows, hit_rows)
    by_chance, excess = (score.baseline or 0.0) * len(rows), None
    if controls := [each.control for each in tallies if each.control]:
        by_chance, excess = beyond_chance(int(hits.sum()), controls)
    people = People(
        count=hits.sum(),
        among=len(rows),
        by_chance=by_chance,
        excess_interval=excess,
        worst_off=worst_off(data, rows, hits),
    )
    return judge(score.model_copy(update={"people": people}))


def worst_off(data: FederatedData, rows: Ints, hits: Bools) -> WorstOff | None:
    """Choose the group with the most hits on every other person, and score it on the rest."""
    chooses, best = np.arange(len(rows)) % 2 == 0, None
    least = hits[chooses].mean()
    for name, members in _groups(data, rows) if hits.any() else ():
        chosen, scored = hits[members & chooses], hits[members & ~chooses]
        if min(len(chosen), len(scored)) < _MIN_GROUP:
            continue
        # By its lower end, or a small group would win by luck.
        if (low := share_interval(chosen.sum(), len(chosen))[0]) > least:
            least, interval = low, share_interval(scored.sum(), len(scored))
            best = WorstOff(group=name, score=scored.mean(), interval=interval, people=len(scored))
    return best


def found_people(
    rows: Sequence[Ints], members: Sequence[Bools], scores: Sequence[Floats]
) -> Iterator[dict[str, Tally]]:
    """Yield, for each trial of membership, who is found at the headline's threshold."""
    limit = thresholds(scores, members, least=1).get(HEADLINE, np.inf)
    for own, inside, score in zip(rows, members, scores, strict=True):
        found = own[inside & (score > limit)]
        yield {HEADLINE: Tally(rows=own[inside].tolist(), hits=found.tolist())}


def unlike(
    data: FederatedData, known: MessageKnowledge, rows: Ints, members: Bools, clients: Ints
) -> str | None:
    """Say so if members and outsiders can be told apart with no message, at all or at a client."""
    if data.iid and data.dataset.person is None:  # they were dealt from one pack
        return None
    if not two_samples_differ(_described(data, known, rows), members, data.units[rows], clients):
        return None
    return (
        "the clients' records are unlike the held-out ones, so a test of who took part would "
        "also count telling the two kinds apart; bring records of the same population"
    )


def owners_of(
    data: FederatedData, known: MessageKnowledge, rows: Ints, rng: np.random.Generator
) -> Ints:
    """Return a client that might have held each of these outsiders.

    A simulation knows how it dealt its records. For an app, a model learns who holds which kind.
    """
    from sklearn.linear_model import LogisticRegression

    clients = np.repeat(np.arange(len(data.partitions)), [*map(len, data.partitions)])
    if not known.protocol.surrogate or len(np.unique(clients)) < 2:
        return data.likely_owners(rows, rng)
    some = rng.permutation(len(clients))[:_MAX_TO_LEARN_OWNERS]
    held = _described(data, known, np.concatenate(data.partitions)[some])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the search stopped early
        model = LogisticRegression().fit(held, clients[some])
    distinct, places = np.unique(rows, return_inverse=True)
    odds = model.predict_log_proba(_described(data, known, distinct))[places]
    owners: Ints = model.classes_[(odds + rng.gumbel(size=odds.shape)).argmax(axis=1)]
    return owners


def _described(data: FederatedData, known: MessageKnowledge, rows: Ints) -> Floats:
    labels = np.eye(data.classes)[data.labels.codes[rows]]
    return np.hstack([features_of(known, data.records.take(rows, known.device)), labels])


def outsiders_of(data: FederatedData, clients: Sequence[int], rows: Ints) -> Ints:
    """Return records like these clients' that are not among these `rows` of a message."""
    alike = data.iid and data.dataset.person is None
    held = np.concatenate([data.partitions[client] for client in clients])
    others = np.setdiff1d(data.split.training if alike else held, rows)
    # A pass over a client's records leaves it no others.
    return others if len(others) else data.split.held_out


def _groups(data: FederatedData, rows: Ints) -> Iterator[tuple[str, Bools]]:
    """Yield each group's name, and which of the rows are in it.

    A name holds a cell of the data only where a result may show those.
    """
    labels, own = data.labels.codes[rows], data.split.attacker
    for code in np.unique(labels):
        yield f"the label {data.labels.classes[code]}", labels == code
    for name, cells in _table(data).items():
        theirs, known = cells.iloc[rows], cells.iloc[own]
        if is_numeric(cells):
            low, high = known.quantile([_TAIL, 1 - _TAIL])
            yield f"a low {name}", (theirs < low).to_numpy()
            yield f"a high {name}", (theirs > high).to_numpy()
            continue
        shares = known.value_counts(normalize=True)
        common = shares.index[shares >= _RARE]
        yield f"a rare {name}", (~theirs.isin(common) & theirs.notna()).to_numpy()
        for value in common:
            said = f"{name}={value}" if data.shows_records else f"one value of {name}"
            yield said, (theirs == value).to_numpy()


def _table(data: FederatedData) -> pd.DataFrame:
    """Return every row's columns. An app's clients' rows are known only as the model's inputs."""
    table = data.dataset.table
    if len(table) == len(data.units):
        return table.drop(columns=[*data.task, data.dataset.person], errors="ignore")
    inputs, encoding = data.records.inputs.numpy(), data.encoding
    return pd.DataFrame(
        {
            column.name: pd.Categorical(
                np.array(column.categories, dtype=object)[block.argmax(axis=1)]
            )
            if isinstance(column, Category)
            else block[:, 0].astype(float)
            for column in (encoding.columns if isinstance(encoding, Encoding) else ())
            for block in [inputs[:, column.features]]
        }
    )
