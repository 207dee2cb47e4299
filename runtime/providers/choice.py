"""Choosing a provider: one of ours, or one that another package registers."""

import logging
from importlib.metadata import entry_points

from runtime.providers.contract import Provider
from runtime.providers.reference.provider import NumpyProvider
from runtime.store.budgets import NO_BUDGETS, Budgets
from topologies.errors import SuperchipError, did_you_mean

GROUP = "superchip.providers"
"""Each entry point in it is called with the budgets, and returns a `Provider`."""
BUILT_IN = ("wgpu", "numpy")

log = logging.getLogger("superchip")


def provider_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=GROUP).names)]))


def open_provider(
    name: str | None = None,
    budgets: Budgets = NO_BUDGETS,
    *,
    optimization: str = "aggressive",
    unfused: bool = False,
) -> Provider:
    """The named provider. With no name: wgpu, or NumPy on a machine that has no adapter.

    If `unfused`, every op keeps a kernel of its own, so that its outputs can be watched.
    """
    provider = _open(name.lower() if name else None, budgets)
    provider.configure(optimization)
    if unfused:
        provider.configure("custom", custom_options={"enable_fusion": "false"})
    return provider


def _open(name: str | None, budgets: Budgets) -> Provider:
    if name == "numpy":
        return NumpyProvider(budgets)
    if name and name != "wgpu":
        return _open_registered(name, budgets)
    from runtime.providers.webgpu.device import NoAdapterError
    from runtime.providers.webgpu.provider import WgpuProvider

    try:
        return WgpuProvider(budgets=budgets)
    except NoAdapterError as error:
        if name:
            raise
        log.warning("%s Using the NumPy provider instead.", error)
        return NumpyProvider(budgets)


def _open_registered(name: str, budgets: Budgets) -> Provider:
    entry = next((e for e in entry_points(group=GROUP) if e.name.lower() == name), None)
    if not entry:
        names = provider_names()
        raise SuperchipError(
            f"--provider must be {', '.join(names[:-1])} or {names[-1]}, not {name!r}."
            + did_you_mean(name, names)
        )
    try:
        provider = entry.load()(budgets)
    except SuperchipError:
        raise
    except Exception as error:
        raise SuperchipError(
            f"The provider {name} ({entry.value}) failed to open: {error!r}. Reinstall its package."
        ) from error
    if not isinstance(provider, Provider):
        raise SuperchipError(f"The entry point {entry.value} must return a Provider.")
    return provider
