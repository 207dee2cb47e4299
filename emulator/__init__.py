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
    from emulator.commands.calibrate import calibrate as calibrate
    from emulator.commands.catalog import chips as chips
    from emulator.commands.catalog import models as models
    from emulator.commands.plan import plan as plan
    from emulator.commands.report import report as report
    from emulator.commands.run import run as run
    from emulator.commands.simulate import simulate as simulate
    from emulator.commands.validate import validate as validate
    from reports.accuracy import ValidationResult as ValidationResult
    from reports.records import RunResult as RunResult
    from reports.records import SimulationResult as SimulationResult
    from reports.search import PlanResult as PlanResult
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
    "SuperchipError": "topologies.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emulator' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
