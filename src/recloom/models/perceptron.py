"""Linear layers with ReLUs, which on a CPU run as one step each."""

from typing import Any

import torch
from torch import nn

from recloom._torch import memory, private
from recloom._torch.plain import is_plain
from recloom.embedding.operator.inputs import plain

_LEAST_OUTPUTS = 1 << 17  # Fewer stay in the cache, where PyTorch's separate passes are cheap.


class Perceptron(nn.Sequential):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        layers = list(self)
        while layers:
            layer = layers.pop(0)
            if layers and _can_fuse(layer, layers[0], input):
                input = _Rectified.apply(input, layer.weight, layer.bias)
                del layers[0]
            else:
                input = layer(input)
        return input


def _can_fuse(layer: Any, following: nn.Module, input: torch.Tensor) -> bool:
    return (
        (type(layer), type(following)) == (nn.Linear, nn.ReLU)
        and layer.bias is not None
        and is_plain(input, layer.weight.data, layer.bias.data)
        and input.dim() == 2
        and input.shape[0] * layer.out_features >= _LEAST_OUTPUTS
        and layer.bias.shape == layer.weight.shape[:1]
        and not (torch.is_autocast_enabled("cpu") or private.has_hooks(layer, following))
    )


class _Rectified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        from recloom.embedding.kernels.cpu import rectify  # This loads Numba.

        outputs = torch.mm(input, weight.T, out=memory.empty((len(input), len(weight))))
        rectify.forward(outputs, plain(bias))
        ctx.save_for_backward(input, weight, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from recloom.embedding.kernels.cpu import rectify

        input, weight, outputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted.
            passed = gradient * (outputs > 0)
            return passed @ weight, passed.T @ input, passed.sum(0)
        (passed, of_bias), of_input = rectify.backward(plain(outputs), plain(gradient)), None
        if ctx.needs_input_grad[0]:
            of_input = torch.mm(passed, weight, out=memory.empty(input.shape))
        return of_input, passed.T @ input, of_bias
