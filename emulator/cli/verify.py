"""`superchip verify`."""

import typer

app = typer.Typer()
