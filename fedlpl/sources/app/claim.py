"""Tests a recording against what its app claims to do. It can refute a claim, and prove none."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedlpl.common.arrays import Floats
from fedlpl.common.words import listed
from fedlpl.defenses.aggregation import DistributedDp, SharedNoise
from fedlpl.defenses.chain import Chain
from fedlpl.defenses.dp_sgd import DpSgd
from fedlpl.federation.base import Federation
from fedlpl.federation.bounds import Bounds
from fedlpl.metrics.noise import Residuals
from fedlpl.results.claims import Claim
from fedlpl.sources.app.declared import Declared
from fedlpl.sources.app.federation import Draws
from fedlpl.sources.app.gaps import NO_REPLY, uneven_arrays, unread_numbers
from fedlpl.sources.app.model import AppModel
from fedlpl.sources.app.rehearsal import Compared, Rehearsal
from fedlpl.sources.app.rounds import Rounds
from fedlpl.sources.app.run import AppRun

_ROUNDING = 0.9  # of the variance; an app's accountant may stop a little short of ours
_AFTER_STEPS = 0.4  # the same where steps train some noise away, which is only rehearsed
_ZEROS, _FEWEST_ZEROS = 0.05, 5  # rounding gives a few
_STANDARD_ERRORS = 4
_SAME_SCALE, _SAME_AFTER_STEPS = 0.05, 0.25
_KNOWN_SCALE = 0.05  # a standard error, over the scale
_MAX_NAMED = 3
_BY_SIZE = "; if num-examples is not a site's records, give --truth or --client-records"


@dataclass(frozen=True)
class ClaimTest:
    """A declared defense, with the recording that it is held to."""

    declared: Declared
    run: AppRun
    model: AppModel
    rounds: Rounds
    federation: Federation
    draws: Draws
    knows_sizes: bool  # from the user, and not from num-examples

    def result(self) -> Claim:
        """Return what the recording says of the claim."""
        declared, federation = self.declared, self.federation
        seed = federation.schedule.seed
        rehearsal = Rehearsal(declared, self.model, self.rounds, federation.data, seed)
        compared = list(rehearsal.compared(self.run, self.draws))
        residuals, unscaled = self._residuals(compared, rehearsal)
        against = [*self._broken_rules(), *_zeros(compared, rehearsal)]
        if not against and (lacking := residuals.contradiction()):
            by_size = isinstance(declared.mechanism, DpSgd) and not self.knows_sizes
            against.append(lacking + _BY_SIZE * (by_size and "; " not in lacking))
        doubts = [*self._uncovered(), *(unscaled or residuals.doubts())]
        claim = Claim(
            defense=declared.spec,
            verdict="contradicted" if against else "inconclusive" if doubts else "agrees",
            reasons=against or doubts,
            terms=declared.in_words(),
            assumptions=list(self._assumptions()),
        )
        if against or unscaled:
            return claim
        noise, low, high, _ = residuals.estimate
        return claim.model_copy(update={"noise": noise, "interval": (low, high)})

    def bounds(self) -> Bounds:
        """Return what is proved of a federation that does as declared."""
        protocol = replace(self.federation.protocol, defense=Chain((self.declared.mechanism,)))
        return Bounds(
            replace(self.federation.with_clients(protocol=protocol), plan=self.declared.plan)
        )

    def _residuals(
        self, compared: Sequence[Compared], rehearsal: Rehearsal
    ) -> tuple[Residuals, list[str]]:
        """Return them with the reason, if any, why the size of the declared noise is not known."""
        guess, bare, noise, deviation, last = map(
            np.array, zip(*(each.rehearsed for each in compared), strict=True)
        )
        units = deviation[:, None].astype(np.float32)
        sent, guess, bare = (
            np.stack([x.sent for x in compared]) / units,
            guess / units,
            bare / units,
        )
        scale, surely, unscaled = self._scale(sent, guess, bare)
        real, bare = sent / np.float32(scale) - guess, bare - guess
        least = floor = _ROUNDING * surely**2
        if self.declared.plan.steps > 1:
            parts = np.split(noise / units, rehearsal.cuts, axis=1)
            left = np.concatenate(
                [np.full(x.shape[1], np.sqrt(np.square(x).mean())) for x in parts]
            )
            left = left.clip(float((last / deviation).min()), 1).astype(np.float32)
            real, bare, least = (
                real / left,
                bare / left,
                least * float((last / deviation).min()) ** 2,
            )
            floor = max(least, _AFTER_STEPS * surely**2)
        senders, numbers = [x.sender for x in compared], [x.number for x in compared]
        return Residuals(real, bare, rehearsal.shapes, senders, numbers, floor, least), unscaled

    def _scale(self, sent: Floats, guess: Floats, bare: Floats) -> tuple[float, float, list[str]]:
        """Return how many times ours the messages are, the share of that which is sure, and doubts.

        DP-SGD's noise counts against the gradients beside it, whatever rate multiplies both.
        """
        declared = self.declared
        if not isinstance(declared.mechanism, DpSgd):
            return 1.0, 1.0, []
        if not self.knows_sizes and max(declared.sizes.values()) == 1:
            return 1.0, 0.0, ["the sites' sizes are not known; give --truth or --client-records"]
        # Against `bare`, since the guess's own errors would shrink a plain regression.
        common = float(np.sum(bare * guess, dtype=np.float64)) or math.inf
        fitted = float(np.sum(sent * guess, dtype=np.float64)) / common
        scatter = np.sum((sent - fitted * bare) * guess, axis=1, dtype=np.float64)
        by_weights = (
            np.square(sent - fitted * bare).mean() * np.square(guess, dtype=np.float64).sum()
        )
        error = math.sqrt(max(np.square(scatter).sum(), by_weights)) / abs(common)
        several, margin = declared.plan.steps > 1, _STANDARD_ERRORS * error
        as_told = abs(fitted - 1) <= margin + (_SAME_AFTER_STEPS if several else _SAME_SCALE)
        if declared.rate and as_told:
            return 1.0, 1.0, []
        surely = min(max(abs(fitted) - margin, 0.0) * (1 - _SAME_SCALE), 1.0)
        if not several and error < _KNOWN_SCALE * abs(fitted):
            scale = 1.0 if as_told else fitted
            return scale, surely / abs(scale), []
        if declared.rate:
            doubt = (
                f"the messages hold {fitted:.2g} times the gradients that the claim gives; check "
                "its clip, and the flags that say how the clients train"
            )
        else:
            doubt = (
                "the messages do not show what their gradients were multiplied by; give the "
                "clients' --learning-rate, which is 1 if they send gradients"
            )
        return 1.0, surely, [doubt]

    def _broken_rules(self) -> Iterator[str]:
        mechanism, run, plan = self.declared.mechanism, self.run, self.declared.plan
        if not isinstance(mechanism, SharedNoise):
            return
        rules, present = mechanism.turn_rules(), Counter(number for number, _ in run.replies)
        if run.secure is None:
            yield (
                "the server gets each site's own message, which has only a part of the noise; use "
                "secure aggregation, and record the server"
            )
        if few := [f"round {n}" for n, count in present.items() if count < rules.fewest]:
            yield (
                f"the noise is sized for {rules.fewest:,} sites, and fewer were summed in "
                f"{listed(few, _MAX_NAMED)}; abandon such rounds"
            )
        if plan.turns > rules.most:
            yield f"the noise is sized for {rules.most:,} turns, and a site took {plan.turns:,}"
        weights = {reply.examples for reply in run.replies.values()}
        if isinstance(mechanism, DistributedDp) and run.secure and len(weights) > 1:
            yield (
                "sites count in the sum by their sizes, so a large one moves it by more than the "
                "noise is sized for; have all give the same num-examples"
            )

    def _uncovered(self) -> Iterator[str]:
        """Say what the server had that the test or the claim does not cover."""
        run, rounds = self.run, self.rounds
        if run.secure == "plain" and isinstance(self.declared.mechanism, SharedNoise):
            yield "the claim is about sums, and this trace has their parts; record the server"
        # The server's own trace shows that it got nothing from those who dropped out.
        at_the_server = all(file.is_servers for file in run.files)
        if gaps := [x for x in run.gaps if not (at_the_server and x.startswith(NO_REPLY))]:
            yield f"{', and '.join(gaps)}, so the run cannot be accounted for; record all of it"
        beside = [unread_numbers(run.met)[0], uneven_arrays(run.replies.values())]
        beside += [*rounds.statistics, *rounds.others, *(x.name for x in rounds.channels[1:])]
        if run.secure is None and any(reply.opaque for reply in run.replies.values()):
            beside.append("bytes that are no arrays")
        if beside := [*filter(None, beside)]:
            yield (
                f"the replies also hold {listed(beside, _MAX_NAMED)}, which the claim's noise does "
                "not cover; leave that out of them"
            )
        if self.model.local[0] and isinstance(self.declared.mechanism, DpSgd):
            yield "the clients keep layers, whose training a recording cannot show; send them all"

    def _assumptions(self) -> Iterator[str]:
        mechanism = self.declared.mechanism
        if isinstance(mechanism, DpSgd):
            yield (
                f"The app clips each record's gradient to a length of {mechanism.clip:g}, and "
                "draws its batches at random as declared."
            )
            yield "Each person has one record, at one site."
        else:
            yield f"The app clips each whole message to a length of {mechanism.clip:g}."
            yield "Each site is one client, and each person is at one site."
        yield "The noise is Gaussian, and nobody can guess its seed."
        if self.run.secure == "mean":
            yield "Each site adds its own part of the noise, and the secure sum shows nothing else."
        yield "The server gets nothing but these rounds: no evaluation, and no other run."


def _zeros(compared: Sequence[Compared], rehearsal: Rehearsal) -> Iterator[str]:
    zeros = np.split(np.stack([each.sent for each in compared]) == 0, rehearsal.cuts, axis=1)
    many = {
        name: own.mean()
        for name, own in zip(rehearsal.shapes, zeros, strict=True)
        if own.mean() > _ZEROS and own.sum() >= _FEWEST_ZEROS
    }
    if many:
        name = max(many, key=many.__getitem__)
        yield (
            f"{many[name]:.0%} of the updates to the tensor {name} are exactly zero, which noise "
            "never leaves; a filter or a cut-off is no noise"
        )
