"""Between text and tokens: a checkpoint's tokenizer, chat template and end tokens."""

import json
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NoReturn, Protocol

from topologies.documents import read_document, read_text
from topologies.errors import SuperchipError

FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]

# Some templates write today's date into the prompt. A fixed one keeps results repeatable.
TEMPLATE_DATE = date(2025, 1, 1)


class Tokenizer(Protocol):
    def encode(self, text: str, *, chat: bool = False) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class NoTokenizer:
    """For a checkpoint without one: it can run on random tokens, and shows their ids."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        raise SuperchipError(
            f"{self._folder} has no tokenizer.json. Use --isl in place of --prompt."
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return _numbered(tokens)


class ByteTokenizer:
    """For random weights, whose tokens mean nothing: a token for each byte of the prompt."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        return [byte % self._vocabulary for byte in text.encode()]

    def decode(self, tokens: Sequence[int]) -> str:
        return _numbered(tokens)


def _numbered(tokens: Sequence[int]) -> str:
    return "".join(f"<{token}>" for token in tokens)


class CheckpointTokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        self._folder = folder
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / FILES[0])).compile()
        except Exception as error:  # The library raises plain exceptions.
            raise SuperchipError(f"Cannot load {folder / FILES[0]}: {error}.") from error

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        if chat:
            text = render_chat(self._folder, text)
        encoding = self._tokenizer.encode(
            text, add_special_tokens=not chat, padding=None, truncation=None
        )
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def end_tokens(folder: Path, from_config: int | tuple[int, ...]) -> frozenset[int]:
    given = _settings(folder / "generation_config.json").get("eos_token_id")
    found = from_config if given is None else given
    return frozenset(found if isinstance(found, list | tuple) else [found])


def render_chat(folder: Path, message: str) -> str:
    """The prompt for one user message. The template is a stranger's, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings = _settings(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    template = read_text(file) if file.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    if not isinstance(template, str):
        raise SuperchipError("This model has no chat template. Leave out --chat.")

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **how: json.dumps(
        value, **({"ensure_ascii": False} | how)
    )
    special = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and token is not None
    }
    try:
        return sandbox.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            tools=None,
            raise_exception=refuse,
            strftime_now=TEMPLATE_DATE.strftime,
            **special,
        )
    except Exception as error:  # A template can fail in any way.
        raise SuperchipError(f"The model's chat template failed: {error}.") from error


def _settings(path: Path) -> dict[str, Any]:
    return read_document(path) if path.is_file() else {}
