"""What a run's values come from: a checkpoint, seeded weights, or a miniature."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from emulator.options import RunOptions
from emulator.setup import DEGREES, Setup, set_up
from emulator.speculation.choice import draft_method, draft_model
from emulator.subject import model_of
from runtime.models.catalog import Model, find_model
from runtime.models.miniature import miniature
from runtime.weights.assets import Assets, RandomAssets, StoredAssets
from topologies.errors import SuperchipError


def assets_of(options: RunOptions, model: Model) -> tuple[Model, Assets]:
    """With the model as its files have it, if they are needed."""
    return _assets(options, model, partial(model_of, options, files=True))


def drafter_of(options: RunOptions, model: Model) -> tuple[Model, Assets] | tuple[None, None]:
    if draft_method(options.draft) != "model":
        return None, None
    fetch = partial(find_model, str(options.draft), files=True)
    return _assets(options, draft_model(options, model), fetch)


def in_miniature(
    options: RunOptions, real: Setup, drafter: Model | None
) -> tuple[Setup, Model | None]:
    """The plan that fits the real model, for its miniature and that of its drafter."""
    plans = {
        name: n for name, n in real.resolved.items() if name.removeprefix("prefill_") in DEGREES
    }
    small = miniature(real.model, max(pool.program.plan.pp for pool in real.deployment.pools))
    drafter = drafter and miniature(drafter)
    return set_up(replace(options, **plans), small, 1, drafter=drafter), drafter


def _assets(options: RunOptions, model: Model, fetch: Callable[[], Model]) -> tuple[Model, Assets]:
    if options.random_weights or options.miniature:
        shape = miniature(model) if options.miniature else model
        return model, RandomAssets(options.seed, shape.config.vocabulary)
    if model.quantisation.experts.bits < 16:
        raise SuperchipError(
            f"{model.name} is stored in {model.quantisation.experts.name}, and only bf16, f16 and "
            "f32 checkpoints execute. Use an unquantised one with --weights, or --random-weights "
            "or --miniature."
        )
    if model.folder is None:
        model = fetch()
    assert model.folder
    return model, StoredAssets(model.folder, model.hub_id, model.config.eos)
