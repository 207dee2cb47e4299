"""Seeded tokens for a workload that has only lengths."""

import numpy as np

from emulator.workloads.traces import Trace


def random_prompts(trace: Trace, vocabulary: int, seed: int) -> list[list[int]]:
    """Prompts whose prefix ids begin alike get tokens that begin alike."""

    def tokens(count: int, *stream: int) -> list[int]:
        drawn: list[int] = (
            np.random.default_rng([seed, *stream]).integers(vocabulary, size=count).tolist()
        )
        return drawn

    lengths = trace.prompts.tolist()
    if not trace.prefix_ids:
        return [tokens(length, number, 1) for number, length in enumerate(lengths)]
    return [
        [token for block in ids for token in tokens(trace.tokens_per_id, block % 2**64, 2)][:length]
        for ids, length in zip(trace.prefix_ids, lengths, strict=True)
    ]
