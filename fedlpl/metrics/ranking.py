"""Clients in the attacker's order."""

from collections.abc import Iterable, Sequence

from fedlpl.results.simulation import RankedClient, Ranking


def ranking(
    rule: str,
    population_share: float,
    clients: Sequence[int],
    shares: Iterable[float],
    scores: Iterable[float],
    label_scores: Iterable[float],
) -> Ranking:
    ranked = [
        RankedClient(client=client, share=share, score=ours, label_only_score=theirs)
        for client, share, ours, theirs in zip(clients, shares, scores, label_scores, strict=True)
    ]
    ranked.sort(key=lambda client: -client.score)
    return Ranking(property=rule, population_share=population_share, clients=ranked)
