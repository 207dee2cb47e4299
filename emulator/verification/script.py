"""The requests that a check plays, cut into steps, and what a sharding makes of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.providers.base import Chunk, Floats, Outputs
from topologies.units import ceil_div

STEP_TOKENS = 256
"""The most in a step. Locating a fault keeps every op's outputs for one step."""
SHORT_PROMPT = 6

Ids = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Case:
    """A request. Every sharding is fed the same tokens, whichever it would have chosen."""

    tokens: list[int]
    """The prompt and all outputs but the last."""
    prompt: int


@dataclass(frozen=True)
class Answer:
    tokens: Ids
    """The argmax for each output."""
    logits: Floats
    routes: Ids
    """[tokens, layers with experts, top k], each choice in ascending order."""


@dataclass(frozen=True)
class Step:
    requests: list[int]
    chunks: list[Chunk]
    decoding: bool


def seeded_cases(count: int, longest: int, outputs: int, vocabulary: int, seed: int) -> list[Case]:
    """Pairs of a longer and a shorter prompt. Only every eighth pair is as long as it may be,
    which keeps a rack's worth quick. The first request outlasts the others, and so has a step in
    which all groups but its own are idle."""
    cases = []
    for number in range(count):
        pair, shorter = divmod(number, 2)
        most = min(longest, SHORT_PROMPT) if pair % 8 else longest
        half = max(most // 2, 1)
        prompt = 1 + (pair + 2) % half if shorter else most - pair % half
        length = prompt + outputs - (number > 0)
        tokens = np.random.default_rng([seed, number]).integers(vocabulary, size=length)
        cases.append(Case(tokens.tolist(), prompt))
    return cases


def steps(cases: Sequence[Case], groups: tuple[int, int], page_size: int) -> Iterator[Step]:
    """Prompts in two chunks or more, then a token at a time. The `groups` that prefill, and
    those that decode, get requests two by two.

    A step reads its tokens only when it is asked for, so the caller can generate them.
    """
    edges = [0, *accumulate(ceil_div(len(case.tokens), page_size) for case in cases)]
    scattered = np.random.default_rng(0).permutation(edges[-1]).tolist()
    tables = [scattered[first:last] for first, last in pairwise(edges)]

    def chunk(request: int, start: int, stop: int) -> Chunk:
        case = cases[request]
        group, wanted = request // 2 % groups[start >= case.prompt], int(stop >= case.prompt)
        return Chunk(case.tokens[start:stop], start, tables[request], group, wanted)

    prompts = [
        [*range(0, case.prompt, min(ceil_div(2 * case.prompt, 3), STEP_TOKENS)), case.prompt]
        for case in cases
    ]
    outputs = [range(case.prompt, len(case.tokens) + 1) for case in cases]
    for decoding, cuts in ((False, prompts), (True, outputs)):
        for turn in range(max(map(len, cuts)) - 1):
            spans = {r: (own[turn], own[turn + 1]) for r, own in enumerate(cuts) if own[turn + 1 :]}
            for requests in _batches({r: stop - start for r, (start, stop) in spans.items()}):
                yield Step(requests, [chunk(r, *spans[r]) for r in requests], decoding)


def _batches(lengths: dict[int, int]) -> Iterator[list[int]]:
    batch: list[int] = []
    room = STEP_TOKENS
    for request, length in lengths.items():
        if length > room:
            yield batch
            batch, room = [], STEP_TOKENS
        batch.append(request)
        room -= length
    yield batch


def answers(played: Sequence[tuple[Step, Outputs]]) -> list[Answer]:
    """The steps' outputs, request by request."""
    chunks = [chunk for step, _ in played for chunk in step.chunks]
    requests = [request for step, _ in played for request in step.requests]
    row_owners = np.repeat(requests, [len(chunk.tokens) for chunk in chunks])
    owners = np.repeat(requests, [chunk.outputs for chunk in chunks])
    tokens = np.concatenate([outputs.tokens for _, outputs in played])
    logits = np.concatenate([out.logits for _, out in played if out.logits is not None])
    routes = np.sort(np.concatenate([outputs.routes for _, outputs in played]), axis=2)
    return [
        Answer(tokens[owners == r], logits[owners == r], routes[row_owners == r])
        for r in range(max(requests) + 1)
    ]
