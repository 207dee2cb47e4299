"""`superchip graph`."""

import typer

app = typer.Typer()
