"""The tables that one kernel launch updates."""

import warnings
import zlib
from typing import Any

import torch

from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.interface import Tables, Targets


class Cohort:
    """Tables with the same settings and step count.

    It is kept between steps: checking it is far cheaper than preparing each table again.
    """

    def __init__(
        self,
        group: dict[str, Any],
        tables: Tables,
        states: dict[int, dict[str, Any]],
        names: list[str],
    ) -> None:
        self.group = group
        self._states, self._names = list(states.values()), names
        self._weights = [tables.weights[number] for number in states]
        self._parameters = [tables.parameters[number] for number in states]
        self._addresses = self._state_addresses()
        self._rounds = any(weight.dtype != torch.float32 for weight in self._weights)
        tensors = [{name: state[name].detach() for name in names} for state in self._states]
        self.targets = Targets(tables, list(states), tensors)

    def _state_addresses(self) -> list[int]:
        return [state[name].data_ptr() for name in self._names for state in self._states]

    def is_current(self) -> bool:
        """Whether the optimizer's state, which users may edit, is still what this was made from."""
        try:
            steps = {state["step"] for state in self._states}
            return len(steps) == 1 and self._state_addresses() == self._addresses
        except KeyError:
            return False

    @property
    def next_step(self) -> int:
        return int(self._states[0]["step"]) + 1

    @property
    def seed(self) -> int | None:
        """The next step's seed for stochastic rounding."""
        if not (self._rounds and self.group["stochastic_rounding"]):
            return None
        return int(rounding.mix(zlib.crc32(f"{self.group['seed']} {self.next_step}".encode())))

    def advance(self) -> None:
        """Record that the kernels have updated the tables."""
        torch.autograd.graph.increment_version(self._weights)
        for state in self._states:
            state["step"] += 1
        if any(parameter.grad is not None for parameter in self._parameters):
            warnings.warn(
                "A table has a dense .grad, from using its weight outside a lookup. Sparse "
                "optimizers do not apply that: give the table to a torch.optim optimizer too.",
                stacklevel=1,
            )

    def retreat(self) -> None:
        """Take back the count of a step that a GPU withheld."""
        for state in self._states:
            state["step"] -= 1
