"""Safetensors checkpoints, read by slices. Nothing in a checkpoint is executed or unpickled."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from runtime.graph.tensors import Axis, Stored, Weight
from topologies.documents import read_document
from topologies.errors import SuperchipError

INDEX = "model.safetensors.index.json"
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}


def weight_files(folder: Path) -> list[str]:
    """The files that a checkpoint consists of, whether or not they are there yet."""
    if not (folder / INDEX).is_file():
        return ["model.safetensors"]
    listed = read_document(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise SuperchipError(f"{folder / INDEX} must map tensors to files in its own folder.")
    return names


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}
        for name in weight_files(folder):
            if not (folder / name).is_file():
                raise SuperchipError(
                    f"{folder / name} is missing. Only safetensors checkpoints are read; "
                    "--random-weights runs the shape without one."
                )
            try:
                file: Any = safe_open(folder / name, framework="np")
            except (SafetensorError, OSError) as error:
                raise SuperchipError(
                    f"{folder / name} is damaged or cut short ({error}). Download it again."
                ) from error
            self._files |= dict.fromkeys(file.keys(), file)

    def dtype(self, weight: Weight, layer: int) -> np.dtype[Any]:
        return DTYPES[self._open(weight.name.format(layer=layer, expert=0)).get_dtype()]

    def read(self, weight: Weight, layer: int, rank: int) -> NDArray[Any]:
        if "{expert}" not in weight.name:
            return self._slice(weight.name.format(layer=layer), weight.axes, weight.stored, rank)
        names = (weight.name.format(layer=layer, expert=e) for e in weight.axes[0].span(rank))
        return np.stack([self._slice(name, weight.axes[1:], (), rank) for name in names])

    def _open(self, name: str) -> Any:
        if name not in self._files:
            raise SuperchipError(f"The checkpoint in {self._folder} has no tensor {name}.")
        tensor = self._files[name].get_slice(name)
        if tensor.get_dtype() not in DTYPES:
            raise SuperchipError(
                f"{name} is stored as {tensor.get_dtype()}, and only BF16, F16 and F32 execute. "
                "Use the unquantised checkpoint with --weights."
            )
        return tensor

    def _slice(
        self, name: str, axes: tuple[Axis, ...], stored: tuple[Stored, ...], rank: int
    ) -> NDArray[Any]:
        tensor = self._open(name)
        stored = stored or tuple(Stored(d, axis.count * axis.unit) for d, axis in enumerate(axes))
        by_dim = sorted(zip(stored, axes, strict=True), key=lambda pair: pair[0].dim)
        expected = [place.length for place, _ in by_dim]
        if tensor.get_shape() != expected:
            raise SuperchipError(
                f"{name} has the shape {tensor.get_shape()}, but the config implies {expected}."
            )
        if not all(axis.span(rank) for axis in axes):
            return np.empty([axis.size(rank) for axis in axes], DTYPES[tensor.get_dtype()])

        wanted = [_indices(axis, place, rank) for place, axis in by_dim]
        block: NDArray[Any] = tensor[tuple(slice(int(i[0]), int(i[-1]) + 1) for i in wanted)]
        for dim, indices in enumerate(wanted):
            if len(indices) != block.shape[dim]:
                block = block.take(indices - indices[0], axis=dim)
        return block.transpose([place.dim for place in stored])


def _indices(axis: Axis, place: Stored, rank: int) -> NDArray[np.intp]:
    span = axis.span(rank)
    starts = place.offset + np.arange(span.start, span.stop) * (place.pitch or axis.unit)
    return np.ravel(starts[:, None] + np.arange(axis.unit))
