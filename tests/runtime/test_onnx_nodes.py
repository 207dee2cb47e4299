"""ONNX's own node tests, for every case whose graph has only our ops."""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import emulator
from runtime.graph.arrays.graph import OPS

DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""For the last window of each axis, onnx 1.24 expects other values than 1.23, ONNX Runtime and
PyTorch give. test_array_ops.py checks such windows."""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some other ops' cases overflow on purpose.
        every = collect_testcases()
    return [case for case in every if all(node.op_type in OPS for node in case.model.graph.node)]


def goes_to_numpy(case):
    """What WGSL has no type for, or we have no kernel for."""
    return any(array.itemsize == 8 for array in case.data_sets[0][1]) or "training" in case.name


def test_every_case_passes(cases, provider):
    passed = Counter()
    for case in cases:
        for inputs, expected in case.data_sets:
            result = emulator.run_onnx(case.model, list(inputs), provider=provider)
            for actual, wanted in zip(result.outputs.values(), expected, strict=True):
                if case.name == DISPUTED:
                    actual, wanted = (y[..., :-1, :-1, :-1] for y in (actual, wanted))
                np.testing.assert_allclose(
                    actual, wanted, case.rtol, case.atol, err_msg=case.name, strict=True
                )
            fell = provider == "wgpu" and goes_to_numpy(case)
            assert bool(result.provider.fallbacks) == fell, case.name
            passed[case.model.graph.node[0].op_type] += not fell
    assert set(+passed) == set(OPS)
