"""Downloads from the Hugging Face Hub."""

import re
from contextlib import nullcontext
from pathlib import Path

from topologies.errors import SuperchipError


class HubError(SuperchipError):
    """The Hub cannot be reached, or will not give the model."""


def fetch(model: str, files: list[str]) -> Path:
    """The cache folder that holds those of `files` that the model has."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or model.endswith(".json"):
        raise SuperchipError(
            f"{model} is not a file, a folder or a Hugging Face id (owner/name). "
            "`superchip models` lists the built-in shapes."
        )
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        weights = (name for name in files if name.endswith(".safetensors"))
        slow = any(not try_to_load_from_cache(model, name) for name in weights)
        with nullcontext() if slow else disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=files))
    except GatedRepoError as error:
        raise HubError(
            f"{model} is gated. Accept its licence on the Hub and run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise HubError(f"The Hugging Face Hub has no public model {model}.") from error
    except Exception as error:  # The client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise HubError(
            f"Cannot get {model} from the Hugging Face Hub ({cause}). "
            "Check the id and the network, or give a local folder."
        ) from error
