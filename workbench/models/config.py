"""What a module's config and weights say about it: its size, its limit and its precision."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

_LIMIT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


def main_dtype(module: nn.Module) -> mx.Dtype:
    """The type of most floating-point weights or quantization scales, which activations take."""
    sizes = Counter({mx.float32: 0})
    for weight in dict(tree_flatten(module.parameters())).values():
        if mx.issubdtype(weight.dtype, mx.floating):
            sizes[weight.dtype] += weight.size
    return sizes.most_common(1)[0][0]


def stated_vocab_size(module: nn.Module, arguments: Mapping[str, Any]) -> int | None:
    """The config's, if the module bears it out. Configs may count a padded head or not."""
    size = (arguments.get("text_config") or arguments).get("vocab_size")
    parts = dict(module.named_modules())
    ends = [part for path, part in parts.items() if path.endswith("lm_head")] or [
        part for part in parts.values() if isinstance(part, nn.Embedding | nn.QuantizedEmbedding)
    ]
    is_stock = type(module).__call__.__module__.startswith("mlx_lm.")
    rows = [len(part["weight"]) for part in ends if "weight" in part]
    return size if is_stock and size in rows else None


def arguments_of(module: nn.Module) -> dict[str, Any]:
    """The dataclass that the module was built from, as a dict."""
    for part in module.modules():
        for name in ("args", "config"):
            arguments = getattr(part, name, None)
            if dataclasses.is_dataclass(arguments) and not isinstance(arguments, type):
                return dataclasses.asdict(arguments)
    return {}


def position_limit(config: Mapping[str, Any]) -> int | None:
    """How many positions the model is meant for, if its config says."""
    config = config.get("text_config") or config
    limit = next((config[name] for name in _LIMIT_NAMES if config.get(name)), None)
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if limit and "yarn" in (scaling.get("rope_type"), scaling.get("type")):
        # Users turn YaRN on by adding this block, and leave the stated limit as it was.
        trained = scaling.get("original_max_position_embeddings", limit)
        return max(limit, int(trained * scaling.get("factor", 1)))
    return limit
