"""A forest in ONNX's own operators for trees and for maps, which are far quicker than gathers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recloom.models.trees.forest import Forest
from recloom.models.trees.statistics import KEY_BASE

_NO_SPLIT = float(np.finfo(np.float32).max)
_DOMAIN, _VERSION = "ai.onnx.ml", 3


class ForestGraph(nn.Module):
    """It is traced with bare operators, since their attributes are long. `complete` adds those."""

    def __init__(self, forest: Forest, tasks: int) -> None:
        super().__init__()
        self._trees, self._tasks, self.features = len(forest), tasks, forest.features
        self._own = own = {name: x.numpy() for name, x in forest.named_buffers()}
        self._has_pairs, limits = bool(len(own["pairs"])), own["limits"]
        self.limits: Tensor = nn.Buffer(forest.limits)
        if self._has_pairs:
            # Each statistic gets a range of keys, so that one map serves them all.
            widths = limits[own["pairs"][:, 1]]
            firsts = np.append(0, (limits[own["pairs"][:, 0]] * widths).cumsum()[:-1])
            owners = np.repeat(np.arange(len(widths)), np.diff(own["bounds"])[:, 0])
            left, right = np.divmod(own["keys"], KEY_BASE)
            self._keys = firsts[owners] + left * widths[owners] + right
            self.left, self.right, self.widths, self.firsts = (
                nn.Buffer(torch.tensor(x)) for x in (*own["pairs"].T, widths, firsts)
            )
            self.statistics: Tensor = nn.Buffer(nn.functional.pad(forest.statistics, (0, 0, 1, 0)))

    def __len__(self) -> int:
        return self._trees

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        ids = ids * (ids < self.limits)
        parts = [dense, ids.float()]
        if self._has_pairs:
            left, right = ids.index_select(1, self.left), ids.index_select(1, self.right)
            keys = self.firsts + left * self.widths + right
            places = _operator("LabelEncoder", keys, keys.shape[1])
            parts.append(nn.functional.embedding(places, self.statistics).flatten(1))
        return _operator("TreeEnsembleRegressor", torch.cat(parts, 1), self._tasks)

    def complete(self, program: torch.onnx.ONNXProgram) -> None:
        from onnxscript import ir

        for node in (x for x in program.model.graph if x.domain == _DOMAIN):
            given = self._map() if node.op_type == "LabelEncoder" else self._nodes()
            for name, value in given.items():
                listed = value.ravel().tolist() if isinstance(value, np.ndarray) else value
                node.attributes[name] = ir.convenience.convert_attribute(name, listed)

    def _map(self) -> dict[str, Any]:
        places = np.arange(1, len(self._keys) + 1)
        return {"keys_int64s": self._keys, "values_int64s": places, "default_int64": 0}

    def _nodes(self) -> dict[str, Any]:
        """A node that sends every row to the left, as padding does, is passed over."""
        own, nodes, leaves = self._own, [], []
        inner = own["columns"].shape[1]
        trees = zip(
            *(own[x].tolist() for x in ("columns", "thresholds", "leaves", "tasks")), strict=True
        )
        for tree, (columns, thresholds, values, task) in enumerate(trees):
            waiting = [0]
            for number, at in enumerate(waiting):
                while at < inner and thresholds[at] >= _NO_SPLIT:
                    at = 2 * at + 1
                if at < inner:
                    children = len(waiting), len(waiting) + 1
                    nodes.append(
                        (tree, number, "BRANCH_LEQ", columns[at], thresholds[at], *children)
                    )
                    waiting += [2 * at + 1, 2 * at + 2]
                else:
                    nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0))
                    leaves.append((tree, number, task, values[at - inner]))
        names = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
        keys = [f"nodes_{x}" for x in names]
        keys += [f"target_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
        lists = map(list, (*zip(*nodes, strict=True), *zip(*leaves, strict=True)))
        return dict(zip(keys, lists, strict=True)) | {"n_targets": self._tasks}


def _operator(name: str, values: Tensor, width: int) -> Tensor:
    shape, path = (values.shape[0], width), f"{_DOMAIN}::{name}"
    return torch.onnx.ops.symbolic(
        path, [values], dtype=values.dtype, shape=shape, version=_VERSION
    )
