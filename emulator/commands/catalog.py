"""`superchip chips` and `superchip models`."""

from pathlib import Path

from emulator.serving.engines import ENGINES
from emulator.sizing import Sizer
from parallelism.footprint import cache_bytes, weight_bytes
from parallelism.plan import Legality
from reports.catalog import ChipList, ModelList, ModelSummary
from runtime.graph.graph import Block, Graph
from runtime.graph.tensors import Role
from runtime.models.catalog import built_in_shapes, find_model
from topologies.chip import Chip
from topologies.profiles import load_chip, profile_names

REQUEST_TOKENS = 1280
"""A plan fits if it has room for `simulate`'s default request."""


def chips(chip: str | Path | None = None) -> ChipList:
    """The built-in profiles, or one profile or chip file."""
    return ChipList(chips=[load_chip(name) for name in ([chip] if chip else profile_names())])


def models(model: str | Path | None = None, *, chip: str | Path = "gh200") -> ModelList:
    """The built-in shapes, or any one model, with the smallest plan that fits the chip's GPU."""
    shapes, hardware = built_in_shapes(), load_chip(chip)
    ids: dict[int, list[str]] = {}
    for name, shape in shapes.items():
        ids.setdefault(id(shape), []).append(name)
    listed = [[str(model)]] if model else list(ids.values())
    return ModelList(chip=hardware.name, models=[_summary(names, hardware) for names in listed])


def _summary(names: list[str], chip: Chip) -> ModelSummary:
    model = find_model(names[0])
    graph = model.graph()
    smallest = Sizer(graph, chip, ENGINES["vllm"]).smallest(REQUEST_TOKENS)
    weights = Graph(Block(()), graph.body, Block(())).weights()
    matrices = [(w, layers) for w, layers in weights if w.role not in (Role.GAIN, Role.BIAS)]
    return ModelSummary(
        name=model.name,
        also=names[1:],
        family=model.config.family,
        layers=graph.depth,
        parameters=graph.parameters(),
        active_parameters=graph.parameters(active=True),
        matrix_parameters=sum(w.elements(0) * layers for w, layers in matrices),
        matrix_bytes=round(sum(w.bytes * layers for w, layers in matrices)),
        weights=model.quantisation.experts.name,
        weights_bytes=weight_bytes(graph, 0),
        kv=model.quantisation.kv.name,
        kv_bytes_per_token=round(cache_bytes((graph,))[0].per_token),
        max_model_len=model.config.max_length,
        tp_sizes=Legality(graph).tp_sizes,
        smallest_plan=smallest.program.plan.flags() if smallest else None,
        smallest_plan_gpus=smallest.program.plan.gpus if smallest else None,
    )
