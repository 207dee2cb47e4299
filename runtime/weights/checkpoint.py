"""Safetensors checkpoints, read by slices. Nothing in a checkpoint is executed or unpickled."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from runtime.graph.tensors import Axis, Stored, Weight
from runtime.weights.source import ALL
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
        self._files: dict[str, tuple[Any, str]] = {}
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
            self._files |= {_unwrapped(key): (file, key) for key in list(file.keys())}

    def dtype(self, weight: Weight, layer: int) -> np.dtype[Any]:
        return DTYPES[self._open(weight.name.format(layer=layer, expert=0)).get_dtype()]

    def read(self, weight: Weight, layer: int, rank: int, rows: slice = ALL) -> NDArray[Any]:
        if "{expert}" not in weight.name:
            name = weight.name.format(layer=layer)
            stored = self._slice(name, weight.axes, weight.stored, rank, rows)
            return stored.astype(np.float32) + weight.shift if weight.shift else stored
        names = (weight.name.format(layer=layer, expert=e) for e in weight.axes[0].span(rank))
        return np.stack([self._slice(name, weight.axes[1:], (), rank, rows) for name in names])

    def _open(self, name: str) -> Any:
        if name not in self._files:
            raise SuperchipError(f"The checkpoint in {self._folder} has no tensor {name}.")
        file, key = self._files[name]
        tensor = file.get_slice(key)
        if tensor.get_dtype() not in DTYPES:
            raise SuperchipError(
                f"{name} is stored as {tensor.get_dtype()}, and only BF16, F16 and F32 execute. "
                "Use the unquantised checkpoint with --weights."
            )
        return tensor

    def _slice(
        self, name: str, axes: tuple[Axis, ...], stored: tuple[Stored, ...], rank: int, rows: slice
    ) -> NDArray[Any]:
        tensor = self._open(name)
        stored = stored or tuple(Stored(d, axis.count * axis.unit) for d, axis in enumerate(axes))
        dims = sorted(range(len(axes)), key=lambda axis: stored[axis].dim)
        expected = [stored[axis].length for axis in dims]
        if tensor.get_shape() != expected:
            raise SuperchipError(
                f"{name} has the shape {tensor.get_shape()}, but the config implies {expected}."
            )
        indices = [_indices(axis, place, rank) for axis, place in zip(axes, stored, strict=True)]
        if len(axes) > 1:
            indices[-2] = indices[-2][rows]
        if not all(map(len, indices)):
            return np.empty([len(along) for along in indices], DTYPES[tensor.get_dtype()])

        wanted = [indices[axis] for axis in dims]
        block: NDArray[Any] = tensor[tuple(slice(int(i[0]), int(i[-1]) + 1) for i in wanted)]
        for dim, along in enumerate(wanted):
            if len(along) != block.shape[dim]:
                block = block.take(along - along[0], axis=dim)
        return block.transpose([place.dim for place in stored])


def _unwrapped(name: str) -> str:
    """Multimodal checkpoints nest the language model."""
    return name.replace("language_model.", "", 1)


def _indices(axis: Axis, place: Stored, rank: int) -> NDArray[np.intp]:
    span = axis.span(rank)
    starts = place.offset + np.arange(span.start, span.stop) * (place.pitch or axis.unit)
    return np.ravel(starts[:, None] + np.arange(axis.unit))
