"""The bounds that a run's proofs give on its people and sites, against its attacker."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from fedlpl.common.arrays import Ints
from fedlpl.defenses.proofs import FALSE_POSITIVES, Footprint, Privacy
from fedlpl.defenses.turn import State
from fedlpl.federation.base import Federation
from fedlpl.results.guarantees import OWN_CLIENT, Attacker, Guarantee, PrivacyQuestion, Unit

_MAX_VALUES_AT_ONCE = 2**22


class Bounds:
    """Every proved figure of a result comes from here. None means that no proof answers."""

    def __init__(self, federation: Federation, states: Sequence[State] = ()) -> None:
        self._data, self._schedule, plan = federation.data, federation.schedule, federation.plan
        if releases := federation.clients.releases:
            sent = 1 if plan.sharing.activations else plan.turns + max(map(len, releases.rows))
            plan = replace(plan, counted_releases=sent)
        self._plan = plan
        self._attacker: Attacker = (
            "participant" if federation.observer.name == "participant" else "server"
        )
        honest = [state for at, state in enumerate(states) if at != self._schedule.attacker]
        self.privacy = federation.protocol.defense.privacy(plan, honest)
        self.covers_releases = any("releases" in x.covers for x in self.privacy.guarantees)
        # In split learning, the encoder's gradients rebuild the very records whose activations go.
        if plan.sharing.split:
            self.privacy = Privacy((), self.privacy.unprotected)

    def of_messages(self, values: int, messages: int) -> float | None:
        """Return the bits that so many of one client's messages can add about what they hold."""
        return self.privacy.gain_bits(self._of_a_message, Footprint.of_messages(messages), values)

    def of_site(self, values: int = 2) -> float | None:
        """Return the bits that the whole run can add about a site, beyond what the others imply."""
        return self._of_run("site", values)

    def of_person(self, values: int = 2) -> float | None:
        """Return the same about one person's attribute or label, beyond their other cells."""
        return self._of_run("person", values) if self._speaks_of_people else None

    def membership(self, false_positives: float = FALSE_POSITIVES) -> float | None:
        """Return the most that a test for one person can find over the whole run."""
        if not (self.privacy.proofs and self._speaks_of_people):
            return None
        question, footprint = self._question("person"), self._footprints["person"]
        return self.privacy.power(question, footprint, false_positives)

    def reconstruction(self, blind: float = FALSE_POSITIVES) -> float | None:
        """Return how often a guess at one person's records can succeed, if so often blind."""
        if not (self.privacy.proofs and self._speaks_of_people):
            return None
        return self.privacy.success(self._question("person"), self._footprints["person"], blind)

    @property
    def site_footprint(self) -> Footprint:
        """How far the largest site reaches into the run."""
        return self._footprints["site"]

    @property
    def secrets_covered(self) -> str | None:
        """Those that `of_messages` holds for, in words."""
        proofs = [proof for proof in self.privacy.proofs if proof.answers(self._of_a_message)]
        one = Footprint.of_messages(1)
        return min(proofs, key=lambda x: x.curve(one).gain_bits(2)).secrets if proofs else None

    def guarantees(self) -> list[Guarantee]:
        """Return all that the result states."""
        also = self._data.exposed + (OWN_CLIENT,) * self._plan.dishonest
        return [x.model_copy(update={"public": (*x.public, *also)}) for x in self._guarantees()]

    def _guarantees(self) -> Iterator[Guarantee]:
        """Yield those of the defense, each followed by what is left of it for a person or site."""
        for proof in self.privacy.proofs:
            yield from proof.guarantees
            stated, plain = proof.guarantees[0], proof.curve(self._footprints["client"])
            for unit in ("person", "site"):
                if unit == stated.unit or not proof.answers(self._question(unit)):
                    continue
                if unit == "person" and not self._speaks_of_people:
                    continue
                epsilon = proof.curve(self._footprints[unit]).epsilon(stated.delta)
                if epsilon > plain.epsilon(stated.delta):
                    wider = {"unit": unit, "scope": "run", "neighbors": "replace"}
                    yield stated.model_copy(update=wider | {"epsilon": epsilon})

    @property
    def _speaks_of_people(self) -> bool:
        """Whether all that the attacker has of a person came through the defense."""
        data = self._data
        if self._plan.per_record:  # a record that is sent alone goes with its label
            return False
        if data.dataset.possible_people:  # the user has not said whether rows go together
            return False
        if data.people is not None:  # split by row, it holds some of their rows itself
            return np.array_equal(data.people, data.units)
        return data.people_sought  # or else a table's rows may or may not each be one

    @property
    def _of_a_message(self) -> PrivacyQuestion:
        if self._plan.per_record:
            return PrivacyQuestion("record", self._attacker, ("releases",))
        return PrivacyQuestion("message", self._attacker)

    def _question(self, about: Unit) -> PrivacyQuestion:
        return PrivacyQuestion(about, self._attacker, self._plan.traffic)

    def _of_run(self, about: Unit, values: int) -> float | None:
        if not self.privacy.proofs:
            return None
        return self.privacy.gain_bits(self._question(about), self._footprints[about], values)

    @cached_property
    def _footprints(self) -> dict[Unit, Footprint]:
        data, plan = self._data, self._plan
        people = [] if data.people is None else [data.people]
        return {
            "client": self._footprint([]),
            "person": replace(self._footprint(people), holdings=plan.holdings),
            "site": self._footprint(data.sites),
        }

    def _footprint(self, groupings: Sequence[Ints]) -> Footprint:
        """Return the largest of any one client, and of any group of rows that lies at several."""
        plan, schedule = self._plan, self._schedule
        messages, overlap = plan.releases, plan.turns
        released = plan.releases - plan.turns  # by each client, after the training
        honest = [c for c in range(plan.clients) if c != schedule.attacker]
        for codes in groupings:
            held = [np.unique(codes[schedule.partitions[client]]) for client in honest]
            clients = np.repeat(honest, [len(groups) for groups in held])
            shape = int(codes.max()) + 1, plan.clients
            lies_at = csr_array((np.ones(len(clients)), (np.concatenate(held), clients)), shape)
            spread = lies_at[np.flatnonzero(lies_at.sum(axis=1) > 1)]
            at_once = max(1, _MAX_VALUES_AT_ONCE // plan.rounds)
            for start in range(0, spread.shape[0], at_once):
                some = spread[start : start + at_once]
                each_round = some @ self._attendance
                sent = each_round.sum(axis=1) + released * some.sum(axis=1)
                messages = max(messages, int(sent.max()))
                overlap = max(overlap, int(each_round.power(2).sum(axis=1).max()))
        return Footprint(messages, overlap)

    @cached_property
    def _attendance(self) -> csr_array:
        """[client, round]: 1 where it sent a message."""
        plan, schedule = self._plan, self._schedule
        present = [schedule.present(number) for number in range(1, plan.rounds + 1)]
        rounds = np.repeat(np.arange(plan.rounds), [len(clients) for clients in present])
        clients = np.concatenate(present).astype(np.int64)
        return csr_array((np.ones(len(rounds)), (clients, rounds)), (plan.clients, plan.rounds))
