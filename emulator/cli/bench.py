"""`superchip bench`."""

import typer

app = typer.Typer()
