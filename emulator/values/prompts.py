"""The user's own prompts."""

from emulator.options import RunOptions
from emulator.workloads.workload import refuse_together
from runtime.weights.assets import Assets
from topologies.errors import SuperchipError


def prompt_texts(options: RunOptions) -> list[str]:
    """Checked against the other options."""
    texts = [options.prompt] if isinstance(options.prompt, str) else options.prompt or []
    if texts:
        refuse_together(options, "prompt", "isl", "requests", "trace")
    refuse_together(options, "chat", "random_weights", "miniature")
    if options.chat and not texts:
        raise SuperchipError("--chat needs a --prompt.")
    if any("\ud800" <= character <= "\udfff" for text in texts for character in text):
        raise SuperchipError("A --prompt is not valid UTF-8 text.")
    return texts


def encode_prompts(options: RunOptions, assets: Assets, vocabulary: int) -> list[list[int]]:
    prompts = [assets.tokenizer.encode(text, chat=options.chat) for text in prompt_texts(options)]
    if any(token >= vocabulary for prompt in prompts for token in prompt):
        raise SuperchipError(f"The tokenizer gives ids beyond the vocabulary of {vocabulary:,}.")
    return prompts
