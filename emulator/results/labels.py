"""The names under which terms and links are shown."""

from emulator.cost.drafting import DraftTerm
from emulator.cost.terms import KernelTerm, Term
from runtime.graph.collectives import Collective
from topologies.chip import Chip
from topologies.cluster import LinkKind


def op_label(term: Term) -> str:
    if isinstance(term, DraftTerm):
        return f"draft ({term.category})" if term.link else "draft"
    if isinstance(term.op, Collective):
        return term.op.kind
    if isinstance(term, KernelTerm):
        return term.op.name
    # The rest is not the op's own work, but a copy for it or the host's time before it.
    return f"{term.op.name} ({term.category})" if term.link else term.category


def link_label(link: LinkKind, chip: Chip) -> str:
    names = {"nvlink": "NVLink", "network": "Network", "host": chip.host_link.name, "disk": "NVMe"}
    return names[link]
