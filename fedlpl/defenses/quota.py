"""The quota: each site trains on the same public numbers of each kind of record.

If records within a cell are drawn alike whatever a site's counts, then all that it sends is
independent of those counts. That is an assumption about the data, so it is no guarantee.
"""

from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from fedlpl.common.words import listed
from fedlpl.defenses.base import Hiding, Role
from fedlpl.defenses.layout import Layout
from fedlpl.defenses.plan import Plan
from fedlpl.defenses.selection import Selection

_USUAL_PART = 4  # of a typical site's records


class Quota(Hiding):
    """Each site trains on the same public number of records from each cell of label and secret.

    Attributes:
        hide: The columns or rules whose mix is hidden.
        records: The most that a site keeps. By default, a quarter of a typical site's.
    """

    role = Role.SELECTING

    records: Annotated[int, Field(ge=2, le=10**7)] | None = None

    def problems(self, plan: Plan) -> Iterator[str]:
        if plan.per_record:
            yield (
                "it hides a site's mix of training records, and nothing of a record that is sent "
                "alone; share gradients or updates, with another game than --game record"
            )

    def calibrated(self, plan: Plan) -> Self:
        typical = int(np.median(plan.sizes or [plan.min_rows]))
        return self.model_copy(update={"records": self.records or max(typical // _USUAL_PART, 2)})

    def selection(self, layout: Layout) -> Selection:
        """Each quota is rounded down, so that no site stays out for want of a very rare cell."""
        assert self.records, "it must be calibrated first"
        attributes = [layout.label, *(layout.secrets[name] for name in self.hide)]
        shape = tuple(attribute.values for attribute in attributes)
        public = np.ravel_multi_index([each.codes[layout.public] for each in attributes], shape)
        cells, counts = np.unique(public, return_counts=True)
        columns = tuple(layout.hidden(name).column for name in self.hide)
        return Selection(columns, shape, cells.repeat(self.records * counts // len(public)))

    def in_words(self) -> Iterator[str]:
        yield (
            "a probe keeps half of its records, and first trades any that it must to fill its "
            "quota, so one that would have none of a hidden value has half the usual share"
        )

    def assumptions(self) -> Iterator[str]:
        yield (
            f"a site's mix of {listed(self.hide, None)} and labels is hidden only if its "
            "people of each kind are like those at any other site. Where sites differ in "
            "something that goes with it, the mix still leaks, and our test sites cannot show "
            "that. Nothing else is hidden, and nothing is proved"
        )
