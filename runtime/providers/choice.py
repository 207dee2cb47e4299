"""Choosing a provider."""

import logging

from runtime.providers.base import Provider
from runtime.providers.reference.provider import NumpyProvider
from runtime.store.budgets import NO_BUDGETS, Budgets

log = logging.getLogger("superchip")


def open_provider(
    name: str | None, budgets: Budgets = NO_BUDGETS, *, unfused: bool = False
) -> Provider:
    """The named provider. With no name: wgpu, or NumPy on a machine that has no adapter.

    If `unfused`, every op keeps a kernel of its own, so that its outputs can be watched.
    """
    if name == "numpy":
        return NumpyProvider(budgets)
    from runtime.providers.webgpu.device import NoAdapterError
    from runtime.providers.webgpu.provider import WgpuProvider

    try:
        return WgpuProvider(unfused=lambda _: unfused, budgets=budgets)
    except NoAdapterError as error:
        if name:
            raise
        log.warning("%s Using the NumPy provider instead.", error)
        return NumpyProvider(budgets)
