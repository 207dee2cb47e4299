"""Patching an execution graph: `addKernels`, `set`, `remove` and `add`, in that order."""

from collections.abc import Callable, Iterator
from typing import Any

from runtime.execution.expansion import (
    PHASES,
    SECTIONS,
    check_step,
    expand,
    is_text,
    layer_list,
    require,
)
from topologies.documents import Table
from topologies.errors import SuperchipError, did_you_mean

FIELDS = {
    "addKernels": ("key", "kernel"),
    "set": ("op", "section", "layers", "kernelKey", "weights"),
    "remove": ("op", "section", "layers"),
    "add": ("step", "section", "layers", "insertBefore", "insertAfter"),
}
MAX_EDITS = 4096

Step = list[str]
Change = Callable[[Step], list[Step]]
"""From a step that matches to those that stand in its place."""


def apply_patch(execution: Table, patch: Table, depth: Callable[[], int]) -> Table:
    """A patched copy. `depth` is asked for the number of layers if an ungrouped step is split."""
    expand(execution)
    _only(patch, tuple(FIELDS), "The patch")
    result = execution | {"kernels": dict(execution["kernels"])}
    for place, edit in _edits(patch, "addKernels"):
        key = _text(edit, "key", place)
        require(key not in result["kernels"], f"{place}.key", f"is {key}, which already exists")
        require(isinstance(edit.get("kernel"), dict), f"{place}.kernel", "must be an object")
        result["kernels"][key] = edit["kernel"]
    for name, read in (("set", _set), ("remove", _remove), ("add", _add)):
        for place, edit in _edits(patch, name):
            op, change = read(edit, place)
            layers = None
            if edit.get("layers") is not None:
                layers = set(layer_list(edit["layers"], f"{place}.layers"))
            rewriter = _Rewriter(op, change, layers, depth)
            for section in _sections(edit, place):
                if result.get(section):
                    result[section] = [new for old in result[section] for new in rewriter(old)]
            rewriter.check(place)
    expand(result)
    return result


def _edits(patch: Table, name: str) -> Iterator[tuple[str, Table]]:
    edits = [] if patch.get(name) is None else patch[name]
    require(isinstance(edits, list), name, "must be a list")
    require(len(edits) <= MAX_EDITS, name, f"is over the limit of {MAX_EDITS:,} edits")
    for index, edit in enumerate(edits):
        place = f"{name}[{index}]"
        require(isinstance(edit, dict), place, "must be an object")
        _only(edit, FIELDS[name], place)
        yield place, edit


def _only(table: Table, known: tuple[str, ...], place: str) -> None:
    """A misspelt `layers` would otherwise edit every layer."""
    for name in table.keys() - known:
        hint = did_you_mean(name, known) or f" It may have {', '.join(known)}."
        raise SuperchipError(f"{place} has the unknown field {name}.{hint}")


def _text(edit: Table, name: str, place: str) -> str:
    require(is_text(edit.get(name)), f"{place}.{name}", "must not be blank")
    return str(edit[name]).strip()


def _set(edit: Table, place: str) -> tuple[str, Change]:
    op = _text(edit, "op", place)
    key, weights = (
        [] if edit.get(name) is None else [_text(edit, name, place)]
        for name in ("kernelKey", "weights")
    )
    require(key or weights, place, "needs a kernelKey or weights")
    return op, lambda step: [step[:1] + (key or step[1:2]) + (weights or step[2:])]


def _remove(edit: Table, place: str) -> tuple[str, Change]:
    return _text(edit, "op", place), lambda _: []


def _add(edit: Table, place: str) -> tuple[str, Change]:
    check_step(edit.get("step"), f"{place}.step")
    new = [part.strip() for part in edit["step"]]
    sides = [side for side in ("insertBefore", "insertAfter") if edit.get(side) is not None]
    require(len(sides) == 1, place, "needs exactly one of insertBefore and insertAfter")
    before = sides == ["insertBefore"]
    return _text(edit, sides[0], place), lambda step: [new, step] if before else [step, new]


def _sections(edit: Table, place: str) -> tuple[str, ...]:
    allowed: tuple[str, ...] = SECTIONS if edit.get("layers") is None else PHASES
    if edit.get("section") is None:
        return allowed
    named = tuple(s for s in allowed if s.lower() == str(edit["section"]).strip().lower())
    reason = "" if allowed is SECTIONS else ", as the edit has layers"
    require(named, f"{place}.section", f"must be one of {', '.join(allowed)}{reason}")
    return named


class _Rewriter:
    """Makes one change to each entry of a section, splitting those that have other layers too."""

    def __init__(
        self, op: str, change: Change, layers: set[int] | None, depth: Callable[[], int]
    ) -> None:
        self._op, self._change, self._layers, self._depth = op, change, layers, depth
        self._matched = False
        self._unmatched_layers = set(layers or ())

    def __call__(self, entry: Step | Table) -> list[Any]:
        steps = entry["steps"] if isinstance(entry, dict) else [entry]
        if not any(map(self._matches, steps)):
            return [entry]
        changed = [n for s in steps for n in (self._change(s) if self._matches(s) else [s])]
        if self._layers is None:
            self._matched = True
            return _group(entry, entry["layers"], changed) if isinstance(entry, dict) else changed

        group = entry if isinstance(entry, dict) else {}
        own = group["layers"] if group else range(self._depth())
        inside = [layer for layer in own if layer in self._layers]
        outside = [layer for layer in own if layer not in self._layers]
        self._matched |= bool(inside)
        self._unmatched_layers.difference_update(inside)
        return _group(group, inside, changed) + _group(group, outside, steps)

    def check(self, place: str) -> None:
        layers = ", ".join(map(str, sorted(self._unmatched_layers)[:8]))
        where = f" in layer {layers}" if layers else ""
        require(self._matched and not layers, place, f"matches no step {self._op}{where}")

    def _matches(self, step: Step) -> bool:
        return step[0].strip() == self._op


def _group(like: Table, layers: list[int], steps: list[Step]) -> list[Table]:
    return [like | {"layers": layers, "steps": steps}] if layers and steps else []
