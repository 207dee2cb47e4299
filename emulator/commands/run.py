"""`superchip run`."""

import logging
from dataclasses import replace
from functools import partial
from time import perf_counter

from emulator.commands import common
from emulator.options import RunOptions
from emulator.options_host import host_budgets
from emulator.progress import reporter
from emulator.results.host import host_use
from emulator.results.record import build_result
from emulator.serving.service import Deployment, Service
from emulator.setup import set_up
from emulator.speculation.drafters import ModelDrafter, NgramDrafter
from emulator.subject import model_of
from emulator.values.prompts import encode_prompts, prompt_texts
from emulator.values.sampling import Observer, Sampler
from emulator.values.session import Drafts, RouteObserver, ValueSession
from emulator.values.sources import assets_of, drafter_of, in_miniature
from emulator.workloads.prompts import random_prompts
from emulator.workloads.workload import Defaults, Workload, build_workload
from parallelism.execution import compile_program
from parallelism.sharding import Program
from reports.records import Output, ProviderRecord, RunResult
from reports.terminal import counted
from runtime.graph.ops import Op
from runtime.models.catalog import Model
from runtime.models.miniature import miniature
from runtime.providers.base import Kernel
from runtime.providers.choice import open_provider
from runtime.providers.contract import Provider
from runtime.weights.assets import Assets
from runtime.weights.source import WeightSource
from topologies.errors import SuperchipError
from topologies.units import MS

MAX_RUN_TOKENS = 50_000_000

log = logging.getLogger("superchip")


@common.takes(RunOptions)
def run(options: RunOptions) -> RunResult:
    """Generate real tokens on the emulated cluster, and time them."""
    common.check_outputs(options)
    result = generation(options)
    common.write_outputs(options, result)
    return result


def generation(
    options: RunOptions,
    observe: Observer | None = None,
    observe_routes: RouteObserver | None = None,
) -> RunResult:
    started, texts, budgets = perf_counter(), prompt_texts(options), host_budgets(options)
    provider = open_provider(options.provider, budgets, optimization=options.optimization)
    try:
        return _generate(options, texts, provider, started, observe, observe_routes)
    finally:
        provider.shutdown()


def _generate(
    options: RunOptions,
    texts: list[str],
    provider: Provider,
    started: float,
    observe: Observer | None,
    observe_routes: RouteObserver | None,
) -> RunResult:
    progress = reporter.get()
    # A built-in shape lets a bad plan be refused without the network.
    model = model_of(options)
    workload = build_workload(options, _defaults(model), [1] * len(texts))
    temperatures = _temperatures(options, len(workload.trace.prompts))
    provider.check([op for op, _ in model.graph().ops(Op)])
    set_up(replace(options, kv_cache_tokens=None), model, workload.longest)

    model, assets = assets_of(options, model)
    prompts, workload = _prompts(options, texts, model, assets, workload)
    drafter, draft_assets = drafter_of(options, model)
    setup = set_up(options, model, workload.longest, drafter=drafter)
    if not options.trace:
        _check_servable(setup.deployment, workload)
    if options.miniature:
        setup, drafter = in_miniature(options, setup, drafter)
    deployment = setup.deployment
    if options.weights or options.kv or model.quantisation.experts.bits < 16:
        log.warning("Weight and KV formats change simulated time and memory, never the values.")

    def load(program: Program, weights: WeightSource) -> Kernel:
        loading = partial(progress, f"Loading on {provider.adapter}")
        return compile_program(program, provider, weights, deployment.engine.block_size, loading)

    weights = assets.weights()
    kernels = [(pool, load(pool.program, weights)) for pool in deployment.pools]
    drafts = draft_kernel = None
    if shape := deployment.decode.speculation:
        drafts = Drafts(NgramDrafter(shape.paths), shape.depth)
        if shape.program and drafter and draft_assets:
            common_tokens = min(m.config.vocabulary for m in (setup.model, drafter))
            draft_kernel = load(shape.program, draft_assets.weights())
            drafts.drafter = ModelDrafter(draft_kernel, shape.paths, common_tokens)
    load_seconds = perf_counter() - started
    total = int(workload.trace.prompts.sum() + workload.trace.outputs.sum()) - len(prompts)
    session = ValueSession(
        kernels,
        prompts,
        Sampler(temperatures, options.seed, observe),
        frozenset() if options.ignore_eos else assets.end_tokens(),
        lambda done: progress("Generating", min(done, total), total),
        drafts,
        observe_routes,
    )
    service = Service(deployment, workload, session=session)
    service.run()
    # The store is NumPy's if the model fell to that.
    host = host_use(kernels[0][1].allocator.store, kernels, draft_kernel)
    statistics = provider.statistics()

    outputs = [
        Output(
            prompt=texts[number] if texts else None,
            prompt_token_ids=prompt,
            token_ids=tokens[len(prompt) :],
            text=assets.tokenizer.decode(tokens[len(prompt) :]),
        )
        for number, (prompt, tokens) in enumerate(zip(prompts, session.tokens, strict=True))
    ]
    record = ProviderRecord(
        name=provider.name,
        adapter=provider.adapter,
        load_time_ms=load_seconds / MS,
        decode_tokens_per_s=session.decode_speed,
        fallbacks=list(statistics.fallbacks),
        kernel_cache_hits=statistics.kernel_cache.hits,
        kernel_cache_misses=statistics.kernel_cache.misses,
    )
    return build_result(
        *(RunResult, options, setup, workload, service, perf_counter() - started, host),
        outputs=outputs,
        provider=record,
        speculation=drafts and drafts.record(),
    )


def _temperatures(options: RunOptions, requests: int) -> list[float]:
    given = options.temperature if isinstance(options.temperature, list) else [options.temperature]
    if len(given) not in (1, requests):
        raise SuperchipError(
            f"There are {len(given)} values of --temperature and {counted(requests, 'request')}. "
            "Give one for all, or one for each."
        )
    return given * (requests // len(given))


def _defaults(model: Model) -> Defaults:
    half = max(model.config.max_length // 2, 1)
    return Defaults(isl=min(128, half), osl=min(64, half), concurrency=None)


def _prompts(
    options: RunOptions, texts: list[str], model: Model, assets: Assets, workload: Workload
) -> tuple[list[list[int]], Workload]:
    """The prompts' tokens, and the workload that has them."""
    vocabulary = (miniature(model) if options.miniature else model).config.vocabulary
    if not texts:
        if (tokens := workload.trace.prompts.sum()) > MAX_RUN_TOKENS:
            raise SuperchipError(
                f"{tokens:,} prompt tokens are past run's limit of {MAX_RUN_TOKENS:,}. "
                "Use `superchip simulate`."
            )
        return random_prompts(workload.trace, vocabulary, options.seed), workload

    prompts = encode_prompts(options, assets, vocabulary)
    workload = build_workload(options, _defaults(model), [len(prompt) for prompt in prompts])
    trace = replace(workload.trace, prefix_ids=prompts, tokens_per_id=1)
    return prompts, replace(workload, trace=trace)


def _check_servable(deployment: Deployment, workload: Workload) -> None:
    lengths = zip(workload.trace.prompts.tolist(), workload.trace.outputs.tolist(), strict=True)
    for number, (prompt, output) in enumerate(lengths, 1):
        if obstacle := deployment.obstacle(prompt, output):
            raise SuperchipError(
                f"Request {number}, with {prompt:,} tokens in and {output:,} out, {obstacle}."
            )
