"""An mlx-lm module with its tokenizer, limits and identity."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from workbench.errors import WorkbenchError
from workbench.models import device, identity
from workbench.models.config import arguments_of, main_dtype, position_limit, stated_vocab_size
from workbench.models.measurements import Measurements
from workbench.models.rounding import Rounding, relative_error
from workbench.models.stock_pass import StockPass
from workbench.models.tapped_pass import TappedPass
from workbench.models.text.chat_format import ChatFormat, chat_format_of
from workbench.models.text.prompts import Prompt, PromptLike, encode_chat, encode_text
from workbench.models.text.tokens import vocabulary_of
from workbench.sampling.vocabulary import Vocabulary

_PROBE_PREFIXES = (1, 2, 5)  # One token takes other kernels than several do.
_LARGEST_FLOOR = 2**-5  # Past a few steps of bfloat16, a difference is a fault and not rounding.

T = TypeVar("T")


class Model:
    """A language model. `wb.load` and `wb.tiny` make one; so does any mlx-lm module of your own.

    The module is put in evaluation mode and otherwise left as it is. If you change it later, its
    fingerprint follows. Without a tokenizer, prompts are token ids and nothing ends a run early.
    `kernels=False` runs stock MLX on a CPU too.
    """

    def __init__(
        self,
        module: nn.Module,
        tokenizer: Any = None,
        *,
        kernels: bool = True,
        name: str | None = None,
        revision: str | None = None,
        config: Mapping[str, Any] | None = None,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module) or not (
            hasattr(module, "layers") or hasattr(module, "make_cache")
        ):
            raise WorkbenchError(
                f"Model takes a whole mlx-lm module, with its layers, not {module!r:.60}. For a "
                "name, use wb.load."
            )
        if tokenizer is not None and not isinstance(tokenizer, TokenizerWrapper):
            if not hasattr(tokenizer, "convert_tokens_to_string"):
                raise WorkbenchError(
                    f"tokenizer cannot be {tokenizer!r:.60}. Pass one from mlx_lm.load or from "
                    "transformers' AutoTokenizer."
                )
            tokenizer = TokenizerWrapper(tokenizer)
        device.check_process()
        module.eval()
        mx.eval(module.state)  # Other threads cannot evaluate this thread's pending arrays.
        self.module = module
        self.tokenizer = tokenizer
        self._arguments = arguments_of(module)
        config = config or self._arguments
        self.model_type: str = config.get("model_type", type(module).__name__)
        self.name = name or self.model_type
        self.revision = revision
        self.generation_config = dict(generation_config or {})
        # A purely recurrent model has no positions, whatever its config says.
        recurrent = all(isinstance(layer, ArraysCache) for layer in self.make_cache())
        self.max_positions = None if recurrent else position_limit(config)
        self._configured_positions = self.max_positions  # A user's own limit is no other model.
        self.kernels = bool(kernels) and mx.default_device() == mx.cpu
        self.tokens_processed = 0
        self.lock = threading.RLock()
        # For each: whether it wants hidden states and attention, and what takes the pass.
        self.open_taps: tuple[tuple[bool, bool, Callable[[TappedPass], None]], ...] = ()
        self.recipe: Callable[[], Model] | None = None
        self._measurements = Measurements(module)
        self._given_fingerprint: str | None = None
        self._hash_weights = identity.WeightHasher()
        self._hash_weights(module)  # Now, as part of loading, so that no first token waits for it.

    def __repr__(self) -> str:
        limit = f"{self.max_positions:,} positions" if self.max_positions else "no position limit"
        path = "CPU kernels" if self.kernels else "stock MLX"
        return f"<Model {self.name}: {self.vocab_size:,} tokens, {limit}, {path}>"

    @cached_property
    def vocab_size(self) -> int:
        """How many logits the model gives."""
        stated = stated_vocab_size(self.module, self._arguments)
        return stated or self.probe([[0]], self.make_cache()).shape[-1]

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end a run."""
        eos = self.tokenizer.eos_token_ids if self.tokenizer is not None else ()
        return tuple(sorted(token for token in eos if 0 <= token < self.vocab_size))

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The bytes of each token, or None without a tokenizer."""
        if self.tokenizer is None:
            return None
        return vocabulary_of(self.tokenizer, self.vocab_size, self.eos_ids)

    @cached_property
    def skips_thinking(self) -> bool:
        """Whether the chat template closes the thinking block unless it is given `think=True`."""
        try:
            return self.chat_format.thinks and self.encode("?", chat=True).in_answer
        except WorkbenchError:  # There is no template, or it needs more than this.
            return False

    @cached_property
    def chat_format(self) -> ChatFormat:
        """How the model marks thinking and tool calls."""
        return ChatFormat() if self.tokenizer is None else chat_format_of(self.tokenizer)

    @property
    def fingerprint(self) -> str:
        """The model's weights, its settings and its logits on a short probe, unless you set it.

        Within a process, equal models have equal fingerprints. Check a saved one with `mismatch`.
        """
        return self._given_fingerprint or self.once(self._take_fingerprint)

    @fingerprint.setter
    def fingerprint(self, name: str) -> None:
        self._given_fingerprint = str(name)

    def mismatch(self, fingerprint: object) -> str | None:
        """None if a saved `fingerprint` is this model's within rounding, else how this differs."""
        is_version_1 = "." not in str(fingerprint) and not self._given_fingerprint
        if is_version_1 and fingerprint == self.once(self._take_version_1_fingerprint):
            return None
        return identity.mismatch(fingerprint, self.fingerprint)

    @property
    def rounding(self) -> Rounding:
        """How far rounding alone moves this model's logits on this device."""
        return self.once(self._measure_rounding)

    @property
    def precision(self) -> mx.Dtype:
        """The dtype of its activations."""
        return self.once(self._run_probe)[1]

    @property
    def half_precision(self) -> bool:
        """Whether activations have 16 bits."""
        return self.precision != mx.float32

    def once(self, measure: Callable[[], T], name: str | None = None) -> T:
        """What `measure` gives, kept under `name` or its own until the module changes."""
        device.check_process()
        with self.lock:
            return self._measurements.get(name or measure.__name__, measure)

    def probe_again(self) -> None:
        """Before reusing stored state, see whether a global has changed what the module does."""

        def holds(probed: tuple[np.ndarray, mx.Dtype]) -> bool:
            return probed[0].tobytes() == self._run_probe()[0].tobytes()

        with self.lock:
            self._measurements.verify("_run_probe", holds)

    def _take_fingerprint(self) -> str:
        weights = self._hash_weights(self.module)  # First: a layer may keep the probe's arrays.
        logits, dtype = self.once(self._run_probe)
        settings = arguments_of(self.module), identity.layer_settings(self.module), str(dtype)
        half = dtype != mx.float32
        return identity.fingerprint_of(weights, settings, logits, Rounding.of(dtype), half=half)

    def _take_version_1_fingerprint(self) -> str:
        return identity.version_1_fingerprint(self.module, self._arguments, self.kernels)

    def _measure_rounding(self) -> Rounding:
        """Compares the probe with fresh passes over its first tokens.

        No cache is carried between passes, so a faulty one cannot raise the floor it is judged by.
        """
        whole, dtype = self.once(self._run_probe)
        tokens = identity.probe_tokens(self.vocab_size, len(whole))
        errors = [
            relative_error(self.probe([tokens[:n]], self.make_cache())[0, 0], whole[:n][-1])
            for n in _PROBE_PREFIXES
        ]
        floor = Rounding.of(dtype).floor
        return Rounding(max(floor, *errors) if np.max(errors) <= _LARGEST_FLOOR else floor)

    def _run_probe(self) -> tuple[np.ndarray, mx.Dtype]:
        """The probe's logits [positions, vocabulary], and the precision they were computed in."""
        tokens = identity.probe_tokens(self.vocab_size, self._configured_positions)
        logits = self.probe([tokens], self.make_cache(), len(tokens))[0]
        return logits, mx.float32 if self.kernels else main_dtype(self.module)

    @property
    def fallbacks(self) -> dict[str, str]:
        """The layers that the CPU kernels leave to stock MLX, wholly or in part, and why."""
        if not self.kernels:
            return {}
        self.once(self._run_probe)  # Some show only once a pass has run.
        with self.lock:
            return self._run.fallbacks  # type: ignore[attr-defined]

    def make_cache(self) -> list[Any]:
        """An empty mlx-lm cache list."""
        return make_prompt_cache(self.module)

    def forward(self, tokens: Any, cache: list[Any] | None, keep: int = 1) -> np.ndarray:
        """Run `tokens` [rows, length] through the network, advancing `cache` in place.

        Returns float32 logits [rows, keep, vocabulary] of the last `keep` positions. The caller
        checks the position limit, and owns a cache that an exception has torn: see `Context`.
        """
        ids = np.asarray(tokens, np.int32)
        device.check_process()  # Before the lock, which a fork may have copied while held.
        with self.lock:
            taps = self.open_taps
            tap = TappedPass(any(t[0] for t in taps), any(t[1] for t in taps)) if taps else None
            logits = self.probe(ids, cache, keep, tap)
            for _, _, receive in taps:
                receive(tap)  # type: ignore[arg-type]
            self.tokens_processed += ids.size
        return logits

    def probe(
        self, tokens: Any, cache: list[Any] | None, keep: int = 1, tap: TappedPass | None = None
    ) -> np.ndarray:
        """As `forward`, for the workbench's own checks: not counted in `tokens_processed`."""
        device.check_process()
        with self.lock, self._measurements.during_pass():
            logits = self._run(np.asarray(tokens, np.int32), cache, keep, tap)
        device.bound_buffer_pool()
        return logits

    @cached_property
    def _run(self) -> Callable[[np.ndarray, list[Any] | None, int, TappedPass | None], np.ndarray]:
        if not self.kernels:
            return StockPass(self.module)
        from workbench.models.cpu.host import Accelerated  # Loads Numba, which Metal never needs.

        return Accelerated(self.module)

    def check_tokens(self, tokens: Iterable[int]) -> list[int]:
        """`tokens` as a new list of ints, if each is in the vocabulary."""
        if isinstance(tokens, np.ndarray | mx.array):
            tokens = tokens.tolist()
        if isinstance(tokens, str | bytes | Mapping | Set) or not isinstance(tokens, Iterable):
            raise WorkbenchError(
                f"Expected a list of token ids, not {tokens!r:.60}. For text, use "
                "model.encode(text).tokens."
            )
        ids = list(tokens)
        for index, token in enumerate(ids):
            if type(token) is not int and not isinstance(token, np.integer):
                raise WorkbenchError(f"Token {index} is {token!r:.60}. Token ids are integers.")
            if not 0 <= token < self.vocab_size:
                raise WorkbenchError(
                    f"Token id {token} (at {index}) is outside the vocabulary of {self.name}. "
                    f"Use ids from 0 to {self.vocab_size - 1}."
                )
        return [int(token) for token in ids]

    def encode_text(self, text: str) -> list[int]:
        """The ids of `text` alone: no chat template and no start token."""
        return encode_text(self._needed_tokenizer(), text, add_special_tokens=False)

    def encode(
        self,
        prompt: PromptLike,
        *,
        chat: bool | None = None,
        think: bool | None = None,
        tools: Sequence[Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Tokens for a string, a list of messages or a list of ids.

        A string is a user turn if the model has a chat template; `chat=False` keeps it plain.
        """
        if prompt is None or (isinstance(prompt, Sequence) and len(prompt) == 0):
            raise WorkbenchError("The prompt is empty. Give some text, a message or a token id.")
        if isinstance(prompt, Mapping):
            raise WorkbenchError(f"The prompt is {prompt!r:.60}. Put messages in a list.")
        if isinstance(prompt, str):
            tokenizer = self._needed_tokenizer()
            if chat is None:
                usual = tokenizer.has_chat_template and not tokenizer.init_kwargs.get(
                    "plain_prompts"
                )
                chat = bool(think or tools or template_options or usual)
            if chat:
                prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            if template_options:
                raise WorkbenchError("chat=False uses no template. Leave template_options out.")
            has_start = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            tokens = encode_text(tokenizer, prompt, add_special_tokens=not has_start)
            encoded = Prompt(tokens, *self.chat_format.section_after(prompt))
        elif isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
            if chat is False:
                raise WorkbenchError("chat=False needs a string, but the prompt holds messages.")
            messages: Any = prompt
            encoded = encode_chat(
                self._needed_tokenizer(), self.chat_format, messages, think, tools, template_options
            )
        else:
            tokens = self.check_tokens(prompt)  # type: ignore[arg-type]
            tail = self.vocabulary.decode(tokens[-64:]) if self.vocabulary else ""
            encoded = Prompt(tokens, *self.chat_format.section_after(tail))
        self._check_prompt(encoded.tokens)
        return encoded

    def _check_prompt(self, tokens: list[int]) -> None:
        if not tokens:
            raise WorkbenchError("The prompt is empty: it has no tokens. Give some text.")
        if self.max_positions is not None and len(tokens) > self.max_positions:
            raise WorkbenchError(
                f"The prompt has {len(tokens)} tokens, past the limit of {self.max_positions} "
                f"positions of {self.name}. Shorten it."
            )
        if max(tokens) >= self.vocab_size:  # A tokenizer can have more tokens than its model.
            self.check_tokens(tokens)

    def _needed_tokenizer(self) -> TokenizerWrapper:
        if self.tokenizer is None:
            raise WorkbenchError(
                "This model has no tokenizer, so it cannot read text. Give token ids, "
                "or pass a tokenizer to wb.Model."
            )
        return self.tokenizer


def check_model(model: object) -> None:
    """Refuse anything but a `Model`."""
    if not isinstance(model, Model):
        raise WorkbenchError(f"Expected a model, not {model!r:.60}. Use wb.load or wb.Model.")
    device.check_process()
