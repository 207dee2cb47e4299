"""WGSL templates, specialised by shapes. Weights are inputs, so one shader serves every layer."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

TEMPLATES = Path(__file__).parent / "kernels"
GRID_WIDTH = 32_768
"""Workgroups are numbered in rows of this many, as a dimension stops at 65,535."""
TEXTURE_WIDTH = 512
"""A texture stands for an array of 16-byte elements, in rows of this many."""


@dataclass(frozen=True)
class Shader:
    """Bindings are numbered in order: those read, then those written."""

    template: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    textures: frozenset[str]
    constants: tuple[tuple[str, Hashable], ...]
    text: str | None = None
    """A user's finished module. Then `template` is the name of its file."""
    entry: str = "main"
    overrides: tuple[tuple[str, float], ...] = ()

    def source(self) -> str:
        if self.text is not None:
            return self.text
        names = self.reads + self.writes

        def bind(name: str, element: str = "f32") -> str:
            """Declare a binding, if this specialisation has it, and `load_NAME` to read it."""
            if name not in names:
                return ""
            place = f"@group(0) @binding({names.index(name)})"
            if name in self.writes and name in self.textures:
                return f"{place} var {name}: texture_storage_2d<rgba32uint, write>;"
            if name in self.writes:
                return f"{place} var<storage, read_write> {name}: array<{element}>;"
            declaration, value = f"var<storage, read> {name}: array<{element}>", f"{name}[i]"
            if name in self.textures:
                declaration = f"var {name}: texture_storage_2d<rgba32uint, read>"
                value = f"bitcast<{element}>(textureLoad({name}, texel(i)))"
            return (
                f"{place} {declaration};\nfn load_{name}(i: u32) -> {element} {{ return {value}; }}"
            )

        template = _templates().get_template(f"{self.template}.wgsl")
        return template.render(
            dict(self.constants),
            bind=bind,
            bound=names,
            grid_width=GRID_WIDTH,
            texture_width=TEXTURE_WIDTH,
        )


@cache
def templates_digest() -> str:
    sources = (path.read_bytes() for path in sorted(TEMPLATES.glob("*.wgsl")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@cache
def _templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        line_statement_prefix="%",
        trim_blocks=False,
    )
