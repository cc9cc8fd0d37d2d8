"""What `check_loss` returns, and the wording of what it raises."""

import dataclasses
from typing import NamedTuple

# A loss is called exact only if rounding could hide no more than this.
EXACT = 0.01


class Line(NamedTuple):
    """One batch and its cut, and the relative error of the gradient."""

    name: str
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class LossCheck:
    """`tolerance` is the largest error that rounding could hide on the batch as it was given."""

    lines: tuple[Line, ...]
    tolerance: float
    notes: tuple[str, ...]
    doubts: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        return max(line.error for line in self.lines)

    def __repr__(self) -> str:
        is_exact = self.tolerance <= EXACT
        headline = (
            "The loss accumulates exactly." if is_exact else "No fault stood out of the rounding."
        )
        if self.doubts:
            headline = "Apart from that, no trial showed a fault."
        return "\n".join(
            [
                *self.doubts,
                f"{headline} Its gradient is the whole batch's to within:",
                *(f"  {line.error:.1e}  for {line.name}" for line in self.lines),
                f"Rounding could hide an error of up to {percent(self.tolerance)}.",
                *self.notes,
            ]
        )


class Cause(NamedTuple):
    """`title` is fixed for each kind of fault, so that it can be looked up in the manual."""

    title: str
    detail: str
    fix: str

    def error(self, finding: str) -> AssertionError:
        parts = finding, f"Cause: {self.title}. {self.detail}".strip(), f"Fix: {self.fix}"
        return AssertionError("\n".join(parts))


def nothing_shown(reason: str, fix: str) -> AssertionError:
    return Cause(reason, "", fix).error("Nothing was shown, for or against this loss.")


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
