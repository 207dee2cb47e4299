"""The model that a command's options name, and the options that its execution graph implies."""

import logging
from typing import Any

from emulator.cost.calibration import Tuning, load_calibration
from emulator.options import DeploymentOptions, RunOptions, flag
from emulator.verification.options import VerifyOptions
from runtime.execution.session import DecodeLoop
from runtime.graph.ops import Op
from runtime.models.catalog import Model, find_model, manifest_of
from topologies.errors import SuperchipError
from topologies.profiles import load_chip

log = logging.getLogger("superchip")


def model_of(options: DeploymentOptions, *, files: bool = False) -> Model:
    """With `files`, a Hub id is looked up there even if its shape is built in."""
    model = find_model(options.model, files=files, **_graph_files(options))
    if model.missing and isinstance(options, RunOptions):
        raise SuperchipError(
            f"{model.name} cannot be executed: we have no kernels for {', '.join(model.missing)}. "
            "`superchip simulate` can still time it."
        )
    return model


def session_options(options: DeploymentOptions) -> dict[str, Any]:
    """Those that the graph's session sets and the user has not. Says what the graph decides."""
    if not (options.model and (_graph_files(options) or manifest_of(options.model))):
        return {}
    model = model_of(options)
    session, notes = model.selection.session, list(model.selection.notes)
    implied: dict[str, Any] = dict(session.options)
    if session.decode_loop != DecodeLoop():
        implied["step_overhead_ms"] = session.decode_loop.overhead_ms(_usual_overhead_ms(options))
    implied = {
        name: value
        for name, value in implied.items()
        if value is not None and (getattr(options, name) is None or getattr(options, name) is False)
    }
    if isinstance(options, VerifyOptions) and not options.record:
        # A proof is not timed, and a record that is checked has its own options.
        kept = () if options.check else implied.keys() - {"step_overhead_ms", "no_prefix_caching"}
        implied = {name: value for name, value in implied.items() if name in kept}
    if implied:
        flags = (flag(n) + ("" if value is True else f" {value:g}") for n, value in implied.items())
        notes.append(f"The session sets {' '.join(flags)}.")
    on_numpy = str(getattr(options, "provider", "")).lower() == "numpy"
    if on_numpy and any(op.kernels for op, _ in model.graph().ops(Op)):
        notes.append("--provider numpy computes each op itself, and runs no WGSL.")
    for note in notes:
        log.warning("%s", note)
    return implied


def _graph_files(options: DeploymentOptions) -> dict[str, Any]:
    return {name: path for name in ("graph", "patch") if (path := getattr(options, name, None))}


def _usual_overhead_ms(options: DeploymentOptions) -> float:
    """Of the first chip, if a search compares several."""
    chip: Any = getattr(options, "chip", None) or "gh200"
    architecture = load_chip(chip[0] if isinstance(chip, list) else chip).gpu.architecture
    tuning = Tuning.of(load_calibration(options.calibration), architecture, options.engine)
    return tuning.overheads.step_ms
