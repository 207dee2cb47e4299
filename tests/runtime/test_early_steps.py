"""A GPU starts a lone sequence's next step early. Right or wrong, the guess changes nothing."""

from dataclasses import replace

import numpy as np
import pytest

from parallelism.plan import Plan
from parallelism.sharding import shard
from runtime.providers.base import Chunk
from runtime.providers.webgpu.passes import BoundPass
from tests.support import MOE, compiled, run, tiny_graph, tokens_of


@pytest.fixture
def submissions(device, monkeypatch):
    """Makes the adapter pass for a GPU. Lists "asked" or "early" for each pass that is started."""
    monkeypatch.setattr(device, "target", replace(device.target, cpu=False))
    seen, start, start_early = [], BoundPass.start, BoundPass.start_early
    monkeypatch.setattr(BoundPass, "start", lambda *a: seen.append("asked") or start(*a))
    monkeypatch.setattr(
        BoundPass, "start_early", lambda *a: seen.append("early") or start_early(*a)
    )
    return seen


def test_every_step_of_a_lone_request_but_the_first_few_starts_early(tiny, submissions):
    options = {"tp": 2, "isl": 1, "osl": 40, "block_size": 1}
    early, plain = (run(tiny(**MOE), provider=name, **options) for name in ("wgpu", "numpy"))
    assert tokens_of(early) == tokens_of(plain)
    assert early.metrics == plain.metrics
    assert submissions == ["asked"] * 3 + ["early"] * 37


def test_what_happens_in_between_voids_the_guess(submissions):
    program, rng = shard(tiny_graph(**MOE), Plan(tp=2)), np.random.default_rng(0)
    kernels = [compiled(program, name) for name in ("wgpu", "numpy")]
    pages, other_pages = list(range(30)), list(range(29, -1, -1))
    entries = rng.normal(size=(120, 2, 1, 12)).astype(np.float32) * 3
    for kernel in kernels:
        for layer in range(2):
            kernel.write_cache(layer, pages, entries)
    token = 1
    for row, event in enumerate(["nothing", "token", "pages", "move", "write"] * 6):
        submissions.clear()
        chunk = Chunk([(token + (event == "token")) % 37], 40 + row, pages, goes_on=True)
        if event == "pages":
            chunk.pages = other_pages[:10] + pages[10:]
        for kernel in kernels:
            if event == "move":
                kernel.move_rows([(100, 3)])
            elif event == "write":
                kernel.write_cache(0, [0], entries[row : row + 4])
        early, plain = (kernel.execute([chunk]) for kernel in kernels)
        assert early.tokens.tolist() == plain.tokens.tolist()
        assert early.routes.tolist() == plain.routes.tolist()
        assert submissions == (["early"] if event == "nothing" and row else ["asked", "early"])
        token = int(plain.tokens[0])
