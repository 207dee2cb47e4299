"""Which attention group of which replica gets a request."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from operator import attrgetter

from emulator.serving.group import Group
from emulator.serving.prefixes import Edge
from emulator.serving.request import Request

Router = Callable[[Request], Group]

_in_flight = attrgetter("in_flight")


def round_robin(groups: Sequence[Group]) -> Router:
    turns = cycle(groups)
    return lambda _: next(turns)


def least_loaded(groups: Sequence[Group]) -> Router:
    return lambda _: min(groups, key=_in_flight)


def cache_aware(groups: Sequence[Group]) -> Router:
    """To where the longest prefix was sent before, as far as the router remembers.

    A short match, such as a system prompt that all requests share, attracts nothing. Nor does a
    group that has far more to do than the idlest.
    """
    sent: defaultdict[Edge, dict[Group, None]] = defaultdict(dict)
    block_size = groups[0].cache.block_size

    def route(request: Request) -> Group:
        chosen = min(groups, key=_in_flight)
        tolerated = 1.5 * chosen.in_flight + 8
        for edge in reversed(request.path):
            if 4 * (edge.start + edge.blocks) * block_size < request.prompt:
                break
            holder = min(sent[edge], key=_in_flight, default=None)
            if holder and holder.in_flight <= tolerated:
                chosen = holder
                break
        for edge in request.path:
            sent[edge][chosen] = None
        return chosen

    return route


ROUTERS = {"round-robin": round_robin, "least-loaded": least_loaded, "cache-aware": cache_aware}
