"""Pretrained models, from the Hugging Face Hub or a folder."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from mlx.utils import tree_map_with_path
from mlx_lm import utils
from mlx_lm.models import gpt2

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, one_of
from workbench.models.model import Model

_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}


def load(
    name: PathLike,
    *,
    kernels: bool = True,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load any mlx-lm model by hub id or folder. A download shows a progress bar.

    A model that is already on disk opens without the network; name a `revision` (such as
    "main") to ask the hub. `dtype` converts the weights. `kernels=False` runs stock MLX on a CPU.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise WorkbenchError(f"{name} is a folder, which has no revision. Leave revision out.")
        folder = folder.resolve()
        source = str(folder)
    else:
        source = str(name)
        folder = _snapshot(source, revision)
        revision = folder.name
    try:
        module, config = utils.load_model(
            folder, get_model_classes=_classes, trust_remote_code=trust_remote_code
        )
        # Without tokenizer files, transformers makes up an empty tokenizer.
        has_tokenizer = any(folder.glob("*token*")) or (folder / "vocab.json").exists()
        options = {"trust_remote_code": trust_remote_code}
        eos = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
        tokenizer = utils.load_tokenizer(folder, options, eos) if has_tokenizer else None
        defaults = folder / "generation_config.json"
        generation_config = json.loads(defaults.read_bytes()) if defaults.exists() else {}
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise WorkbenchError(
            f"Cannot load {name}: {error!s:.300}\nA model needs config.json and whole "
            "model*.safetensors files, in an architecture that mlx-lm has."
        ) from error
    if dtype is not None:
        set_dtype(module, dtype)
    model = Model(
        module,
        tokenizer,
        kernels=kernels,
        name=str(name),
        revision=revision,
        config=config,
        generation_config=generation_config,
    )
    model.recipe = partial(load, source, kernels=kernels, dtype=dtype, revision=revision, **options)
    return model


def set_dtype(module: nn.Module, dtype: str) -> None:
    """Convert the floating-point weights, except those that the architecture keeps precise."""
    target = _DTYPES[one_of("dtype", str(dtype).removeprefix("mlx.core."), _DTYPES)]
    may_cast = getattr(module, "cast_predicate", None) or (lambda _: True)
    module.update(
        tree_map_with_path(
            lambda path, weight: (
                weight.astype(target)
                if mx.issubdtype(weight.dtype, mx.floating) and may_cast(path)
                else weight
            ),
            module.parameters(),
        )
    )


def _snapshot(name: str, revision: str | None) -> Path:
    download = partial(
        snapshot_download, name, revision=revision, allow_patterns=utils.DEFAULT_ALLOW_PATTERNS
    )
    try:
        if revision is None:
            try:
                return Path(download(local_files_only=True))
            except FileNotFoundError:  # Absent or incomplete.
                pass
        return Path(download())
    except hub_errors.HFValidationError:
        problem = "it is neither a folder nor a hub id of the form owner/name"
    except hub_errors.GatedRepoError:
        problem = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except hub_errors.RevisionNotFoundError:
        problem = f"it has no revision {revision!r}. Name a branch, a tag or a commit"
    except hub_errors.RepositoryNotFoundError:
        problem = "no folder or public hub model has that name. Check the spelling"
    except OSError as error:
        problem = (
            "it is not on disk, and the hub is out of reach or refused it. Check the name and the "
            f"network, or use wb.tiny offline ({error.__cause__ or error!s:.200})"
        )
    raise WorkbenchError(f"Cannot load the model {name!r}: {problem}.")


class _GPT2(gpt2.Model):
    """Also reads the weight names that distilgpt2 and most fine-tuned GPT-2s are saved under."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        kept = {
            name.removeprefix("transformer."): weight
            for name, weight in weights.items()
            if not name.endswith(".attn.masked_bias")
        }
        if "lm_head.weight" in kept and mx.array_equal(kept["lm_head.weight"], kept["wte.weight"]):
            del kept["lm_head.weight"]
        # mlx-lm leaves its matrices as transposed views, which the CPU kernels would copy.
        return {name: mx.contiguous(weight) for name, weight in super().sanitize(kept).items()}


def _classes(config: dict[str, Any]) -> tuple[type, type]:
    module, arguments = utils._get_classes(config)
    return (_GPT2 if module is gpt2.Model else module), arguments
