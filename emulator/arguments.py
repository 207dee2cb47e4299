"""From keyword arguments and a config file to checked options."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from emulator.emulation import emulation_options
from emulator.options import ALIASES, DeploymentOptions, flag, leaves
from emulator.subject import session_options
from runtime.execution.files import runtime_parts
from topologies.documents import read_document, user_path, validating
from topologies.doppler.merge import find_overrides
from topologies.errors import SuperchipError, did_you_mean

Options = TypeVar("Options")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def parse(kind: type[Options], given: dict[str, Any]) -> Options:
    given = _named(kind, given, "")
    if config := given.get("config"):
        given = _configured(kind, Path(config), given) | given
    options = _validated(kind, given, "Bad option")
    if isinstance(options, DeploymentOptions) and (implied := session_options(options)):
        options = _validated(kind, implied | given, "Bad option from the graph's session")
    return options


def _validated(kind: type[Options], given: dict[str, Any], subject: str) -> Options:
    with validating(subject, flag):
        options: Options = _adapter(kind).validate_python(given)
    return options


def _configured(kind: Any, path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """The options in a file of ours, or those that a Doppler emulation config stands for."""
    document = read_document(path)
    if (emulation := find_overrides(document)) is not None:
        known = [field.name for field in fields(kind)]
        options = emulation_options(emulation, path, known, flags)
        if any(runtime_parts(document)):  # A runtime profile can patch the graph too.
            options |= _named(kind, {"patch": path}, f" for runtime.inference in {path}")
        return options
    if "runtime" in document:
        raise SuperchipError(f"{path} has no runtime.emulation. To patch a graph, use --patch.")
    return _named(kind, document, f" in {path}")


def _named(kind: Any, given: dict[str, Any], where: str) -> dict[str, Any]:
    """The given options under their own names."""
    known = {field.name: field for field in fields(kind)}
    named: dict[str, Any] = {}
    for spelling, value in given.items():
        name = spelling.strip().lstrip("-").replace("-", "_").lower()
        name = ALIASES.get(name, name)
        if name not in known:
            hint = did_you_mean(flag(name), map(flag, known))
            raise SuperchipError(f"This command has no option {flag(name)}{where}.{hint}")
        value = _tidied(name, value, leaves(known[name].type), where)
        if value is not None and named.setdefault(name, value) not in [value]:
            raise SuperchipError(f"{flag(name)} is given twice{where}, under two names.")
    return named


def _tidied(name: str, value: Any, kinds: list[Any], where: str) -> Any:
    """Sees to what pydantic would let through, or would refuse though its meaning is plain."""
    if isinstance(value, bool) and bool not in kinds:
        raise SuperchipError(f"{flag(name)} needs a value{where}, not {value}.")
    values = value if type(value) is list else [value]
    if name != "prompt" and any("\0" in str(each) for each in values):
        raise SuperchipError(f"{flag(name)} has a NUL character{where}.")
    if list[str] not in kinds:
        if len(values) != 1:
            raise SuperchipError(f"{flag(name)} takes one value in this command{where}.")
        (value,) = values
    if Path in kinds and isinstance(value, str | Path) and str(value).startswith("~"):
        return str(user_path(value))
    is_choice = any(isinstance(kind, str) for kind in kinds)
    return value.lower() if is_choice and isinstance(value, str) else value
