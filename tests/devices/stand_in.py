"""A device that computes on the CPU and, as a GPU does, refuses to mix its tensors with the host's.

PyTorch has room for one such device in a process, so only subprocesses import this.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
aten = torch.ops.aten
_MAY_MIX = (aten.copy_, aten._to_copy)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        remote = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        remote.values = values
        return remote

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("NumPy cannot read a device's memory.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    wanted = kwargs.get("device")
    is_remote = any(isinstance(x, Remote) for x in tensors)
    if not is_remote and getattr(wanted, "type", None) != DEVICE.type:
        return function(*args, **kwargs)
    kind = function.overloadpacket
    allowed = kind in _MAY_MIX or (kind in _TAKE_HOST_INDICES and isinstance(args[0], Remote))
    if is_remote and not allowed and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{function} was given tensors on two devices.")
    plain, options = tree_map_only(Remote, lambda x: x.values, (args, kwargs))
    result = function(*plain, **options | ({"device": "cpu"} if wanted is not None else {}))
    if getattr(wanted, "type", None) == "cpu":
        return result
    if kind is aten.copy_:
        return args[0]
    wrapped = tree_map(_moved, result)
    return None if result is None else return_and_correct_aliasing(function, args, kwargs, wrapped)


def _moved(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64 and not StandIn.has_float64:
        raise TypeError("This device has no float64.")
    return Remote(value)


class StandIn(TorchDispatchMode):
    """Within this mode, tensors can be made on the device and moved to it."""

    has_float64 = True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


# `torch.tensor` moves its result without regard for any mode.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: _moved(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)
_library.impl(
    "_copy_from", lambda source, target, *_: (target.values.copy_(source), target)[1], "PrivateUse1"
)
