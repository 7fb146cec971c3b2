"""Several optimizers that act as one."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer


class CombinedOptimizer(Optimizer):
    """One object for a model's dense and sparse optimizers, for frameworks that expect one.

        CombinedOptimizer(torch.optim.Adam(model.parameters()), RowwiseAdagrad(model, lr=0.05))

    Its parameter groups are theirs, so a scheduler changes all of them.

    Args:
        optimizers: They may also come as one list.
    """

    def __init__(self, *optimizers: Optimizer | Iterable[Optimizer]) -> None:
        self.optimizers = separated(optimizers)
        if not self.optimizers or len({*self.optimizers}) < len(self.optimizers):
            raise ValueError("Pass at least one optimizer, and each of them once.")
        # A scheduler may rely on a setting only if every group has it.
        first, *others = (optimizer.defaults for optimizer in self.optimizers)
        shared = {key: x for key, x in first.items() if all(key in other for other in others)}
        # This sets up the hooks. PyTorch's constructor would want groups of its own.
        self.__setstate__({"defaults": shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        return {key: x for each in self.optimizers for key, x in each.state.items() if x}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("Add the group to one of `optimizers`, which will train it.")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call `closure` once, and then step each optimizer."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(states := state_dict.get("optimizers", ())) != len(self.optimizers):
            raise ValueError(
                f"The saved state is not of a CombinedOptimizer of {len(self.optimizers)}. Create "
                "it with the same optimizers, in the same order."
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers}


def separated(given: Any) -> list[Optimizer]:
    """List the optimizers in one, or in a list, with each combined one taken apart."""
    if isinstance(given, CombinedOptimizer):
        return list(given.optimizers)
    if isinstance(given, Optimizer):
        return [given]
    if isinstance(given, str | torch.Tensor) or not isinstance(given, Iterable):
        raise TypeError(f"Expected an optimizer, got {type(given).__name__}.")
    return [optimizer for each in given for optimizer in separated(each)]
