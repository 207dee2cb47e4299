"""Whose WGSL a kernel is, and whether it is the text that its digest pins."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Literal

from runtime.execution.expansion import Item, require
from runtime.execution.files import GraphFile
from runtime.execution.steps import TEMPLATES
from runtime.graph.ops import UserKernel
from topologies.documents import reading
from topologies.errors import SuperchipError
from topologies.units import MIB, format_bytes

OUR_FOLDER = Path(__file__).parents[1] / "providers/webgpu/kernels"
MAX_SOURCE_BYTES = MIB

_OUR_FILES = {name for names in TEMPLATES.values() for name in names}
_DOPPLERS = re.compile(
    r"(argmax|attention|cast|fused|gather|gelu|layernorm|lm_head|matmul|residual|rmsnorm|rope"
    r"|sample|silu)(_\w+)?\.wgsl"
)
"""The families of Doppler's kernel files, which we do not ship."""


def digest(source: str, entry: str) -> str:
    text = source.replace("\r\n", "\n") + f"\n@@entry:{entry}"
    return "sha256:" + hashlib.sha256(text.encode(errors="replace")).hexdigest()


@cache
def our_digest(template: str) -> str:
    """Of the template, before it is specialised."""
    return digest(read_source(OUR_FOLDER / template), "main")


def read_source(path: Path) -> str:
    """Exactly as it is written, which is what a digest covers."""
    with reading(path):
        require(path.is_file(), str(path), "is not a file")
        limit = format_bytes(MAX_SOURCE_BYTES)
        require(path.stat().st_size <= MAX_SOURCE_BYTES, str(path), f"is over the limit, {limit}")
        return path.read_bytes().decode()


def resolve(item: Item, graph: GraphFile) -> UserKernel | Literal["ours", "doppler"]:
    name, entry, pinned = (item.kernel[field] for field in ("kernel", "entry", "digest"))
    if name in _OUR_FILES and entry == "main" and pinned == our_digest(name):
        return "ours"
    folder = graph.added.get(item.key, graph.folder)
    if folder and (path := _locate(name, folder)):
        source = read_source(path)
        if (actual := digest(source, entry)) != pinned:
            raise SuperchipError(
                f"{path} does not match its digest, {pinned}. If the change is meant, pin {actual}."
            )
        return _user_kernel(item, source)
    if name in _OUR_FILES and (graph.is_complete or not graph.is_manifest):
        raise SuperchipError(
            f"{name} does not match its digest, {pinned}: ours is {our_digest(name)}. "
            "Export the graph again."
        )
    # In a graph of ours, such a name is more likely a user's file that has gone astray.
    if _DOPPLERS.fullmatch(name) and (item.op == "cast" or not graph.is_complete):
        return "doppler"
    raise SuperchipError(f"{item.place} has the kernel {name}, which is not in {folder}/.")


def _locate(name: str, folder: Path) -> Path | None:
    """Nothing but a WGSL file in or under the folder is ever opened."""
    try:
        path = (folder / name).resolve()
        inside = path.is_relative_to(folder.resolve()) and path.suffix.lower() == ".wgsl"
        found = inside and path.exists()
    except (OSError, ValueError, RuntimeError):
        inside = False
    rule = "must be a .wgsl file in or under the folder of the file that names it"
    require(inside, f"The kernel {name!r:.100}", rule)
    return folder / name if found else None


def _user_kernel(item: Item, source: str) -> UserKernel:
    name, constants = item.kernel["kernel"], item.kernel.get("constants") or {}
    for key, value in constants.items():
        number = isinstance(value, int | float) and abs(value) < 1e38
        require(number, f"The constant {key} of {name}", "must be a number, true or false")
    sized = re.search(r"@workgroup_size\(\s*64[iu]?\s*(,\s*1[iu]?\s*)*,?\s*\)", source)
    require(sized, name, "must have @workgroup_size(64): it gets a thread for each output")
    for precision in ("activationDtype", "inputDtype", "outputDtype"):
        rule = f"declares precision.{precision} f16, and a kernel's bindings are f32"
        require(item.dtype(precision) != "f16", name, rule)
    overrides = tuple((key, float(value)) for key, value in constants.items())
    return UserKernel(name, source.removeprefix("\ufeff"), item.kernel["entry"], overrides)
