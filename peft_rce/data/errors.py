"""Data errors, and counts of the rows that were dropped or truncated."""

from collections import Counter
from dataclasses import dataclass, field


class DataError(ValueError):
    """The data cannot be used. The message names the location and the cause."""


@dataclass
class ReasonCounter:
    """Rows counted by reason, with the origin of the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    first_origins: dict[str, str] = field(default_factory=dict)

    def add_row(self, reason: str, origin: str) -> None:
        self.counts[reason] += 1
        self.first_origins.setdefault(reason, origin)

    def lines(self) -> list[str]:
        """Return one message for each reason."""
        return [
            f"{count} {'row' if count == 1 else 'rows'} {reason} (first: {self.first_origins[reason]})"
            for reason, count in self.counts.items()
        ]
