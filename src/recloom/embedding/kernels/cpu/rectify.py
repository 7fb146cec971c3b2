"""A layer's bias and ReLU in one pass over its output, and their gradients in another."""

import functools
from typing import Any

import numpy as np
import torch

from recloom._native import compiler
from recloom._native.builder import F32, Function
from recloom._torch import memory
from recloom.embedding.kernels.cpu.blocks import BLOCK, BLOCK_FIELDS, run_blocks
from recloom.embedding.kernels.cpu.rows import tiles
from recloom.embedding.kernels.layout import record_type

_ARRAYS = ("outputs", "bias", "gradient", "passed")
_JOB = record_type(*BLOCK_FIELDS, *_ARRAYS)
_Job: Any = np.ctypeslib.as_ctypes_type(_JOB)


@functools.cache
def _routine(width: int, backward: bool) -> int:
    """In backward, `bias` has a row of sums for each block, so threads cannot change the result."""
    function = Function(3)
    job, begin, end = function.arguments
    outputs, bias, gradient, passed = (job.field(_JOB, name) for name in _ARRAYS)
    sums = bias + (begin >> (BLOCK.bit_length() - 1)) * (4 * width)
    with function.loop(begin, end) as sample:
        row = sample * (4 * width)
        for tile in tiles(function, width):
            for piece in tile:
                output = piece.load(outputs + row)
                if not backward:
                    piece.store(outputs + row, (output + piece.load(bias)).clamp(min=0))
                    continue
                zeros = function.constant(F32, 0, piece.width)
                own = output.compare("<=", 0).select(zeros, piece.load(gradient + row))
                piece.store(passed + row, own)
                piece.store(sums, piece.load(sums) + own)
    return compiler.routine_address(function.finish())


def _run(backward: bool, *arrays: torch.Tensor) -> None:
    samples, width = arrays[0].shape
    addresses = (array.data_ptr() for array in arrays)
    run_blocks(_Job(0, samples, _routine(width, backward), *addresses), samples * width)


def forward(outputs: torch.Tensor, bias: torch.Tensor) -> None:
    """Change `outputs` in place. Here and below, all are contiguous float32."""
    _run(False, outputs, bias)


def backward(outputs: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the gradient before the ReLU, and the bias's."""
    passed = memory.empty(outputs.shape)
    sums = outputs.new_zeros(-(-len(outputs) // BLOCK), outputs.shape[1])
    _run(True, outputs, sums, gradient, passed)
    return passed, sums.sum(0)
