"""The unsharded NumPy run, which judges all others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emulator.values.sampling import Sampler
from emulator.verification.rig import UNSHARDED, Workbench
from emulator.verification.script import Answer, Case, Ids, answers
from emulator.verification.ties import Follower


def on_numpy(bench: Workbench) -> Workbench:
    return replace(bench, provider="numpy", budgets=replace(bench.budgets, vram=None))


def generate(bench: Workbench, cases: Sequence[Case], sampler: Sampler) -> list[Answer]:
    """Answer the cases, and overwrite what follows each prompt with the model's own tokens."""
    played = []
    with on_numpy(bench).rig(UNSHARDED) as rig:
        for step in rig.steps(cases):
            played.append((step, outputs := rig.execute(step)))
            sampled = [(r, c) for r, c in zip(step.requests, step.chunks, strict=True) if c.outputs]
            for row, (request, chunk) in enumerate(sampled):
                tokens, position = cases[request].tokens, chunk.start + len(chunk.tokens)
                if position < len(tokens):
                    tokens[position] = sampler.choose(request, outputs, row, 0)
    return answers(played)


def follow(
    bench: Workbench, cases: Sequence[Case], routes: Sequence[Ids], tolerance: float
) -> tuple[list[Answer], int]:
    """The answers when near-ties between experts fall as in `routes`, and how many then fall
    the other way."""
    played, ties = [], 0
    with on_numpy(bench).rig(UNSHARDED) as rig:
        for step in rig.steps(cases):
            wanted = [
                routes[request][chunk.start :][: len(chunk.tokens)]
                for request, chunk in zip(step.requests, step.chunks, strict=True)
            ]
            subgraph = rig.kernel(step).subgraph
            follower = Follower(
                subgraph, bench.weights, step.chunks, np.concatenate(wanted), tolerance
            )
            played.append((step, rig.execute(step, follower)))
            ties += follower.ties
    return answers(played), ties
