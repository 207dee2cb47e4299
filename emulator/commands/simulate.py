"""`superchip simulate`."""

from functools import partial
from time import perf_counter

from emulator.commands import common
from emulator.cost.calibration import Calibration
from emulator.options import SimulateOptions
from emulator.progress import reporter
from emulator.results.record import build_result
from emulator.results.statistics import HostUse
from emulator.serving.service import Service
from emulator.setup import set_up
from emulator.subject import model_of
from emulator.workloads.workload import Defaults, build_workload
from reports.records import SimulationResult

DEFAULTS = Defaults(isl=1024, osl=256, concurrency=32)


@common.takes(SimulateOptions)
def simulate(options: SimulateOptions) -> SimulationResult:
    """Time a workload from shapes alone, for a model of any size."""
    common.check_outputs(options)
    result = simulation(options)
    common.write_outputs(options, result)
    return result


@common.collector_paused()
def simulation(
    options: SimulateOptions, calibration: Calibration | None = None
) -> SimulationResult:
    """`calibration` stands in for the options' file."""
    started = perf_counter()
    model = model_of(options)
    workload = build_workload(options, DEFAULTS)
    setup = set_up(options, model, workload.longest, calibration)
    service = Service(setup.deployment, workload, progress=partial(reporter.get(), "Simulating"))
    service.run()
    seconds = perf_counter() - started
    result = build_result(SimulationResult, options, setup, workload, service, seconds, HostUse())
    service.requests.clear()  # They are on a cycle, which only the collector could free.
    return result
