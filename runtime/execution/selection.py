"""From a model and its graph and patch files to all that they decide."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from runtime.execution.binding import Binding
from runtime.execution.edits import Edits, LayerEdits
from runtime.execution.expansion import expand
from runtime.execution.export import export
from runtime.execution.files import GraphFile, read_graph
from runtime.execution.session import Session
from runtime.graph.graph import Graph
from runtime.models.config import ModelConfig
from topologies.documents import naming, user_path


@dataclass(frozen=True)
class Selection:
    edits: Edits = field(default_factory=Edits)
    session: Session = field(default_factory=lambda: Session({}), compare=False)
    notes: tuple[str, ...] = ()
    """For the user, once."""


def select(
    name: str,
    model: Graph,
    config: ModelConfig,
    own: GraphFile | None,
    graph: str | Path | None,
    patch: str | Path | None,
) -> Selection:
    """`own` is the model's manifest. A model without one has the graph that it would export."""
    if graph:
        original = read_graph(user_path(graph))
        original = replace(original, inherited=own.session if own else {})
    else:
        original = own or GraphFile(f"The graph of {name}", export(name, model))
    file = original.patched(user_path(patch), lambda: model.depth) if patch else original

    with naming(file.name):
        session = Session(file.session)
        layers: tuple[tuple[int, LayerEdits], ...]
        if file.execution.get("inlineKernelPath") is False:
            expand(file.execution)
            layers, notes = (), ["inlineKernelPath is false, so the graph selects nothing."]
        else:
            binding = Binding(file, original, model, config)
            layers, notes = binding.edits, binding.notes()
    if session.unused:
        notes.append(f"Session fields kept but unused: {', '.join(session.unused)}.")
    return Selection(Edits(layers, session.waits_in_prefill), session, tuple(notes))
