"""From the options about speculation to its shape."""

from pathlib import Path
from typing import Any

from emulator.options import DeploymentOptions, ExpectedDrafts, flag
from parallelism.speculation import Speculation
from runtime.models.catalog import Model, find_model
from runtime.models.mtp import mtp_graph
from topologies.errors import SuperchipError

DEFAULTS: dict[str, Any] = {"draft_tokens": 3, "draft_paths": 1, "acceptance_rate": 0.7}
MOST_PADDING = 0.02
"""Models of one tokenizer pad their vocabularies differently, but by no more than this share."""


def draft_method(draft: str | Path | None) -> str | None:
    """`ngram`, `mtp`, `model`, or None for no speculation."""
    name = str(draft).strip().lower()
    return None if draft is None else name if name in ("ngram", "mtp") else "model"


def draft_settings(options: DeploymentOptions) -> dict[str, Any]:
    """With the defaults filled in."""
    given = {name: getattr(options, name) for name in DEFAULTS if hasattr(options, name)}
    if draft_method(options.draft):
        return {name: DEFAULTS[name] if value is None else value for name, value in given.items()}
    if stray := next((name for name, value in given.items() if value is not None), None):
        raise SuperchipError(f"{flag(stray)} needs a drafter: --draft ngram, mtp or a MODEL.")
    return {}


def speculation_of(
    options: DeploymentOptions, model: Model, drafter: Model | None = None
) -> Speculation | None:
    """`drafter` stands in for the model that `--draft` names."""
    method, settings = draft_method(options.draft), draft_settings(options)
    if not method:
        return None
    graph = None
    if method == "mtp":
        if not model.config.mtp_layers:
            raise SuperchipError(
                f"{model.name} has no multi-token-prediction layer. Use --draft ngram or a MODEL."
            )
        if not isinstance(options, ExpectedDrafts):
            raise SuperchipError(
                "--draft mtp can be timed by `simulate` and `plan`, but not executed. "
                "Use --draft ngram or a MODEL."
            )
        graph = mtp_graph(model, model.graph(options.weights, options.kv))
    elif method == "model":
        kv = model.precision(kv=options.kv).kv.name  # An engine has one format for both caches.
        graph = (drafter or draft_model(options, model)).graph(kv=kv)
    depth, paths = settings["draft_tokens"], settings["draft_paths"]
    return Speculation(depth, paths, settings.get("acceptance_rate"), graph, method == "mtp")


def draft_model(options: DeploymentOptions, model: Model) -> Model:
    try:
        drafter = find_model(str(options.draft))
    except SuperchipError as error:
        raise SuperchipError(f"--draft takes ngram, mtp or a MODEL. {error}") from error
    ours, theirs = model.config.vocabulary, drafter.config.vocabulary
    if abs(ours - theirs) > MOST_PADDING * ours:
        raise SuperchipError(
            f"{drafter.name} has a vocabulary of {theirs:,} and {model.name} of {ours:,}. "
            "A drafter must share the model's tokenizer."
        )
    return drafter
