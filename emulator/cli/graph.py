"""`superchip graph`."""

import json
import re
from typing import Annotated

import typer

import emulator
from emulator.cli.flags import JsonFlag

app = typer.Typer()
graph = typer.Typer(
    help="Export, expand and patch execution graphs, which select a model's kernels.",
    epilog="Example: superchip graph export Qwen/Qwen3-0.6B > graph.json",
    no_args_is_help=True,
)
app.add_typer(graph, name="graph")

File = Annotated[str, typer.Argument(help="A graph or a Doppler manifest.", metavar="FILE")]


@graph.command(epilog="Example: superchip graph export Qwen/Qwen3-0.6B > graph.json")
def export(
    model: Annotated[
        str, typer.Argument(help="An id, a folder, a config.json or a manifest.", metavar="MODEL")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Print a model's graph, with the digests of our kernels."""
    _print(emulator.export_graph(model))


@graph.command(epilog="Example: superchip graph expand graph.json")
def expand(
    file: File,
    strict: Annotated[
        bool, typer.Option("--strict", help="Refuse unknown ops and policies.")
    ] = False,
    skip_digest_validation: Annotated[
        bool, typer.Option("--skip-digest-validation", help="Accept digests of any form.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a graph, and print its steps as one flat list."""
    _print(
        emulator.expand_graph(file, strict=strict, skip_digest_validation=skip_digest_validation)
    )


@graph.command(epilog="Example: superchip graph patch graph.json examples/swiglu.patch.json")
def patch(
    file: File,
    patch: Annotated[str, typer.Argument(help="A patch or a runtime profile.", metavar="PATCH")],
    layers: Annotated[
        int | None, typer.Option(help="The model's layers, if FILE does not say.", metavar="N")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the file with its graph patched."""
    _print(emulator.patch_graph(file, patch, layers=layers))


@graph.command(epilog="Example: superchip graph digest examples/swiglu.wgsl")
def digest(
    file: Annotated[str, typer.Argument(help="A WGSL file.", metavar="FILE")],
    entry: Annotated[str, typer.Option(help="Its entry point.", metavar="NAME")] = "main",
    as_json: JsonFlag = False,
) -> None:
    """Print the digest that pins a kernel."""
    from emulator.commands.graph import kernel_digest

    pin = kernel_digest(file, entry=entry)
    print(json.dumps({"entry": entry, "digest": pin}) if as_json else pin)


def _print(document: object) -> None:
    """Always as JSON, with each step and each list of layers on one line."""
    plain_list = r"\[\n\s+((?:[\"\d][^\n]*,\n\s+)*[\"\d][^\n]*)\n\s*\]"
    text = json.dumps(document, indent=2)
    print(re.sub(plain_list, lambda found: "[" + re.sub(r"\n\s+", " ", found[1]) + "]", text))
