"""A request and what becomes of it."""

from math import nan
from typing import TYPE_CHECKING

from emulator.serving.prefixes import Edge

if TYPE_CHECKING:
    from emulator.serving.group import Group


class Request:
    __slots__ = (
        "arrival",
        "cached",
        "computed",
        "failure",
        "fills_window",
        "finished",
        "first_token",
        "fixed_blocks",
        "generated",
        "group",
        "id",
        "last_token",
        "measured",
        "origin",
        "output",
        "path",
        "preemptions",
        "promised_blocks",
        "prompt",
        "source",
    )

    computed: int
    """While it is not decoding: the tokens whose keys and values are cached, or scheduled to be."""
    origin: int
    """While it is decoding: those tokens, less its micro-batch's step count."""
    fills_window: bool
    """While it is decoding: whether its context has reached the model's window."""
    last_token: float
    """When its last token came, while it is out of the batch."""
    fixed_blocks: int
    """The blocks that it holds beyond those for its tokens, less those that it shares."""
    promised_blocks: int
    group: "Group"

    def __init__(
        self,
        number: int,
        prompt: int,
        output: int,
        path: tuple[Edge, ...],
        measured: bool,
        arrival: float = nan,
    ) -> None:
        self.id = number
        self.prompt = prompt
        self.output = output
        self.path = path
        """The stretches of its prompt that other requests have too."""
        self.measured = measured
        self.generated = 0
        """Not kept up while it is decoding."""
        self.cached = 0
        """Prompt tokens that it found in the prefix cache."""
        self.preemptions = 0
        self.arrival = arrival
        self.first_token = self.finished = nan
        self.failure: str | None = None
        self.source: Request | None = None
        """Its twin in the prefill pool, until that one's cache has been fetched."""
