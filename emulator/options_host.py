"""From the options about this machine's memory to the store's budgets."""

from emulator.options import RunOptions, flag
from emulator.options_providers import OnnxOptions
from runtime.store.budgets import Budgets
from topologies.documents import user_path
from topologies.errors import SuperchipError
from topologies.units import parse_size


def host_budgets(options: RunOptions | OnnxOptions) -> Budgets:
    if (options.provider or "").lower() == "numpy" and options.vram_budget is not None:
        raise SuperchipError(
            "--vram-budget contradicts --provider numpy, which uses no device. Use --ram-budget."
        )
    return Budgets(
        _size("vram_budget", options.vram_budget),
        _size("ram_budget", options.ram_budget),
        user_path(options.spill_dir) if options.spill_dir else None,
    )


def _size(name: str, given: str | int | None) -> int | None:
    if given is None:
        return None
    if (size := parse_size(str(given))) is None:
        raise SuperchipError(f"{flag(name)} must be a size such as 512MiB or 2GB, not {given!r}.")
    return size
