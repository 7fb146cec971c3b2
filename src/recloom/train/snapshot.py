"""Everything that a run needs to go on as if it had never stopped."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from recloom.embedding import SparseOptimizer
from recloom.errors import UserError
from recloom.train.feed import Feed
from recloom.train.hook import Hook
from recloom.train.hooks.non_finite_guard import raise_deferred_errors
from recloom.train.setup import Setup
from recloom.train.state import LoopState, Mean, Position
from recloom.train.storage import shards
from recloom.train.storage.tree import copied


def _named_hooks(hooks: Sequence[Hook]) -> Iterator[tuple[str, Hook]]:
    """These names are part of the format: a class's name, and a number if it is used again."""
    seen: Counter[str] = Counter()
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} {seen[name]}", hook


def hook_states(hooks: Sequence[Hook]) -> dict[str, Any]:
    """Copy the hooks' states. Large tensors are shared, so later changes to them do show."""
    states = {name: hook.state_dict() for name, hook in _named_hooks(hooks)}
    return dict(copied(states, large=False))


def _description(setup: Setup, feed: Feed) -> dict[str, Any]:
    """Describe what a resumed run must share with the saved one."""
    return {
        "the optimizers": [type(optimizer).__name__ for optimizer in setup.optimizers],
        "the number of batches in an epoch": feed.count,
        "which optimizers have a schedule": [each is not None for each in setup.schedules],
        "accumulate": setup.accumulate,
        "having train_metrics": setup.train_metrics is not None,
    }


def take(setup: Setup, hooks: Sequence[Hook], state: LoopState, feed: Feed) -> dict[str, Any]:
    """The snapshot's large tensors are the live ones, so it must be written at once."""
    raise_deferred_errors(setup.model, hooks)
    modules = setup.model.named_modules()
    return {
        "description": _description(setup, feed),
        "position": dataclasses.asdict(state.position),
        "train_loss": [float(state.train_loss.total), state.train_loss.rows],
        "model": setup.model.state_dict(),
        "in_eval_mode": [name for name, module in modules if not module.training],
        "optimizers": [optimizer.state_dict() for optimizer in setup.optimizers],
        "train_metrics": None if setup.train_metrics is None else setup.train_metrics.state_dict(),
        "hooks": state.hooks_before_validation or hook_states(hooks),
        "batches": feed.state_dict(),  # with the random state, which decides them
    }


def restore(
    setup: Setup, hooks: Sequence[Hook], state: LoopState, feed: Feed, saved: dict[str, Any]
) -> None:
    """The tensors of `saved` are mapped from a file, so all that is kept is copied from them."""
    _check(_description(setup, feed), saved["description"])
    both = shards.whole_weights(setup.model), shards.saved_weights(saved)
    now, then = (shards.of_fixed_shape(weights, setup.model) for weights in both)
    _check(_shapes(now, before_loading=True), _shapes(then))
    group, ranks_then = setup.process_group, len(saved.get("parts", [None]))
    if group.size > 1 or ranks_then > 1:
        saved = shards.join(saved, setup.model, setup.optimizers, group.rank)
    position = state.position = Position(**saved["position"])
    state.train_loss, state.resumed = Mean(*saved["train_loss"]), True
    setup.model.load_state_dict(saved["model"])
    in_eval_mode = set(saved["in_eval_mode"])
    for name, module in setup.model.named_modules():
        module.training = name not in in_eval_mode
    for optimizer, own in zip(setup.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(own if isinstance(optimizer, SparseOptimizer) else copied(own))
    if setup.train_metrics is not None and group.size == ranks_then:
        setup.train_metrics.load_state_dict(copied(saved["train_metrics"]))
    elif setup.train_metrics is not None:
        setup.train_metrics.reset()
        if not (group.rank or position.epoch_done):
            warnings.warn(
                "The number of ranks has changed, so this epoch's training metrics cover only the "
                "steps from here on.",
                stacklevel=1,
            )
    for name, hook in _named_hooks(hooks):
        defaults = hook.state_dict()
        if name in saved["hooks"]:
            hook.load_state_dict(defaults | copied(saved["hooks"][name]))
        elif defaults:
            warnings.warn(f"The checkpoint has no hook {name}, so it starts afresh.", stacklevel=1)
    used = None if position.epoch_done else position.batches
    feed.resume(copied(saved["batches"]), position.epoch, used)
    if group.rank >= ranks_then:
        # A new rank has loaded rank 0's random state, and would drop out the same units.
        torch.manual_seed(int(torch.randint(2**31, ())) + group.rank)


def _shapes(weights: Mapping[str, Any], before_loading: bool = False) -> dict[str, Any]:
    """A lazy parameter or an empty buffer has no shape yet, and gets `...`, which matches any."""
    return {
        f"the model's {name!r}": ...
        if is_lazy(value) or (before_loading and value.shape == (0,))
        else f"{list(value.shape)} {value.dtype}"
        for name, value in weights.items()
        if isinstance(value, torch.Tensor)
    }


def _check(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for key in {**own, **saved}:
        now, then = own.get(key, "absent"), saved.get(key, "absent")
        if now is not ... and now != then:
            raise UserError(
                f"Cannot resume: {key} was {then}, and is now {now}. Restore that, or start a new "
                "run in another folder."
            )
