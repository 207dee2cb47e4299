"""Graph files and patch files, in each of the places where Doppler keeps them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runtime.execution.expansion import SCHEMA, expand, require
from runtime.execution.patches import apply_patch
from topologies.documents import Table, merged, naming, read_document
from topologies.errors import SuperchipError

COMPLETE = "listsImpliedOps"


@dataclass(frozen=True)
class GraphFile:
    name: str
    document: Table
    """A bare graph, `{schema, session, execution}`, or a manifest with those under `inference`."""
    folder: Path | None = None
    """Where its WGSL files lie."""
    added: dict[str, Path] = field(default_factory=dict)
    """The folders of the kernels that a patch brought, by key."""
    inherited: Table = field(default_factory=dict)
    """The manifest's session, over which this file's is laid."""

    @property
    def is_manifest(self) -> bool:
        return "inference" in self.document

    @property
    def is_bare(self) -> bool:
        return self.document.keys().isdisjoint(("schema", "execution", "inference"))

    @property
    def is_complete(self) -> bool:
        """Whether what it does not list is left out, as in the graphs that we export."""
        return self.execution.get(COMPLETE) is True

    @property
    def execution(self) -> Table:
        execution: Table = self.document if self.is_bare else self._holder["execution"]
        return execution

    @property
    def session(self) -> Table:
        return merged(self.inherited, self._holder.get("session") or {}, resets=True)

    @property
    def depth(self) -> int | None:
        """The number of layers, if the file states it."""
        shape = self.document.get("architecture")
        layers = shape.get("numLayers") if isinstance(shape, dict) else None
        return layers if type(layers) is int else None

    @property
    def _holder(self) -> Table:
        holder: Table = self.document.get("inference", self.document)
        return holder

    def check(self) -> "GraphFile":
        holder = self._holder
        if not self.is_bare:
            place = "inference.schema" if self.is_manifest else "schema"
            known = isinstance(holder, dict) and holder.get("schema") == SCHEMA
            require(known, f"{self.name} is no execution graph: its {place}", f"is not {SCHEMA}")
            require(isinstance(holder.get("execution"), dict), self.name, "has no execution")
        session = holder.get("session")
        require(isinstance(session, dict | None), f"{self.name}: session", "must be an object")
        return self

    def patched(self, path: Path, depth: Callable[[], int]) -> "GraphFile":
        with naming(self.name):
            expand(self.execution)
        patch, session = read_patch(path)
        with naming(path):
            execution = apply_patch(self.execution, patch, depth)
        holder: Table = {"schema": SCHEMA} if self.is_bare else dict(self._holder)
        if session := merged(self.session, session, resets=True):
            holder["session"] = session
        holder["execution"] = execution
        document = self.document | {"inference": holder} if self.is_manifest else holder
        if self.is_bare and not session:
            document = execution
        new = execution["kernels"].keys() - self.execution["kernels"].keys()
        added = dict.fromkeys(new, path.parent)
        return GraphFile(f"{self.name} with {path}", document, self.folder, added)


def read_graph(path: Path) -> GraphFile:
    return GraphFile(str(path), read_document(path), path.parent).check()


def read_patch(path: Path) -> tuple[Table, Table]:
    """The patch, and the session fields that a runtime profile lays over the graph's."""
    document = read_document(path)
    if "runtime" not in document:
        return document, {}
    parts = runtime_parts(document)
    if not any(parts):
        raise SuperchipError(f"{path} has no runtime.inference.executionPatch or session.")
    for name, part in zip(("executionPatch", "session"), parts, strict=True):
        require(isinstance(part, dict), f"{path}: runtime.inference.{name}", "must be an object")
    return parts


def runtime_parts(profile: Table) -> tuple[Table, Table]:
    runtime = profile.get("runtime")
    inference = runtime.get("inference") if isinstance(runtime, dict) else None
    parts = inference if isinstance(inference, dict) else {}
    return parts.get("executionPatch") or {}, parts.get("session") or {}
