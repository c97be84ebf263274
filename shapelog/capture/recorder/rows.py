"""What the recorder counts in: a row for each signature, and a site for each place in it."""

from dataclasses import dataclass, field, replace
from typing import Any

from shapelog.core.ops import user_costs_json
from shapelog.core.run import Entry, Origin, Place
from shapelog.core.signature import Signature


@dataclass(slots=True, eq=False)
class Row:
    """One signature in one phase, under one setting of TF32."""

    signature: Signature  # without outputs, until a call has returned
    phase: str
    has_outputs: bool = False
    is_logged: bool = True  # if not, it is only followed for the regions that it is part of
    tf32: bool | None = None
    launch: str | None = None  # as in `Entry`
    costs: str | None = None  # what a kernel's source tells, or the size of a collective's group
    sites: dict[Place, "Site"] = field(default_factory=dict)
    only_site: "Site | None" = None  # that of its first call, where places are not followed

    def entry(self) -> Entry:
        """Without any count."""
        costs = (user_costs_json(self.signature) or self.costs) if self.has_outputs else None
        return Entry(
            self.signature, self.phase, 0, user_costs=costs, tf32=self.tf32, launch=self.launch
        )

    def entry_of(self, origins: list[Origin]) -> Entry:
        """With the calls of these."""
        count = sum(origin.count for origin in origins)
        return replace(self.entry(), count=count, module=origins[0].module, origins=tuple(origins))


@dataclass(slots=True, eq=False)
class Site:
    """The calls of a row that one place makes."""

    row: Row
    place: Place
    calls: Any  # two integers: how many have started, and how many of those have returned

    @property
    def signature(self) -> Signature:
        return self.row.signature

    @property
    def phase(self) -> str:
        return self.row.phase

    def add(self, calls: int) -> None:
        self.calls[0] += calls
        self.calls[1] += calls
