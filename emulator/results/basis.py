"""What a result's timing rests on."""

from functools import cache

from emulator.cost.calibration import Calibration, TypicalError
from topologies.chip import Chip
from topologies.profiles import load_chip, profile_names

_QUANTITIES = {"tpot_ms": "TPOT", "ttft_ms": "TTFT", "output_throughput": "throughput"}


def timing_basis(chip: Chip, calibration: Calibration) -> str:
    measured = {name: error for name, error in calibration.errors.items() if name in _profiles()}
    alike = [name for name, profile in _profiles().items() if _rates(profile) == _rates(chip)]
    if own := next((name for name in alike if name in measured), None):
        return f"Measured on this chip: {_typical(measured[own])}."
    if chip.name in calibration.errors and chip.name not in _profiles():
        return f"Measured on this chip: {_typical(calibration.errors[chip.name])}."
    architecture = chip.gpu.architecture
    siblings = [name for name in measured if _profiles()[name].gpu.architecture == architecture]
    if alike and siblings:
        worst = max(siblings, key=lambda name: measured[name].errors.get("tpot_ms", 0))
        return (
            f"Carried over from {' and '.join(siblings)}; on {worst}, {_typical(measured[worst])}."
        )
    return (
        "Uncalibrated: data sheet only, with the efficiencies of other "
        f"{architecture.capitalize()} GPUs. Its error is unknown."
    )


def _typical(error: TypicalError) -> str:
    parts = [
        f"{error.errors[q]:.0%} in {name}" for q, name in _QUANTITIES.items() if q in error.errors
    ]
    rows = f"{error.rows} {'held-out' if error.held_out else 'fitted'} runs"
    return f"the median error is {' and '.join(parts)} over {rows}"


def _rates(chip: Chip) -> tuple[object, ...]:
    return chip.gpu, chip.nvlink.gb_per_s, chip.nvlink.latency_us, chip.network, chip.host_link


@cache
def _profiles() -> dict[str, Chip]:
    return {name: load_chip(name) for name in profile_names()}
