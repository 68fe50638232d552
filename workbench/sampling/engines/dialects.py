"""Each inference engine as a row of data over the shared stages."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.errors import WorkbenchError, one_of, suggestion
from workbench.sampling.stage import Setting, Stage
from workbench.sampling.stages.catalogue import PENALTIES, SETTINGS, STAGES, non_default
from workbench.sampling.stages.catalogue import stages as s


@dataclass(frozen=True)
class Shortcut:
    """While `applies` holds of the non-default settings, the engine disregards `ignores`."""

    applies: Callable[[Mapping[str, Any]], object]
    ignores: tuple[str, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class Engine:
    """An order of stages, each with the engine's own formula, ranges and window."""

    name: str | None
    row: tuple[Stage, ...]
    lacks: tuple[str, ...] = ()  # Settings of those stages that the engine does not have.
    shortcut: Shortcut | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For a request that sets nothing.
    native_names: Mapping[str, str] = field(default_factory=dict)  # Where they differ from ours.
    version: str = ""
    evidence: str = "read"  # How the row was checked: its source "read", or the engine "run".

    @cached_property
    def stages(self) -> dict[str, Stage]:
        """The engine's stages by name, in order."""
        return {
            stage.name: stage.variant(
                **{name: SETTINGS[name].default for name in self.lacks if name in stage.settings}
            )
            for stage in self.row
        }

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """The settings that the engine has, with its own ranges."""
        return {k: v for stage in self.stages.values() for k, v in stage.settings.items()}

    def check(self, name: str, value: Any) -> Any:
        """`value` in normal form, if the engine can honour it.

        A setting that it lacks passes only at the value that does nothing, which it does honour.
        """
        if name not in SETTINGS:
            ours = {v: k for e in ENGINES.values() for k, v in e.native_names.items()}
            hint = f"Did you mean {ours[name]!r}?" if name in ours else suggestion(name, SETTINGS)
            if name == "greedy":
                hint = "For greedy decoding use temperature=0 or do_sample=False."
            raise WorkbenchError(f"Unknown setting {name!r}. {hint}")
        if name in self.settings:
            try:
                return self.settings[name].check(value)
            except WorkbenchError as error:
                SETTINGS[name].check(value)
                remedy = "For greedy decoding use do_sample=False."
                if (name, value) != ("temperature", 0):
                    remedy = "Change it, leave it out, or choose another engine."
                raise WorkbenchError(f"With {self.name}, {error} {remedy}") from None
        if (checked := SETTINGS[name].check(value)) == SETTINGS[name].default:
            return checked
        others = [other for other, engine in ENGINES.items() if name in engine.settings]
        raise WorkbenchError(
            f"{self.name} has no {name}, so {name}={value!r} cannot be honoured. Leave it out, "
            f"or use {', '.join([*others, 'no engine'])}."
        )

    def refusal(self, name: str, value: Any) -> str | None:
        """Why the engine cannot honour this value; None if it can."""
        try:
            self.check(name, value)
        except WorkbenchError as error:
            return str(error)
        return None

    def disregarded(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Those of `settings` that the engine accepts and, beside the others, does not apply."""
        if not (self.shortcut and self.shortcut.applies(changed := non_default(settings))):
            return {}
        return {name: self.shortcut.reason for name in self.shortcut.ignores if name in changed}


def _settings_of(*stages: Stage) -> tuple[str, ...]:
    return tuple(name for stage in stages for name in stage.settings)


def _excluding(stage: Stage, *values: float) -> Stage:
    """The stage, refusing these values of its first setting."""
    return stage.redeclare(next(iter(stage.settings)), excluded=values)


def _windowed(size: int, least_repeat: float | None = None, **options: str) -> Stage:
    penalties = s.penalties.variant(**options).redeclare("repeat_last_n", default=size)
    if least_repeat is None:
        return penalties
    return penalties.redeclare("repeat_penalty", low=least_repeat, excluded=())


def window_is_off(size: int, options: Mapping[str, Any]) -> bool:
    """Whether a penalty stage with these options sees nothing through a window of this size."""
    meaning = {0: options.get("window_zero", "off"), -1: options.get("window_minus_one", "all")}
    return meaning.get(size) == "off"


_DYNATEMP = ("dynatemp_range", "dynatemp_exponent")
_REPETITION = {"repeat_penalty": "repetition_penalty"}
_OLLAMA_FILTERS = (s.top_k, s.temperature, s.top_p.variant(zero_is_off=True), s.min_p)
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}

NO_ENGINE = Engine(None, tuple(STAGES.values()))

_ROWS = (
    Engine(
        "mlx-lm",
        (
            s.logit_bias,
            _windowed(20, least_repeat=0, window_zero="all", window_minus_one="all but the first"),
            s.top_p.variant(ties=True, zero_is_off=True, min_keep=0),
            s.min_p,
            s.xtc.variant(strict=True, min_keep=0).redeclare("xtc_threshold", high=0.5),
            s.top_k.variant(below_vocab_size=True, min_keep=0),
            s.temperature,
        ),
        lacks=_DYNATEMP,
        shortcut=Shortcut(
            lambda settings: settings.get("temperature") == 0,
            _settings_of(s.top_p, s.min_p, s.xtc, s.top_k),
            "at temperature 0, mlx-lm skips its filters",
        ),
        defaults={"temperature": 0.0},
        native_names={
            **_REPETITION,
            "temperature": "temp",
            "repeat_last_n": "repetition_context_size",
            "min_keep": "min_tokens_to_keep",
        },
        version="0.32.2",
        evidence="run",
    ),
    Engine(
        "transformers",
        (
            s.logit_bias,
            s.penalties,
            s.no_repeat_ngram,
            s.greedy,
            _excluding(s.temperature, 0),
            s.top_h,
            s.top_k.variant(ties=True),
            s.top_p,
            s.min_p,
            _excluding(s.typical, 0),
            _excluding(s.epsilon, 1),
            _excluding(s.eta, 1),
        ),
        lacks=("presence_penalty", "frequency_penalty", "repeat_last_n", "min_keep", *_DYNATEMP),
        shortcut=Shortcut(
            lambda settings: settings.get("do_sample") is False,
            _settings_of(
                s.temperature, s.top_h, s.top_k, s.top_p, s.min_p, s.typical, s.epsilon, s.eta
            ),
            "without do_sample, transformers skips temperature and filters",
        ),
        defaults={"do_sample": False, "temperature": 1.0, "top_k": 50},
        native_names={**_REPETITION, "logit_bias": "sequence_bias"},
        version="5.27.1",
        evidence="run",
    ),
    Engine(
        "llama.cpp",
        (
            s.logit_bias,
            _windowed(64),
            s.dry,
            s.top_n_sigma.variant(min_keep=0),
            s.top_k.variant(min_keep=0),
            s.typical.variant(exceed=True),
            s.top_p,
            s.min_p,
            s.xtc.variant(count_masked=True),
            s.temperature.variant(count_masked=True),
            s.mirostat,
            s.adaptive_p,
        ),
        lacks=("xtc_special_tokens",),
        shortcut=Shortcut(
            lambda settings: settings.get("mirostat"),
            _settings_of(s.penalties, s.dry, s.top_n_sigma, s.top_k, s.typical, s.top_p)
            + _settings_of(s.min_p, s.xtc, s.adaptive_p)
            + _DYNATEMP,
            "with mirostat, llama.cpp runs only bias, temperature and mirostat",
        ),
        defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        version="build 9222",
        evidence="run",
    ),
    Engine(
        "tgi",
        (
            s.penalties.variant(counts="share").redeclare("frequency_penalty", low=-2, high=2),
            s.greedy,
            _excluding(s.temperature, 0),
            s.top_k.variant(ties=True),
            _excluding(s.top_p, 0, 1),
            _excluding(s.typical, 0, 1),
        ),
        lacks=("presence_penalty", "repeat_last_n", "min_keep", *_DYNATEMP),
        shortcut=Shortcut(
            lambda settings: settings.keys() & {"temperature", "top_k", "top_p", "typical_p"},
            ("do_sample",),
            "TGI samples whenever temperature or a filter is set",
        ),
        defaults={"do_sample": False, "temperature": 1.0},
        native_names=_REPETITION,
        version="3.3.6",
        evidence="run",
    ),
    Engine(
        "ollama",
        (
            _windowed(64, window_minus_one="off"),
            s.top_k,
            s.typical.variant(exceed=True),
            s.top_p,
            s.min_p,
            s.temperature,
        ),
        lacks=("min_keep", *_DYNATEMP),
        defaults=_OLLAMA_DEFAULTS,
        version="0.24.0, llama.cpp runner",
        evidence="run",
    ),
    Engine(
        "ollama-go",
        (_windowed(64, least_repeat=-math.inf), s.top_k, s.temperature, s.top_p, s.min_p),
        lacks=("min_keep", *_DYNATEMP),
        shortcut=Shortcut(
            lambda settings: True,
            PENALTIES,
            "Ollama's Go engine accepts the penalties and never applies them",
        ),
        defaults=_OLLAMA_DEFAULTS,
        version="0.24.0, Go engine",
        evidence="run",
    ),
    Engine(
        "ollama-mlx",
        (_windowed(64, least_repeat=-math.inf), *_OLLAMA_FILTERS),
        lacks=("min_keep", *_DYNATEMP),
        defaults=_OLLAMA_DEFAULTS,
        version="MLX runner, commit fb30760",
    ),
    Engine(
        "ollama-wip",
        (
            s.log_softmax,
            _windowed(64, least_repeat=-math.inf, window_minus_one="off"),
            *_OLLAMA_FILTERS,
        ),
        lacks=("min_keep", *_DYNATEMP),
        defaults={**_OLLAMA_DEFAULTS, "repeat_penalty": 1.1},
        version='the earlier "wip sampling" change',
    ),
    Engine(
        "vllm",
        (
            s.logit_bias,
            s.penalties.variant(counts="generated")
            .redeclare("presence_penalty", low=-2, high=2)
            .redeclare("frequency_penalty", low=-2, high=2),
            s.temperature.variant(least=0.01).redeclare("temperature", high=2),
            s.min_p,
            s.top_k,
            _excluding(s.top_p, 0),
        ),
        lacks=("repeat_last_n", "min_keep", *_DYNATEMP),
        defaults={"temperature": 1.0},
        native_names=_REPETITION,
        version="0.36.0",
    ),
)
ENGINES: dict[str, Engine] = {str(engine.name): engine for engine in _ROWS}


def engine_named(name: str | None) -> Engine:
    """The row for an engine's name, or the workbench's own for None."""
    return NO_ENGINE if name is None else ENGINES[one_of("engine", name, ENGINES)]
