"""The one error that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class SuperchipError(Exception):
    """Bad input or a plan that cannot work. The message names the cause and the way out."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error about a misspelt name, or nothing."""
    matches = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""
