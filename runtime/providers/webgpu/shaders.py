"""WGSL templates, specialised by shapes. Weights are inputs, so one shader serves every layer."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

GRID_WIDTH = 32_768
"""Workgroups are numbered in rows of this many, as a dimension stops at 65,535."""


@dataclass(frozen=True)
class Shader:
    """Bindings are numbered in order: those read, then those written."""

    template: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    constants: tuple[tuple[str, Hashable], ...]

    def source(self) -> str:
        names = self.reads + self.writes

        def bind(name: str, element: str = "f32") -> str:
            """Declare a buffer, if this specialisation has it."""
            if name not in names:
                return ""
            access = "read" if name in self.reads else "read_write"
            place = f"@group(0) @binding({names.index(name)})"
            return f"{place} var<storage, {access}> {name}: array<{element}>;"

        template = _templates().get_template(f"{self.template}.wgsl")
        return template.render(dict(self.constants), bind=bind, bound=names, grid_width=GRID_WIDTH)


@cache
def _templates() -> Environment:
    return Environment(
        loader=FileSystemLoader(Path(__file__).parent / "kernels"),
        undefined=StrictUndefined,
        line_statement_prefix="%",
        trim_blocks=False,
    )
