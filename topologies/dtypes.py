"""Emulated number formats: what is priced and weighed, whatever the host computes in."""

from dataclasses import dataclass
from typing import Literal

Math = Literal["tf32", "bf16", "fp8", "fp4"]


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    bits: float
    """Per element, with its share of the scales."""
    math: Math = "bf16"
    """The tensor-core format that multiplies it, on a GPU that has that format."""
    scaling: str = ""
    """Tells apart formats of one name that need different kernels."""
    block: int = 1
    """A matrix's rows are padded to a multiple of this."""

    @property
    def bytes(self) -> float:
        return self.bits / 8


def int4(group_size: int) -> DType:
    """4-bit integers with a 16-bit scale for each group."""
    return DType("int4", 4 + 16 / group_size)


F32 = DType("f32", 32)
I32 = DType("i32", 32)
BF16 = DType("bf16", 16)
FP8 = DType("fp8", 8, "fp8")
FP8_BLOCK = DType("fp8", 8 + 32 / 128**2, "fp8", "_block")
NVFP4 = DType("nvfp4", 4 + 8 / 16, "fp4")
MXFP4 = DType("mxfp4", 4 + 8 / 32, "fp4")
Q4K = DType("int4", 144 * 8 / 256, block=256)

FORMATS = {
    "f32": F32,
    "bf16": BF16,
    "fp8": FP8,
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "int4": int4(32),
}
