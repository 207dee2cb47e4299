"""The radix tree of a workload's prompts.

The workload is known ahead, so the tree is built once and has only the edges that two prompts
share. The rest of a prompt can never be hit, and the cache need only count its blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Edge:
    """Blocks `start` to `start + blocks` of every prompt whose path has this edge."""

    start: int
    blocks: int


def shared_paths(
    ids: Sequence[list[int]], prompts: Sequence[int], tokens_per_id: int, block_size: int
) -> list[tuple[Edge, ...]]:
    """Prompts whose `ids` begin alike share that prefix."""
    paths: list[tuple[Edge, ...]] = [()] * len(ids)
    firsts = [own[0] for own in ids if own]
    if len(set(firsts)) == len(firsts):
        return paths
    openings = Counter(firsts)
    sharers = [i for i, own in enumerate(ids) if own and openings[own[0]] > 1]
    pending: list[tuple[list[int], int, int, tuple[Edge, ...]]] = [(sharers, 0, 0, ())]
    while pending:
        members, depth, start, path = pending.pop()
        branches = defaultdict(list)
        for member in members:
            paths[member] = path
            if len(ids[member]) > depth:
                branches[ids[member][depth]].append(member)
        for branch in branches.values():
            if len(branch) == 1:
                continue
            # What the first and the last in dictionary order have in common, all have.
            lists = [ids[member] for member in branch]
            first, last, common = min(lists), max(lists), depth + 1
            while common < len(first) and first[common] == last[common]:
                common += 1
            stop = min(common * tokens_per_id, *(prompts[i] for i in branch)) // block_size
            longer = (*path, Edge(start, stop - start)) if stop > start else path
            pending.append((branch, common, max(start, stop), longer))
    return paths
