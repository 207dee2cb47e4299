"""`superchip graph`: each function returns the JSON that its command prints."""

import logging
from functools import cache
from pathlib import Path

from runtime.execution.expansion import PHASES, expand
from runtime.execution.export import export
from runtime.execution.files import GraphFile, read_graph
from runtime.execution.policies import check_policies
from runtime.execution.sources import digest, read_source
from runtime.execution.steps import KNOWN
from runtime.models.catalog import find_model
from runtime.models.config import MAX_LAYERS
from topologies.documents import Table, naming, user_path
from topologies.errors import SuperchipError

log = logging.getLogger("superchip")


def expand_graph(
    file: str | Path, *, strict: bool = False, skip_digest_validation: bool = False
) -> list[Table]:
    """The steps of a graph or a manifest as one flat list.

    With `strict`, unknown ops and policies are errors, as they are for `run`.
    """
    graph = read_graph(user_path(file))
    with naming(file):
        items = expand(graph.execution, check_digests=not skip_digest_validation)
        unknown = ", ".join(sorted({item.op for item in items} - KNOWN))
        if strict:
            check_policies(graph.execution)
            if unknown:
                raise SuperchipError(f"These ops are unknown: {unknown}.")
    if unknown:
        log.warning("%s has ops that cannot run: %s.", file, unknown)
    return [item.record() for item in items]


def patch_graph(file: str | Path, patch: str | Path, *, layers: int | None = None) -> Table:
    """The file's contents, with the graph patched. `layers` is the model's number of layers."""
    if layers is not None and not 0 < layers <= MAX_LAYERS:
        raise SuperchipError(f"--layers must be 1 to {MAX_LAYERS:,}, not {layers}.")
    graph = read_graph(user_path(file))
    return graph.patched(user_path(patch), cache(lambda: layers or _depth(graph))).document


def export_graph(model: str | Path) -> Table:
    """A model's execution graph, with the digests of our WGSL templates."""
    found = find_model(model)
    return export(found.name, found.graph(), found.selection.session.written)


def kernel_digest(file: str | Path, *, entry: str = "main") -> str:
    """What pins a WGSL file in a graph."""
    return digest(read_source(user_path(file)), entry)


def _depth(graph: GraphFile) -> int:
    """The format cannot say "all other layers", so a split has to list them."""
    if graph.depth and graph.depth <= MAX_LAYERS:
        return graph.depth
    items = expand(graph.execution)
    for phase in PHASES:
        groups = {item.layers for item in items if item.section == phase and item.layers}
        listed = sorted(layer for group in groups for layer in group)
        if len(groups) > 1 and listed == list(range(len(listed))):
            log.warning("Taking the %d layers of the graph's groups. See --layers.", len(listed))
            return len(listed)
    log.warning("The graph does not say how many layers it has. --layers would shorten the result.")
    return MAX_LAYERS
