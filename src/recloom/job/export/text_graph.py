"""A pretrained text encoder as an ONNX graph from token ids to vectors, with its tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from recloom.artifact import layout
from recloom.errors import UserError, require_extra
from recloom.job.export.onnx_graph import PACKAGES, exported
from recloom.job.text_encoder import PretrainedEncoder, loaded
from recloom.serving.text_encoder import run_graph

_CHECKED = ["The Quiet River (1999)", "ça va? 東京", "a", "word " * 600]
_TOLERANCE = 1e-4


class _Graph(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> Any:
        features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return self.model(features)["sentence_embedding"]


def write(name: str, revision: str, folder: Path) -> None:
    require_extra("Exporting a text encoder", "onnx", *PACKAGES)
    import onnxruntime
    import tokenizers

    model, (graph, words) = loaded(name, revision), layout.text_encoder(revision)
    tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length)
    tokenizer.save(str(folder / words))
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    try:
        program = exported(
            _Graph(model),
            {"ids": torch.ones(3, 5, dtype=torch.int64)},
            {"ids": sizes},
            ["ids"],
            "vectors",
        )
    except ValueError as error:
        raise UserError(f"The text encoder {name!r} cannot be put in ONNX: {error}.") from None
    program.save(folder / graph, external_data=False)
    session = onnxruntime.InferenceSession(folder / graph, providers=["CPUExecutionProvider"])
    own = PretrainedEncoder(None, name, revision)(_CHECKED)
    if not (gap := np.abs(run_graph(session, tokenizer, _CHECKED) - own).max()) <= _TOLERANCE * max(
        np.abs(own).max(), 1
    ):
        raise UserError(
            f"The graph of the text encoder {name!r} differs from it by {gap:.2g}, so nothing was "
            "written. Train with another encoder."
        )
