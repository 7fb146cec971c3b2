"""Starting from an earlier run's weights and vocabularies."""

from pathlib import Path

import torch

from recloom.data.encoder import Encoder
from recloom.job.config import Config
from recloom.job.continuing import check_fits, stored_config
from recloom.job.model import RankingModel
from recloom.job.run_files import damaged_error
from recloom.job.run_folder import read_encoder, read_weights


class EarlierRun:
    def __init__(self, config: Config) -> None:
        self._folder = Path(config.training.init_from)
        earlier = stored_config(self._folder)
        check_fits(self._folder, earlier, config)
        self.encoder: Encoder = read_encoder(self._folder, earlier)
        self._weights = read_weights(self._folder)

    def initialise(self, model: RankingModel) -> None:
        """Each new id starts as the unknown id, so the model starts by scoring as it did before."""
        tables = {id(table) for table in model.embeddings.parameters()}
        for name, own in model.state_dict(keep_vars=True).items():
            saved = self._weights.get(name)
            kept = own[: len(saved)] if id(own) in tables and saved is not None else own
            if saved is None or kept.shape != saved.shape:
                raise damaged_error(self._folder, f"its weight {name} is absent or misshapen")
            with torch.no_grad():
                if id(own) in tables:
                    own[len(saved) :] = saved[0]
                kept.detach().copy_(saved)
