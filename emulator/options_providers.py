"""The options of `bench` and `run_onnx`. Like options.py, this loads with `--help`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Le

from emulator.options import ByteCount, ChipChoice, Degree, Scale, option

Side = Annotated[int, Ge(1), Le(16_384)]


@dataclass(frozen=True)
class BenchOptions:
    in_channels: Side = option("Product", "The rows of x and of W.", 768)
    out_channels: Side = option("Product", "The columns of W, which tiles divide.", 768)
    columns: Side = option("Product", "The columns of x: tokens.", 256)
    tile: list[str | int] | None = option(
        "Product", "A tile's width; repeat for more (default: 64 100 128 256 384 500 768)."
    )
    dtype: Literal["f16", "f32"] = option("Product", "Of x, W and y. Sums are in f32.", "f16")
    seed: Annotated[int, Ge(0), Le(2**63)] = option("Product", "For x and W.", 0)
    provider: str | None = option(
        "This machine", "Timed beside NumPy (default: wgpu, if there is an adapter)."
    )
    spill_dir: str | Path | None = option(
        "This machine", "A folder on the disk to measure (default: the temp folder)."
    )
    save: str | Path | None = option("Files", "Write the result as JSON.")


@dataclass(frozen=True)
class OnnxOptions:
    chip: ChipChoice = "gh200"
    gpus: Degree | None = None
    compute_scale: Scale = 1.0
    memory_scale: Scale = 1.0
    nvlink_scale: Scale = 1.0
    calibration: str | Path | None = None
    provider: str | None = None
    optimization: Literal["none", "basic", "aggressive"] = "aggressive"
    vram_budget: str | ByteCount | None = None
    ram_budget: str | ByteCount | None = None
    spill_dir: str | Path | None = None
