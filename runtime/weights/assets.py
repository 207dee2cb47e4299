"""All that executing a model needs beside its shape. Each is fetched when first asked for."""

from functools import cached_property
from pathlib import Path

from runtime.weights import hub, text
from runtime.weights.checkpoint import INDEX, Checkpoint, weight_files
from runtime.weights.seeded import SeededWeights
from runtime.weights.source import WeightSource


class RandomAssets:
    def __init__(self, seed: int, vocabulary: int) -> None:
        self._seed = seed
        self.tokenizer: text.Tokenizer = text.ByteTokenizer(vocabulary)

    def weights(self) -> WeightSource:
        return SeededWeights(self._seed)

    def end_tokens(self) -> frozenset[int]:
        return frozenset()


class StoredAssets:
    def __init__(self, folder: Path, hub_id: str | None, eos: int | tuple[int, ...]) -> None:
        self._folder = hub.fetch(hub_id, [*text.FILES, INDEX]) if hub_id else folder
        self._hub_id, self._eos = hub_id, eos

    @cached_property
    def tokenizer(self) -> text.Tokenizer:
        if (self._folder / "tokenizer.json").is_file():
            return text.CheckpointTokenizer(self._folder)
        return text.NoTokenizer(self._folder)

    def weights(self) -> WeightSource:
        if self._hub_id:
            return Checkpoint(hub.fetch(self._hub_id, weight_files(self._folder)))
        return Checkpoint(self._folder)

    def end_tokens(self) -> frozenset[int]:
        return text.end_tokens(self._folder, self._eos)


Assets = RandomAssets | StoredAssets
