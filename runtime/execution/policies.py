"""A graph's policies, and the precisions that they guard."""

from collections.abc import Sequence

from runtime.execution.expansion import Item, require
from topologies.documents import Table, dotted

POLICIES = {
    "unsupportedPrecision": "error",
    "dtypeTransition": "require_cast_step",
    "unresolvedKernel": "error",
}


def check_policies(execution: Table) -> None:
    policies = execution.get("policies") or {}
    require(isinstance(policies, dict), "execution.policies", "must be an object")
    for name, only in POLICIES.items():
        require(policies.get(name) in (None, only), f"execution.policies.{name}", f"must be {only}")


def check_precisions(run: Sequence[Item], session: Table) -> None:
    """Between steps, values have the session's dtype. Another needs a cast and a taker."""
    fields = dotted(session)
    usual = str(fields.get("compute.defaults.activationDtype", "f16")).lower()
    cache = str(fields.get("kvcache.kvDtype", "")).lower()
    for item, following in zip(run, [*run[1:], None], strict=False):
        if cache in ("f16", "f32") and (own := item.dtype("kvDtype")):
            require(own == cache, item.place, f"reads an {own} cache, and kvDtype is {cache}")
        if item.op == "cast" and (made := item.dtype("outputDtype")) != usual:
            taken = following and (
                following.dtype("inputDtype") or following.dtype("activationDtype")
            )
            rule = f"casts to {made}, and no next step declares that input (require_cast_step)"
            require(taken == made, item.place, rule)
