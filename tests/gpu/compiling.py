"""Compiles, for one architecture, every kernel that some operators launch. No GPU is needed.

Prints a JSON object for each. It has a process of its own, without the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from recloom import embedding
from recloom.embedding import BatchedEmbedding, Table, kernels
from recloom.embedding.kernels.gpu import backend, update_launch
from tests.embedding.test_optimizer_rules import VARIANTS

HALVES = torch.bfloat16, torch.float16


def step(tables, optimizer="RowwiseAdagrad", weighted=False, dtype=torch.int64, **options):
    op = BatchedEmbedding(tables)
    optimizer = getattr(embedding, optimizer)(op, **options)
    ids = 1024 * len(tables)
    weights = torch.ones(ids, requires_grad=True) if weighted else None
    inputs = torch.zeros(ids, dtype=dtype), torch.arange(ids + 1, dtype=dtype)
    op(*inputs, weights).sum().backward()
    optimizer.grad_norm() if weighted else None
    optimizer.step()
    return op, inputs


def cases():
    for dim in (16, 32, 64, 128):
        yield "standard", lambda dim=dim: step([Table("t", 9, dim)])
    yield "standard", lambda: step([Table("t", 9, 128, dtype=HALVES[0])], dtype=torch.int32)
    for name, options in VARIANTS[8:]:
        yield name, lambda n=name, o=options: step([Table("t", 9, 64)], n, **o)
    kinds = zip(("sum", "mean", "none"), (torch.float32, *HALVES), (10, 12, 16), strict=True)
    mixed = [Table(pooling, 9, dim, pooling, dtype=dtype) for pooling, dtype, dim in kinds]
    yield "mixed", lambda: step(mixed, weighted=True)
    yield "nearest", lambda: step(mixed[1:], stochastic_rounding=False)
    yield "extremes", lambda: step([Table("a", 9, 1), Table("b", 9, 1030)], "LAMB")
    yield "quantized", quantized
    yield "wide keys", wide_keys


def quantized():
    op, inputs = step([Table("t", 9, 64)])
    for bits in (8, 4):
        embedding.quantize(op, bits)(*inputs)


def wide_keys():
    op = BatchedEmbedding([Table("t", 9, 64)])
    optimizer, op._fault_log.hold = embedding.SGD(op), torch.zeros(())
    op(torch.zeros(1024, dtype=torch.int64), torch.arange(1025)).sum().backward()
    with mock.patch.object(update_launch, "NARROW_KEYS", 0):
        optimizer.step()


def describe(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.", ptx)),
        "wide_stores": len(re.findall(r"st\.global\S*\.v4\.", ptx)),
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.\S+", ptx))),
    }


def main(capability):
    target, seen = GPUTarget("cuda", capability, 32), set()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )

    def launch(kernel, grid, *arguments, **options):
        if kernel.__name__ == "check":  # whose copy of the offsets the host may read
            arguments[4].copy_(arguments[1])
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps({"case": case, **describe(compiled)}), flush=True)

    kernels._tuned = lambda device: backend
    backend.launch = update_launch.launch = launch
    for case, run in cases():  # noqa: B007  (`launch` reads it)
        run()


if __name__ == "__main__":
    main(int(sys.argv[1]))
