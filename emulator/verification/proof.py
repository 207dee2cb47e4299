"""Proving plans against the unsharded NumPy run."""

from contextlib import nullcontext

import numpy as np

from emulator.commands.common import inputs_of
from emulator.options import RunOptions
from emulator.options_host import host_budgets
from emulator.progress import reporter, silent
from emulator.setup import engine_of
from emulator.subject import model_of
from emulator.values.prompts import encode_prompts, prompt_texts
from emulator.values.sampling import Sampler
from emulator.values.sources import assets_of
from emulator.verification.comparison import compare
from emulator.verification.options import VerifyOptions
from emulator.verification.plans import plans_to_prove
from emulator.verification.reference import generate
from emulator.verification.rig import Sharding, Workbench
from emulator.verification.scope import PROOF
from emulator.verification.script import Case, seeded_cases
from reports.verification import Check, VerificationResult
from runtime.graph.ops import Op
from runtime.models.catalog import Model
from runtime.models.miniature import miniature
from runtime.providers.choice import open_provider
from runtime.weights.assets import Assets
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

LONGEST_PROMPT = 24
"""Past a miniature's window, and past a KV block."""
OUTPUTS = 4
MAX_TOKENS = 1_000_000
MAX_LOGITS = 500_000_000


def prove(options: VerifyOptions) -> VerificationResult:
    prompt_texts(options)  # for its refusals, before anything is downloaded
    real = model_of(options)
    provider = open_provider(options.provider, host_budgets(options))
    provider.shutdown()
    provider.check([op for op, _ in real.graph().ops(Op)])
    plans, unfit = plans_to_prove(options, real, sum(_lengths(options, real)))

    def requests(sharding: Sharding) -> int:
        """Two for each group, and enough for each expert to expect several tokens."""
        for_experts = real.config.experts // max(2 * real.config.top_k, 1)
        return max(2 * sharding.groups + 1, for_experts + 1, options.requests or 0)

    # A deep pipeline needs a deeper miniature, which has a reference of its own.
    by_depth: dict[int, list[Sharding]] = {}
    for sharding in plans:
        depth = miniature(real, sharding.stages).config.layers if options.miniature else 0
        by_depth.setdefault(depth, []).append(sharding)

    checks: dict[Sharding, Check] = {}
    progress, several = reporter.get(), len(plans) > 1
    for shardings in by_depth.values():
        model, assets = executed(options, real, shardings[0].stages)
        own, seeded = _cases(options, model, assets, max(map(requests, shardings)))
        bench = workbench(options, model, assets, options.provider or provider.name)
        sampler = Sampler(temperatures(options, len(own + seeded)), options.seed)
        with silent() if several else nullcontext():
            expected = generate(bench, own + seeded, sampler)
            for sharding in shardings:
                if several:
                    progress("Proving plans", len(checks), len(plans))
                cases = own + seeded[: requests(sharding)]
                checks[sharding] = compare(
                    bench, sharding, plans[sharding], cases, expected, options.tolerance
                )
    return VerificationResult(
        inputs={k: v for k, v in inputs_of(options).items() if k in PROOF} | {"mode": "functional"},
        model=real.name,
        chip=load_chip(options.chip).name,
        provider=provider.name,
        adapter=provider.adapter,
        basis=basis(options, "the unsharded NumPy run, over prefill and decode", options.tolerance),
        checks=[checks[sharding] for sharding in plans],
        plans_that_do_not_fit=unfit,
    )


def executed(options: RunOptions, real: Model, stages: int) -> tuple[Model, Assets]:
    model, assets = assets_of(options, real)
    return miniature(model, stages) if options.miniature else model, assets


def workbench(options: RunOptions, model: Model, assets: Assets, provider: str) -> Workbench:
    graph, page_size = model.graph(options.weights, options.kv), engine_of(options).block_size
    return Workbench(graph, assets.weights(), page_size, provider, host_budgets(options))


def temperatures(options: RunOptions, requests: int) -> list[float]:
    """Those that were given, in turn."""
    return [float(each) for each in np.resize(options.temperature, requests)]


def basis(options: RunOptions, judge: str, tolerance: float) -> str:
    compared = f"Logits and tokens against {judge}, within {tolerance:g} of the largest logit."
    if options.miniature:
        return (
            f"{compared} Values and times are those of a miniature with seeded weights, not the "
            "real model's; the fit was checked on the real shape."
        )
    return f"{compared} The weights are seeded." if options.random_weights else compared


def _lengths(options: VerifyOptions, model: Model) -> tuple[int, int]:
    """Of the longest seeded prompt, and of each output."""
    limit = options.max_model_len or model.config.max_length
    isl = options.isl or max(min(LONGEST_PROMPT, limit // 2), 1)
    return isl, options.osl or max(min(OUTPUTS, limit - isl), 1)


def _cases(
    options: VerifyOptions, model: Model, assets: Assets, count: int
) -> tuple[list[Case], list[Case]]:
    """The user's, and `count` seeded ones."""
    (isl, osl), vocabulary = _lengths(options, model), model.config.vocabulary
    prompts = encode_prompts(options, assets, vocabulary)
    if not all(prompts):
        raise SuperchipError("A --prompt has no tokens. Give some text.")
    longest, requests = max([isl, *map(len, prompts)]), count + len(prompts)
    if longest + osl > (limit := options.max_model_len or model.config.max_length):
        raise SuperchipError(
            f"{longest:,} tokens in and {osl:,} out are longer than --max-model-len, {limit:,}."
        )
    if requests * (isl + osl) > MAX_TOKENS or requests * osl * vocabulary > MAX_LOGITS:
        raise SuperchipError(
            f"{requests:,} requests of {isl:,} tokens in and {osl:,} out are past verify's limits "
            f"of {MAX_TOKENS:,} tokens and {MAX_LOGITS:,} logits. Lower --requests, --isl or --osl."
        )
    own = [Case(prompt + [0] * (osl - 1), len(prompt)) for prompt in prompts]
    return own, seeded_cases(count, isl, osl, vocabulary, options.seed)
