"""What a search is for."""

from dataclasses import dataclass

import numpy as np

from emulator.cost.roofline import Array, Numbers


@dataclass(frozen=True)
class Goal:
    isl: float
    """This and the next are means."""
    osl: float
    longest: int
    ttft: float
    """This and the next are limits in seconds, or infinite."""
    tpot: float
    percentile: float
    rate: float | None
    """Requests a second, if the fewest GPUs for that load are wanted."""
    concurrency: int | None
    """If it is held fixed."""

    @property
    def load_is_given(self) -> bool:
        """Then the number of replicas is searched, and otherwise the load."""
        return bool(self.rate or self.concurrency)

    @property
    def in_waves(self) -> bool:
        """A closed loop of requests that are all alike."""
        return not self.rate and self.isl + self.osl == self.longest

    def strain(self, ttft: Numbers, tpot: Numbers) -> Array:
        """At most 1 within the limits."""
        with np.errstate(invalid="ignore"):  # No limit is no strain, even on an infinite time.
            return np.fmax(ttft / self.ttft, tpot / self.tpot)
