"""A table of ratios beside their targets."""

from typing import NamedTuple

HEADER = "| Workload | Ours, and the other | Ratio | Target | Result |\n|---|---|---|---|---|"


class Row(NamedTuple):
    workload: str
    figures: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        if self.at_least:
            target, met = f"at least {self.at_least}", self.ratio >= self.at_least
        else:
            target, met = f"at most {self.at_most}", self.ratio <= self.at_most
        cells = self.workload, self.figures, f"{self.ratio:.2f}", target, "met" if met else "missed"
        return f"| {' | '.join(cells)} |"
