"""`superchip validate`."""

from pathlib import Path

from emulator.accuracy.measurements import QUANTITIES, read_rows
from emulator.accuracy.scoring import predict_all, slices
from emulator.commands import common
from emulator.cost.calibration import load_calibration
from emulator.options import ValidateOptions
from emulator.workers import workers
from reports import files
from reports.accuracy import ValidationResult
from reports.records import RequestTable


@common.takes(ValidateOptions)
def validate(options: ValidateOptions) -> ValidationResult:
    """Simulate each measured deployment, and score the predictions."""
    common.check_outputs(options)
    rows, calibration = read_rows(Path(options.file)), load_calibration(options.calibration)
    with workers(options.scheduler) as pool:
        predictions = predict_all(pool, "Simulating", rows, [calibration] * len(rows))
    result = ValidationResult(
        inputs=common.inputs_of(options),
        coverage=sum(bool(p.predicted) for p in predictions) / len(predictions),
        slices=slices(predictions),
        predictions=predictions,
    )
    common.write_outputs(options, result)
    if options.predictions:
        columns = {name: [p.predicted.get(name, "") for p in predictions] for name in QUANTITIES}
        table = RequestTable({"id": [p.id for p in predictions], **columns})
        files.write_csv(table, Path(options.predictions))
    return result
