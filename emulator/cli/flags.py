"""A command's flags, from its options class. Values are checked by the API, not here."""

from collections.abc import Callable, Container
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from emulator.options import ALIASES, flag, leaves

Command = TypeVar("Command", bound=Callable[..., None])

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def with_flags(kind: Any, without: Container[str] = ()) -> Callable[[Command], Command]:
    """The command gets `as_json` and the options by keyword; None for those not given."""

    def decorate(command: Command) -> Command:
        as_json = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=JsonFlag)
        offered = [
            _parameter(field, name)
            for field in fields(kind)
            if field.name not in without
            for name in (field.name, *(alias for alias in ALIASES if ALIASES[alias] == field.name))
        ]
        command.__signature__ = Signature([*offered, as_json])  # type: ignore[attr-defined]
        command.__annotations__ = {}  # Typer would prefer them to the signature's.
        return command

    return decorate


def _parameter(field: "Field[Any]", name: str) -> Parameter:
    """An alias is a flag of its own, and --chip can be repeated, so that a clash is refused."""
    text = field.metadata["help"] if name == field.name else f"The same as {flag(field.name)}."
    if not field.kw_only:
        argument = typer.Argument(help=text, metavar=field.name.upper(), show_default=False)
        return Parameter(
            field.name,
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if field.default is MISSING else None,
            annotation=Annotated[str, argument],
        )

    kinds = leaves(field.type) + [list[str]] * (name == "chip")
    choices = [leaf for leaf in kinds if isinstance(leaf, str)]
    kind = next((known for known in (list[str], bool, int, float) if known in kinds), str)
    metavars: dict[object, str] = {int: "N", float: "X"}
    if choices:
        text = f"{' | '.join(choices)}. {text}"
    option = typer.Option(
        flag(name),
        help=text,
        metavar=metavars.get(kind, "FILE" if Path in kinds else "NAME" if choices else "TEXT"),
        show_default=str(field.default) if field.default else False,
        rich_help_panel=field.metadata["panel"],
    )
    annotation: Any = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
