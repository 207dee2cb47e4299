"""Reading ONNX models, with the `onnx` package."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from numpy.typing import NDArray
from onnx import external_data_helper, helper, numpy_helper

from runtime.graph.arrays.base import Array
from runtime.graph.arrays.graph import ArrayGraph, NodeSpec, check_types
from topologies.documents import reading
from topologies.errors import SuperchipError, did_you_mean

OLDEST_OPSET = 7
"""Before it, arithmetic broadcast by other rules."""
DEFAULT_DOMAIN = ("", "ai.onnx")

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class OnnxModel:
    nodes: list[NodeSpec]
    weights: Arrays
    declared: dict[str, onnx.TypeProto.Tensor]
    """The inputs. One that has a weight of its name need not be given."""
    outputs: list[str]

    def bind(self, given: Any) -> Arrays:
        """The inputs by name, from a mapping, a list in the model's order, or one array."""
        needed = [name for name in self.declared if name not in self.weights]
        if not isinstance(given, Mapping):
            listed = given if isinstance(given, list | tuple) else [given]
            if len(listed) != len(needed):
                raise SuperchipError(f"The model takes the inputs {needed}; {len(listed)} came.")
            given = dict(zip(needed, listed, strict=True))
        for name in (name for name in given if name not in self.declared):
            hint = did_you_mean(str(name), self.declared) or f" It takes {needed}."
            raise SuperchipError(f"The model has no input {name!r}.{hint}")
        if missing := [name for name in needed if name not in given]:
            raise SuperchipError(f"The model needs the input {missing[0]!r}.")
        return {n: _conform(n, given[n], kind) for n, kind in self.declared.items() if n in given}

    def graph(self, values: Arrays) -> ArrayGraph:
        """For those inputs and weights. Only the arrays that it computes with are its inputs."""
        read = {n for s in self.nodes for n in s.inputs[: 1 if s.op_type == "Reshape" else None]}
        read.update(self.outputs)
        inputs = [Array.of(name, x.shape, x.dtype) for name, x in values.items() if name in read]
        return ArrayGraph.of(self.nodes, inputs, self.outputs, values)


def read_onnx(source: str | Path | onnx.ModelProto) -> OnnxModel:
    folder = None if isinstance(source, onnx.ModelProto) else Path(source).parent
    model = source if isinstance(source, onnx.ModelProto) else _load(Path(source))
    graph = model.graph
    opset = next((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAIN), 0)
    if not graph.output:
        raise SuperchipError("That is not an ONNX model with outputs.")
    if opset < OLDEST_OPSET:
        raise SuperchipError(
            f"The model has opset {opset}, and the oldest that runs is {OLDEST_OPSET}. "
            "Convert it with onnx.version_converter."
        )
    if graph.sparse_initializer:
        raise SuperchipError("The model has sparse weights. Save it with dense ones.")
    nodes = [_node(node, opset) for node in graph.node]
    check_types(node.op_type for node in nodes if node.op_type != "Constant")
    weights = {tensor.name: _tensor(tensor, folder) for tensor in graph.initializer}
    for node in (node for node in nodes if node.op_type == "Constant"):
        weights |= dict.fromkeys(node.outputs, _constant(node, folder))
    return OnnxModel(
        [node for node in nodes if node.op_type != "Constant"],
        weights,
        {value.name: value.type.tensor_type for value in graph.input},
        [value.name for value in graph.output],
    )


def _load(path: Path) -> onnx.ModelProto:
    try:
        with reading(path):
            return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise SuperchipError(
            f"{path} is not a binary ONNX model, or is cut short. Save it with onnx.save."
        ) from error


def _node(node: onnx.NodeProto, opset: int) -> NodeSpec:
    """protobuf gives bytes for a name that is not UTF-8."""
    op_type = str(
        node.op_type if node.domain in DEFAULT_DOMAIN else f"{node.domain}.{node.op_type}"
    )
    attributes = {str(a.name): helper.get_attribute_value(a) for a in node.attribute}
    attributes |= {k: v.decode("latin-1") for k, v in attributes.items() if isinstance(v, bytes)}
    if op_type == "Softmax" and opset < 13:
        attributes = {"axis": 1, "flatten": True} | attributes
    if op_type == "BatchNormalization" and attributes.get("spatial") == 1:
        del attributes["spatial"]
    return NodeSpec(op_type, list(node.input), list(node.output), attributes, node.name)


def _constant(node: NodeSpec, folder: Path | None) -> NDArray[Any]:
    for name, value in node.attributes.items():
        if name == "value":
            return _tensor(value, folder)
        if name.startswith(("value_float", "value_int")):
            return np.array(value, np.float32 if "float" in name else np.int64)
    raise SuperchipError(f"The Constant {node.name or node.outputs!r} holds no dense numbers.")


def _tensor(tensor: onnx.TensorProto, folder: Path | None) -> NDArray[Any]:
    try:
        if external_data_helper.uses_external_data(tensor):
            _check_location(tensor, folder)
        return numpy_helper.to_array(tensor, str(folder))
    except (OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise SuperchipError(f"Cannot read the weight {tensor.name!r}: {error}") from error


def _check_location(tensor: onnx.TensorProto, folder: Path | None) -> None:
    if folder is None:
        raise SuperchipError(f"{tensor.name!r} lies in another file. Give the model's path.")
    location = external_data_helper.ExternalDataInfo(tensor).location
    if not (folder / location).resolve().is_relative_to(folder.resolve()):
        raise SuperchipError(
            f"{tensor.name!r} lies in {location!r}, outside the model's folder. Copy it there."
        )


def _conform(name: str, given: Any, declared: onnx.TypeProto.Tensor) -> NDArray[Any]:
    """The first dimension is the batch, and may differ from the one that was exported."""
    try:
        wanted = helper.tensor_dtype_to_np_dtype(declared.elem_type)
        array = np.asarray(given)
    except (KeyError, ValueError) as error:
        raise SuperchipError(f"The input {name!r} must be an array of numbers.") from error
    if array.dtype != wanted:
        raise SuperchipError(
            f"The input {name!r} must be {wanted.name}, not {array.dtype.name}. Use .astype()."
        )
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in declared.shape.dim]
    pairs = zip(sizes[1:], array.shape[1:], strict=False)
    fits = len(sizes) == array.ndim and all(isinstance(a, str) or a == b for a, b in pairs)
    if declared.HasField("shape") and not fits:
        raise SuperchipError(f"The input {name!r} must be {sizes}, not {list(array.shape)}.")
    return array
