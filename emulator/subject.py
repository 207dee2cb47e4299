"""The model that a command's options name."""

from emulator.options import DeploymentOptions
from runtime.models.catalog import Model, find_model


def model_of(options: DeploymentOptions, *, files: bool = False) -> Model:
    """With `files`, a Hub id is looked up there even if its shape is built in."""
    return find_model(options.model, files=files)
