"""SASRec (Kang and McAuley, 2018), with later improvements.

Its layers are normalised first, attention fades with distance in place of positions (Press et al.,
2022, "ALiBi"), and it learns by a softmax. All layers but attention see just the events. For that,
several histories share each row of a block-diagonal mask.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from recloom.models.layers import Dropout
from recloom.models.retrieval.base import Encoder, Pairs

_SLOPES = (0.4, 0.02)  # One head looks at the last few items, and the other far back.
_NEVER = -1e4


class _Block(nn.Module):
    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.out = nn.Sequential(nn.Linear(dim, dim), Dropout(dropout))
        layers = nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        self.feed = nn.Sequential(nn.LayerNorm(dim), *layers, Dropout(dropout))

    def forward(self, tokens: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        tokens = tokens + self.out(attend(self.mix(tokens)))
        result: Tensor = tokens + self.feed(tokens)
        return result


class SASRec(Encoder):
    slopes: Tensor

    def __init__(self, dim: int, layers: int, dropout: float) -> None:
        super().__init__(dim, layers, dropout)
        if dim % len(_SLOPES):
            raise ValueError("It has two heads, so model.dim must be even.")
        self.start, self.dropout, self._gain = (
            nn.Parameter(torch.randn(dim)),
            Dropout(dropout),
            dim**0.5,
        )
        self.blocks = nn.ModuleList(_Block(dim, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)
        self.register_buffer("slopes", torch.tensor(_SLOPES)[:, None, None], persistent=False)

    def _mask(self, owners: Tensor) -> Tensor:
        """`owners` is `[rows, width]`, and says which history each place has."""
        places = torch.arange(owners.shape[1], device=owners.device)
        distances = places[:, None] - places
        fading = torch.where(distances < 0, _NEVER, -self.slopes * distances)
        return torch.where((owners[:, :, None] == owners[:, None])[:, None], fading, _NEVER)

    def _encoded(self, tokens: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        tokens = self.dropout.forward(tokens)
        for block in self.blocks:
            tokens = block(tokens, attend)
        return tokens

    def pairs(self, items: Tensor, starts: Tensor, lengths: Tensor, weights: Tensor) -> Pairs:
        """Each event is predicted from the place of the one before it, or from the start."""
        events = torch.arange(len(items), device=items.device)
        firsts = lengths.cumsum(0) - lengths
        tokens = (items.roll(1, 0) * self._gain).index_copy(
            0, firsts, self.start + self._gain * starts
        )
        begins, rows, width = _packed(lengths.cpu().numpy())
        shifts = torch.from_numpy(begins).to(items.device) - firsts
        histories = torch.repeat_interleave(lengths, output_size=len(items))
        places = events + shifts[histories]
        mask = self._mask(
            events.new_full([rows * width], -1).index_copy(0, places, histories).view(rows, width)
        )

        def attend(mixed: Tensor) -> Tensor:
            packed = mixed.new_zeros(rows * width, mixed.shape[1]).index_copy(0, places, mixed)
            return (
                _attention(packed.view(rows, width, mixed.shape[1]), mask)
                .flatten(0, 1)
                .index_select(0, places)
            )

        return Pairs(self.norm(self._encoded(tokens, attend)), events, events)

    def forward(self, items: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        present = nn.functional.pad((weights > 0).float(), (1, 0))
        counted = torch.cat([present[:, 1:], torch.ones_like(present[:, :1])], 1)
        tokens = nn.functional.pad(items * self._gain, (0, 0, 1, 0))
        tokens = torch.where(
            present[..., None] > 0, tokens, (self.start + self._gain * starts)[:, None]
        )
        mask = self._mask(counted)
        last: Tensor = self.norm(
            self._encoded(tokens, lambda mixed: _attention(mixed, mask))[:, -1]
        )
        return last


def _attention(mixed: Tensor, mask: Tensor) -> Tensor:
    heads = (part.unflatten(2, (len(_SLOPES), -1)).transpose(1, 2) for part in mixed.chunk(3, 2))
    queries, keys, values = heads
    seen = nn.functional.scaled_dot_product_attention(queries, keys, values, mask.to(mixed.dtype))
    return seen.transpose(1, 2).flatten(2)


def _packed(lengths: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Give each history's first place, and the rows' count and width. Short ones fill the gaps."""
    order, sizes = lengths.argsort(kind="stable").tolist(), lengths.tolist()
    begins, width = np.empty(len(sizes), np.int64), max(sizes, default=1)
    low, high, rows = 0, len(order) - 1, 0
    while low <= high:
        used = 0
        while low <= high and used + sizes[order[low]] <= width:
            is_long = used + sizes[order[high]] <= width
            chosen = order[high if is_long else low]
            begins[chosen], used = rows * width + used, used + sizes[chosen]
            low, high = low + (not is_long), high - is_long
        rows += 1
    return begins, rows, width
