"""What is needed to resume quantizing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bitfold.ptq.budget import Sensitivity
from bitfold.transform.planning import Outcome


@dataclasses.dataclass
class Journal:
    """The results of a run so far, by path. A run goes on from an earlier one's.

    Attributes:
      notes: Arrays that the source of statistics keeps, by name, to find its place again.
    """

    costs: dict[str, Sensitivity] = dataclasses.field(default_factory=dict)
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def record(self, costs: Mapping[str, Sensitivity], outcomes: Mapping[str, Outcome]) -> None:
        """Is called when all statistics that the source has given are dealt with."""
        self.costs |= costs
        self.outcomes |= outcomes
