"""`superchip verify`."""

from dataclasses import replace
from pathlib import Path

from emulator.commands import common
from emulator.options import PATH_OPTIONS
from emulator.verification.options import VerifyOptions
from emulator.verification.proof import prove
from emulator.verification.recording import Witness, to_record
from emulator.verification.regression import check_record
from emulator.verification.scope import PLAN, noting_given, refuse_misplaced
from reports import files
from reports.verification import VerificationResult


@noting_given
@common.takes(VerifyOptions)
def verify(options: VerifyOptions) -> VerificationResult:
    """Check that sharded execution matches unsharded execution, or a recorded run.

    A check that fails raises nothing: look at the result's `passed`.
    """
    refuse_misplaced(options)
    inputs = [getattr(options, name, None) for name in (*PATH_OPTIONS, "config", "check")]
    common.check_paths([options.save, options.record], inputs)
    if options.check:
        result = check_record(options, Path(options.check))
    elif options.record:
        result = _record(options, Path(options.record))
    else:
        result = prove(options)
    if options.save:
        files.write_json(result, Path(options.save))
    return result


def _record(options: VerifyOptions, path: Path) -> VerificationResult:
    """A run is recorded only if its plan passes, for later runs will be held to it."""
    run, saved = Witness().run(to_record(options), path.parent)
    plan = {name: value for name, value in run.inputs.items() if name in PLAN}
    brief = replace(options, prompt=None, chat=False, isl=None, osl=None, requests=None)
    result = prove(replace(brief, **plan))
    if result.passed:
        files.write_json(saved, path)
    recorded = str(path) if result.passed else None
    inputs = common.inputs_of(options) | {"mode": "timed"}
    return result.model_copy(update={"inputs": inputs, "recorded": recorded})
