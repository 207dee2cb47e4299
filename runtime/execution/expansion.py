"""Checking an execution graph, and flattening it into one list of steps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from topologies.documents import Table
from topologies.errors import SuperchipError, did_you_mean

SCHEMA = "doppler.execution/v1"
PHASES = ("decode", "prefill")
SECTIONS = ("preLayer", *PHASES, "postLayer")
PRECISIONS = ("activationDtype", "kvDtype", "inputDtype", "outputDtype")


@dataclass(frozen=True)
class Item:
    """A step, with its kernel and the layers that run it."""

    op: str
    key: str
    kernel: Table = field(hash=False)
    weights: str | None
    layers: tuple[int, ...] | None = field(hash=False)
    """None for all."""
    section: str
    place: str

    def dtype(self, name: str) -> str | None:
        """One of the kernel's declared precisions."""
        declared = (self.kernel.get("precision") or {}).get(name)
        return None if declared is None else str(declared).strip().lower()

    def record(self) -> Table:
        """As Doppler writes it."""
        kernel, layered = self.kernel, self.section in PHASES
        record: Table = {"op": self.op, "src": "state", "dst": "state"}
        record |= {name: kernel.get(name) for name in ("kernel", "entry", "digest")}
        more: Table = {"weights": self.weights, "constants": kernel.get("constants")}
        if (precision := kernel.get("precision")) is not None:
            more["precision"] = precision
        if self.op == "cast":
            more |= {"fromDtype": self.dtype("inputDtype"), "toDtype": self.dtype("outputDtype")}
        more["layers"] = "all" if self.layers is None else list(self.layers)
        more["phase"] = self.section if layered else "both"
        return record | more | {"section": "layer" if layered else self.section}


def expand(execution: Any, *, check_digests: bool = True) -> list[Item]:
    """The sections in order, with groups flattened in place. Only a digest's form is checked."""
    require(isinstance(execution, dict), "execution", "must be an object")
    inline = execution.get("inlineKernelPath", True)
    require(isinstance(inline, bool), "execution.inlineKernelPath", "must be true or false")
    kernels = execution.get("kernels")
    require(isinstance(kernels, dict), "execution.kernels", "must map keys to kernels")
    for key, kernel in kernels.items():
        _check_kernel(kernel, f"execution.kernels.{key}", check_digests)
    return [item for section in SECTIONS for item in _section(execution, section)]


def require(holds: object, place: str, rule: str) -> None:
    if not holds:
        raise SuperchipError(f"{place} {rule}.")


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def layer_list(layers: Any, place: str) -> tuple[int, ...]:
    require(isinstance(layers, list), place, "must be a list of layers")
    for index, layer in enumerate(layers):
        whole = type(layer) is int or (type(layer) is float and layer.is_integer())
        require(whole and layer >= 0, f"{place}[{index}]", "must be an integer from 0 up")
    return tuple(map(int, layers))


def check_step(step: Any, place: str) -> None:
    shaped = isinstance(step, list) and len(step) in (2, 3)
    require(shaped, place, "must be [op, kernelKey] or [op, kernelKey, weights]")
    require(is_text(step[0]) and is_text(step[1]), place, "must name an op and a kernel key")
    require(len(step) == 2 or isinstance(step[2], str), place, "must name its weights by a string")


def _check_kernel(kernel: Any, place: str, check_digest: bool) -> None:
    require(isinstance(kernel, dict), place, "must be an object")
    for name in ("kernel", "entry"):
        require(is_text(kernel.get(name)), f"{place}.{name}", "must not be blank")
    if check_digest:
        formed = re.fullmatch("sha256:[0-9a-f]{64}", str(kernel.get("digest")))
        rule = "must be sha256: and 64 lower-case hex digits, as `superchip graph digest` prints"
        require(formed, f"{place}.digest", rule)
    for name in ("constants", "precision"):
        require(isinstance(kernel.get(name), dict | None), f"{place}.{name}", "must be an object")
    for name in PRECISIONS:
        dtype = (kernel.get("precision") or {}).get(name)
        known = dtype is None or str(dtype).strip().lower() in ("f16", "f32")
        require(known, f"{place}.precision.{name}", "must be f16 or f32")


def _section(execution: Table, section: str) -> Iterator[Item]:
    entries, kernels = execution.get(section), execution["kernels"]
    require(isinstance(entries, list | None), f"execution.{section}", "must be a list of steps")

    def item(step: Any, place: str, layers: tuple[int, ...] | None = None) -> Item:
        check_step(step, place)
        op, key, *weights = step
        if key not in kernels:
            raise SuperchipError(
                f"{place} has the kernel key {key}, which is not in execution.kernels."
                f"{did_you_mean(key, kernels)}"
            )
        made = Item(op, key, kernels[key], weights[0] if weights else None, layers, section, place)
        typed = op != "cast" or (made.dtype("inputDtype") and made.dtype("outputDtype"))
        require(typed, place, "is a cast, so its kernel needs precision.inputDtype and outputDtype")
        return made

    for index, entry in enumerate(entries or ()):
        place = f"execution.{section}[{index}]"
        if not isinstance(entry, dict):
            yield item(entry, place)
            continue
        require(section in PHASES, place, "must be a step: only decode and prefill have groups")
        require(isinstance(entry.get("steps"), list), place, "must be a step or {layers, steps}")
        layers = layer_list(entry.get("layers"), f"{place}.layers")
        for number, step in enumerate(entry["steps"]):
            yield item(step, f"{place}.steps[{number}]", layers)
