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
    from emulator.commands.catalog import chips, models
    from emulator.commands.report import report
    from emulator.commands.run import run
    from emulator.commands.simulate import simulate
    from reports.records import RunResult, SimulationResult
    from topologies.errors import SuperchipError

__all__ = [
    "RunResult",
    "SimulationResult",
    "SuperchipError",
    "chips",
    "models",
    "report",
    "run",
    "simulate",
]

_HOMES = {
    "run": "emulator.commands.run",
    "simulate": "emulator.commands.simulate",
    "report": "emulator.commands.report",
    "chips": "emulator.commands.catalog",
    "models": "emulator.commands.catalog",
    "RunResult": "reports.records",
    "SimulationResult": "reports.records",
    "SuperchipError": "topologies.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'emulator' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
