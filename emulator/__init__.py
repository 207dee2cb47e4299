"""superchip: an emulator and cluster simulator for NVIDIA GH200 and GB200.

    >>> import emulator
    >>> result = emulator.simulate("Qwen/Qwen3-32B", chip="gh200", concurrency=8)
    >>> result.metrics.completed
    80

Each function takes its command's options as keywords, returns the record that `--json` prints,
and raises `SuperchipError` for bad input. They load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emulator.commands.bench import bench as bench
    from emulator.commands.calibrate import calibrate as calibrate
    from emulator.commands.catalog import chips as chips
    from emulator.commands.catalog import models as models
    from emulator.commands.graph import expand_graph as expand_graph
    from emulator.commands.graph import export_graph as export_graph
    from emulator.commands.graph import patch_graph as patch_graph
    from emulator.commands.onnx import run_onnx as run_onnx
    from emulator.commands.plan import plan as plan
    from emulator.commands.report import report as report
    from emulator.commands.run import run as run
    from emulator.commands.simulate import simulate as simulate
    from emulator.commands.validate import validate as validate
    from emulator.commands.verify import verify as verify
    from reports.accuracy import ValidationResult as ValidationResult
    from reports.bench import BenchResult as BenchResult
    from reports.onnx import OnnxResult as OnnxResult
    from reports.records import RunResult as RunResult
    from reports.records import SimulationResult as SimulationResult
    from reports.search import PlanResult as PlanResult
    from reports.verification import VerificationResult as VerificationResult
    from topologies.errors import SuperchipError as SuperchipError

_COMMANDS = ("run", "simulate", "plan", "validate", "calibrate", "report", "verify", "bench")
_HOMES = {name: f"emulator.commands.{name}" for name in _COMMANDS} | {
    "chips": "emulator.commands.catalog",
    "models": "emulator.commands.catalog",
    "expand_graph": "emulator.commands.graph",
    "patch_graph": "emulator.commands.graph",
    "export_graph": "emulator.commands.graph",
    "run_onnx": "emulator.commands.onnx",
    "RunResult": "reports.records",
    "SimulationResult": "reports.records",
    "PlanResult": "reports.search",
    "ValidationResult": "reports.accuracy",
    "VerificationResult": "reports.verification",
    "BenchResult": "reports.bench",
    "OnnxResult": "reports.onnx",
    "SuperchipError": "topologies.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emulator' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
