"""A pretrained text encoder as a bundle holds it: an ONNX graph and a tokenizer."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.artifact import layout
from recloom.artifact.stored import StoredModel
from recloom.errors import require_extra

_AT_ONCE = 32


class BundledEncoder:
    """Nothing is loaded until a text is encoded, since a side table comes with its vectors."""

    def __init__(self, stored: StoredModel, name: str, revision: str) -> None:
        self._stored, self._name, self._revision = stored, name, revision

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._stored, self._name, self._revision)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        require_extra("A bundle with a text encoder", "text", "onnxruntime", "tokenizers")
        import onnxruntime
        import tokenizers

        self._stored.manifest.verify(
            self._stored.folder, names := layout.text_encoder(self._revision)
        )
        graph, words = (str(self._stored.folder / name) for name in names)
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        return session, tokenizers.Tokenizer.from_file(words)

    def __call__(self, texts: list[str]) -> NDArray[np.float32]:
        return run_graph(*self._loaded, texts)


def run_graph(session: Any, tokenizer: Any, texts: list[str]) -> NDArray[np.float32]:
    """Texts of one length go together, so that no padding can change a vector."""
    tokens = [each.ids for each in tokenizer.encode_batch(texts)]
    lengths, parts, places = np.array([*map(len, tokens)]), [], []
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for chosen in np.split(alike, range(_AT_ONCE, len(alike), _AT_ONCE)):
            parts += session.run(None, {"ids": np.array([tokens[x] for x in chosen], np.int64)})
            places.append(chosen)
    vectors: NDArray[np.float32] = np.concatenate(parts)[np.concatenate(places).argsort()]
    return vectors
