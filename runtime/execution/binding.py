"""Binding an execution graph to a model. The model says what is computed; the graph, by what."""

from collections.abc import Sequence
from dataclasses import replace

from runtime.execution.edits import ADDABLE, LayerEdits, edit_block, removable, replaceable
from runtime.execution.expansion import PHASES, Item, expand, require
from runtime.execution.files import GraphFile
from runtime.execution.policies import check_policies, check_precisions
from runtime.execution.sources import resolve
from runtime.execution.steps import CORE, FFN, KNOWN, Step, steps_of
from runtime.graph.graph import OUTSIDE, Block, Graph
from runtime.graph.ops import UserKernel
from runtime.models.config import ModelConfig
from topologies.errors import SuperchipError, did_you_mean

Listing = dict[str, Item]
"""By step name, in written order."""


class Binding:
    """`original` is the graph before its patch: what it lists and `file` does not is removed."""

    def __init__(
        self, file: GraphFile, original: GraphFile, graph: Graph, config: ModelConfig
    ) -> None:
        self._file, self._config = file, config
        self._items, self._earlier = expand(file.execution), expand(original.execution)
        check_policies(file.execution)
        for item in self._items:
            if item.op not in KNOWN:
                hint = did_you_mean(item.op, KNOWN)
                raise SuperchipError(f"{item.place} has the unknown op {item.op}.{hint}")
        by_key = {item.key: item for item in self._items}
        self._kernels = {key: resolve(item, file) for key, item in by_key.items()}
        self._ran: dict[Item, list[int]] = {}

        outside = Block(graph.first.ops + graph.last.ops)
        blocks = [(OUTSIDE, outside), *(pair for pair in graph.unrolled() if pair[0] != OUTSIDE)]
        self._done: dict[object, tuple[LayerEdits, list[Item]]] = {}
        bound = ((layer, self._layer(layer, block)) for layer, block in blocks)
        self.edits = tuple((layer, edits) for layer, edits in bound if edits != LayerEdits())
        self._check_all_ran()

    def notes(self) -> list[str]:
        theirs = {i.kernel["kernel"] for i in self._items if self._kernels[i.key] == "doppler"}
        notes = []
        if theirs:
            names = ", ".join(sorted(theirs))
            notes.append(f"Our kernels stand in, by op, for Doppler's: {names}.")
        uses: dict[tuple[str, str, str], list[str]] = {}
        for item, layers in self._ran.items():
            use = (item.kernel["kernel"], item.op, _in(layers))
            uses.setdefault(use, []).append(item.section)
        for (name, op, where), sections in uses.items():
            phase = f", for {sections[0]} only" if sections in (["decode"], ["prefill"]) else ""
            notes.append(f"{name} is the wgpu kernel of {op}{where}{phase}.")
        return notes

    def _layer(self, layer: int, block: Block) -> LayerEdits:
        runs = [tuple(_run(self._items, layer, phase)) for phase in PHASES]
        earlier = {item.op for phase in PHASES for item in _run(self._earlier, layer, phase)}
        key = (id(block), *runs, frozenset(earlier))
        if key not in self._done:
            self._done[key] = self._bind(block, runs, earlier, _in([layer]))
        edits, users = self._done[key]
        for item in users:
            self._ran.setdefault(item, []).append(layer)
        return edits

    def _bind(
        self, block: Block, runs: list[tuple[Item, ...]], earlier: set[str], where: str
    ) -> tuple[LayerEdits, list[Item]]:
        """The layer's edits, and the items that bring a user's kernel to it."""
        listings = [_listing(run, phase, where) for run, phase in zip(runs, PHASES, strict=True)]
        decode, prefill = (self._structure(block, listing, earlier, where) for listing in listings)
        for name in sorted({*decode.removed, *decode.added} ^ {*prefill.removed, *prefill.added}):
            raise SuperchipError(
                f"{name}{where} is in only one of decode and prefill. A batch mixes both, so add "
                "or remove it in both: leave the patch's section out."
            )
        steps = steps_of(edit_block(block, self._config, decode))
        phases: dict[tuple[str, str], list[str]] = {}
        users: dict[Item, None] = {}
        for phase, run, listing in zip(PHASES, runs, listings, strict=True):
            check_precisions(run, self._file.session)
            _check_order(steps, listing)
            for name, item in listing.items():
                if name in steps and self._is_users(item, steps[name]):
                    phases.setdefault((name, item.key), []).append(phase)
                    users[item] = None
        kernels = tuple(
            (name, replace(kernel, phase=own[0] if len(own) == 1 else None))
            for (name, key), own in phases.items()
            if isinstance(kernel := self._kernels[key], UserKernel)
        )
        return replace(decode, kernels=kernels), list(users)

    def _structure(
        self, block: Block, listing: Listing, earlier: set[str], where: str
    ) -> LayerEdits:
        steps, complete = steps_of(block), self._file.is_complete
        removed = [
            name
            for name, step in steps.items()
            if name not in listing
            and (name in CORE or name in earlier or (complete and step.templates))
        ]
        for name in (name for name in removed if not removable(steps[name])):
            raise SuperchipError(
                f"The model has {name}{where}, and the graph does not. Only norms, rope_q, rope_k "
                "and residuals can be removed."
            )
        added = sorted(listing.keys() - steps.keys() - CORE)
        for name in (name for name in added if ADDABLE.get(name) not in steps):
            raise SuperchipError(
                f"{listing[name].place} has {name}{where}, and the model does not. Only "
                f"{' and '.join(ADDABLE)} can be added, after {' and '.join(ADDABLE.values())}."
            )
        return LayerEdits(tuple(removed), tuple(added))

    def _is_users(self, item: Item, step: Step) -> bool:
        """Refuses a kernel or weights that the step cannot have."""
        kernel, name = self._kernels[item.key], item.kernel["kernel"]
        if item.op != "ffn" and item.weights not in (None, step.weights):
            raise SuperchipError(
                f"{item.place} gives {item.op} the weights {item.weights}. The model decides "
                f"them: {step.weights or 'name none'}."
            )
        if kernel == "ours" and item.op != "ffn":
            own = " or ".join(step.templates)
            require(name in step.templates, item.place, f"gives {item.op} {name}; it takes {own}")
        if isinstance(kernel, UserKernel) and (item.op == "ffn" or not replaceable(step)):
            raise SuperchipError(
                f"{item.op} cannot take the kernel {name}. Projections, activations, residuals, "
                "RoPE, norms of a head or the stream, and grouped attention without sinks can."
            )
        return isinstance(kernel, UserKernel)

    def _check_all_ran(self) -> None:
        """A kernel that silently never ran would pass `verify`."""
        for item in self._items:
            if isinstance(self._kernels[item.key], UserKernel):
                ran = self._ran.get(item, [])
                idle = sorted(set(item.layers or ()) - set(ran))
                rule = f"has {item.kernel['kernel']} for {item.op}, which the model lacks"
                require(ran and not idle, item.place, rule + _in(idle[:8]))


def _run(items: Sequence[Item], layer: int, phase: str) -> list[Item]:
    """What a layer runs in a phase. A phase with no steps borrows the other's."""
    if layer == OUTSIDE:
        return [item for item in items if item.section not in PHASES]
    own = [item for item in items if item.section == phase]
    own = own or [item for item in items if item.section in PHASES]
    return [item for item in own if item.layers is None or layer in item.layers]


def _listing(run: Sequence[Item], phase: str, where: str) -> Listing:
    heads = [item.op for item in run if item.op in ("lm_head", "lm_head_prefill")]
    unused_head = len(set(heads)) > 1 and ("lm_head_prefill" if phase == "decode" else "lm_head")
    listing: Listing = {}
    for item in (item for item in run if item.op not in ("cast", unused_head)):
        for name in FFN if item.op == "ffn" else [item.op.removesuffix("_prefill")]:
            require(name not in listing, item.place, f"repeats {name}{where}, which runs once")
            listing[name] = item
    return listing


def _check_order(steps: dict[str, Step], listing: Listing) -> None:
    """The op names imply the dataflow, so another order would be ignored."""
    places = {name: index for index, name in enumerate(listing)}
    upstream: dict[str, set[str]] = {}
    for name, step in steps.items():
        needs = {need for value in step.inputs for need in upstream.get(value.name, ())}
        upstream |= {value.name: needs | {name} for value in step.results}
        if name == "attn_residual":
            needs.discard("post_attn_norm")  # Doppler lists a sandwich norm after its residual.
        for need in sorted(needs & places.keys()) if name in places else ():
            rule = f"puts {name} before {need}, whose result it needs"
            require(places[need] < places[name], listing[name].place, rule)


def _in(layers: list[int]) -> str:
    numbers = ", ".join(str(layer) for layer in layers if layer != OUTSIDE)
    return f" in layer{'s' * (len(layers) > 1)} {numbers}" if numbers else ""
