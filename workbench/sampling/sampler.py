"""The sampler: a chain of stages, and the calls that run it."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy, deepcopy
from functools import partial
from typing import Any, NoReturn

import numpy as np

from workbench.display import Shown
from workbench.errors import WorkbenchError, suggestion, truth
from workbench.sampling import serialization
from workbench.sampling.draw import Draw, State, signed_seed
from workbench.sampling.engines import defaults, ordering
from workbench.sampling.engines.dialects import engine_named
from workbench.sampling.explanation import Explanation
from workbench.sampling.partial.evidence import Evidence, kept_row
from workbench.sampling.partial_draw import PartialDraw
from workbench.sampling.stage import Candidates, History, Stage, keywords
from workbench.sampling.stages.catalogue import SETTINGS
from workbench.sampling.vocabulary import Vocabulary


class Sampler(Shown):
    """Turns logits into a token. Immutable, comparable and picklable.

    `Sampler(temperature=0.8, top_p=0.9)` runs bias, penalties, temperature and then the filters;
    a setting left out is off. `engine` takes that engine's order and formulas, and refuses what it
    lacks. `order` lists stage names, or stages, to run in place of the usual order.

    `stages` is the chain, `running` the same without the settings that the engine disregards,
    `controls` its adjustable values, and `sources` where each setting came from.
    """

    def __init__(
        self,
        engine: str | None = None,
        *,
        order: Iterable[str | Stage] | None = None,
        **settings: Any,
    ) -> None:
        dialect = engine_named(engine)
        self.engine = engine
        self._named = {
            k: dialect.check(k, v)
            for k, v in settings.items()
            if v is not None or k not in SETTINGS
        }
        self.order = None if order is None else ordering.checked_order(dialect, order)
        self._entries = tuple(dialect.stages) if self.order is None else self.order
        if missing := ordering.unplaced(dialect, self._entries, self._named):
            raise WorkbenchError(
                f"order leaves out {missing[0]!r}, so its settings would do nothing. "
                "Add it to the order, or leave them out."
            )
        self._placed, controls = ordering.assemble(dialect, self._entries, self._named)
        self.stages, self.controls = tuple(self._placed.values()), tuple(controls)
        self._settings = self._named | {
            c.key: c.value for c in controls if c.setting.name in self.stages[c.position].given
        }
        self.sources = dict.fromkeys(self._settings, "explicit")
        self._left_out: dict[str, str] = {}
        self._skipped = dialect.disregarded(self._named)
        self.running = tuple(
            stage(**{name: None for name in stage.given if name in self._skipped})
            if self._skipped and isinstance(self._entries[index], str)
            else stage
            for index, stage in self._placed.items()
        )

    @classmethod
    def chain(cls, *stages: Stage | Callable[..., Any]) -> "Sampler":
        """A sampler that runs exactly these stages, in this order."""
        return cls().with_stages(stages)

    @classmethod
    def for_model(
        cls,
        model: Any,
        preset: Any = None,
        engine: str | None = None,
        think: bool | None = None,
        **settings: Any,
    ) -> "Sampler":
        """`settings`, over a preset's, over the model's own defaults. See `sources` for which."""
        preset = getattr(preset, "sampler", preset)
        if not isinstance(preset, Sampler | None):
            raise WorkbenchError(f"preset cannot be {preset!r}. Pass what wb.load_preset returns.")
        skips = getattr(model, "skips_thinking", False)
        think = not skips if think is None else truth("think", think)
        config, unsupported = defaults.from_generation_config(model.generation_config or {})
        base = preset or cls(engine)
        # A preset also holds the defaults of its engine, which rank below the model's.
        label = f"{base.engine} default"
        implied = {k: v for k, v in base.settings.items() if base.sources[k] == label}
        base = base.replace(**dict.fromkeys(implied)).with_engine(engine or base.engine)
        layers = {
            "explicit": {k: v for k, v in settings.items() if v is not None},
            "preset": base.settings,
            "generation_config.json": config,
            **defaults.profile(model.model_type or "", think),
            label: implied,
        }
        values, sources, left_out = defaults.resolve(engine_named(base.engine), base.order, layers)
        for name, source in base.sources.items():
            if sources.get(name) == "preset" and source.startswith("implied by"):
                sources[name] = f"preset, {source}"
        return base.replace(**values).with_sources(sources, left_out | unsupported)

    @property
    def settings(self) -> dict[str, Any]:
        """What was set. In a chain that repeats a name, the later ones are `name_2` and so on."""
        return deepcopy(self._settings)

    @property
    def ignored(self) -> dict[str, str]:
        """Settings that the engine disregards here, and defaults that it cannot take, with why."""
        return {k: v for k, v in self._left_out.items() if k not in self._named} | self._skipped

    @property
    def stateful(self) -> bool:
        """Whether a step depends on more than its logits and the tokens before it."""
        return any(stage.init for stage in self.stages)

    @property
    def runnable(self) -> bool:
        """False if loaded from a file that used someone's own stage, whose code is not saved."""
        return not any(serialization.is_placeholder(stage) for stage in self.stages)

    def probs(
        self,
        logits: Any,
        prompt: Any = (),
        generated: Any = (),
        *,
        vocabulary: Vocabulary | None = None,
    ) -> np.ndarray:
        """The final distribution over the whole vocabulary, averaged over XTC's coin."""
        return self.step(logits, self.start(prompt, generated, vocabulary), 0).distribution()

    def sample(
        self,
        logits: Any,
        prompt: Any = (),
        generated: Any = (),
        seed: int = 0,
        *,
        vocabulary: Vocabulary | None = None,
    ) -> int:
        """The token that this seed draws after these tokens."""
        return self.step(logits, self.start(prompt, generated, vocabulary), seed).token

    def explain(
        self,
        logits: Any,
        prompt: Any = (),
        generated: Any = (),
        seed: int = 0,
        *,
        vocabulary: Vocabulary | None = None,
    ) -> Explanation:
        """What `sample` does, stage by stage. `logits` may be `Evidence`."""
        state = self.start(prompt, generated, vocabulary)
        return self.step(kept_row(logits), state, seed).explain()

    def start(
        self, prompt: Any = (), generated: Any = (), vocabulary: Vocabulary | None = None
    ) -> State:
        """The state before the next token. Mirostat and adaptive-p start afresh here."""
        history = History.of(prompt, generated, vocabulary)
        memories = [s.init(history, **s.arguments) if s.init else None for s in self.running]
        return State(history, tuple(memories))

    def step(self, logits: Any, state: State, seed: int) -> Draw:
        """Run the chain once. Go on with the draw's `accept()`."""
        if isinstance(logits, Evidence):
            return PartialDraw(self.running, logits, state, signed_seed(seed), self._skipped)
        return Draw(self.running, Candidates.of(logits), state, signed_seed(seed), self._skipped)

    def replace(self, **settings: Any) -> "Sampler":
        """A copy with other values, for any stage's settings. None unsets one."""
        dialect, entries, named = engine_named(self.engine), list(self._entries), dict(self._named)
        indices = list(self._placed)
        own = {c.key: (indices[c.position], c.setting.name) for c in self.controls}
        for key, value in settings.items():
            index, name = own.get(key, (0, ""))
            if name and isinstance(entry := entries[index], Stage):
                entries[index] = entry(**{name: value})
            elif key in SETTINGS:
                named[key] = value if value is None else dialect.check(key, value)
            else:
                hint = suggestion(key, {**own, **SETTINGS})
                raise WorkbenchError(f"Unknown setting {key!r}. {hint}")
        named = {name: value for name, value in named.items() if value is not None}
        order = tuple(entries)
        for name in ordering.unplaced(dialect, order, named):
            order = ordering.inserted(dialect, order, name)
        changed = Sampler(self.engine, order=None if self.order is None else order, **named)
        return self._keeping_sources(changed, settings)

    def with_stage(self, stage: Stage) -> "Sampler":
        """A copy that runs `stage` before everything else."""
        return self._keeping_sources(
            Sampler(self.engine, order=(stage, *self._entries), **self._named)
        )

    def with_stages(self, stages: Iterable[Stage | Callable[..., Any] | str]) -> "Sampler":
        """A copy with this chain, for adding, removing and reordering `stages`.

        A name stands for this sampler's stage of that name, or else the engine's, set to an
        example value.
        """
        dialect = engine_named(self.engine)
        known = {name: stage.example() for name, stage in dialect.stages.items()}
        known |= {stage.name: stage for stage in self.stages}
        entries = [known.get(entry, entry) if isinstance(entry, str) else entry for entry in stages]
        order, named = ordering.by_name(dialect, ordering.checked_order(dialect, entries))
        usual = Sampler(self.engine, **named)
        custom = Sampler(self.engine, order=order, **named)
        return self._keeping_sources(usual if usual == custom else custom)

    def with_engine(self, engine: str | None) -> "Sampler":
        """The same settings, and any order and stages of one's own, on another engine."""
        if engine == self.engine:
            return self
        order: list[str | Stage] | None = None
        if (prepended := self._prepended()) is None:
            order = [self._entries[index] for index in self._placed]
        elif prepended:
            order = [*prepended, *engine_named(engine).stages]
        return self._keeping_sources(Sampler(engine, order=order, **self._named))

    def with_sources(
        self, sources: Mapping[str, str], left_out: Mapping[str, str] | None = None
    ) -> "Sampler":
        """A copy that says where its settings came from, and why others were left out."""
        labelled = copy(self)
        labelled.sources = {k: sources.get(k, source) for k, source in self.sources.items()}
        labelled._left_out = {**self._left_out, **(left_out or {})}
        return labelled

    def _prepended(self) -> list[Stage] | None:
        """The stages put before the engine's usual order; None if the order is another."""
        own = [entry for entry in self._entries if isinstance(entry, Stage)]
        return own if self._entries == (*own, *engine_named(self.engine).stages) else None

    def _keeping_sources(self, derived: "Sampler", changed: Iterable[str] = ()) -> "Sampler":
        """`derived`, with this sampler's sources for the values that it still shares."""
        shared = [k for k, value in derived._settings.items() if self._settings.get(k) == value]
        sources = {key: self.sources[key] for key in shared if key not in changed}
        return derived.with_sources(
            sources, self._left_out if derived.engine == self.engine else {}
        )

    def to_mlx_lm(self, seed: int = 0, vocabulary: Vocabulary | None = None) -> dict[str, Any]:
        """The `sampler` and `logits_processors` arguments of `mlx_lm.generate`."""
        from workbench.sampling.adapters import to_mlx_lm  # Late, because it imports MLX.

        return to_mlx_lm(partial(self.start, vocabulary=vocabulary), self.step, seed)

    def __call__(self, *_: Any) -> NoReturn:
        """mlx-lm calls a sampler without the history, which penalties and the noise need."""
        raise WorkbenchError(
            "A Sampler is not a function. Use sampler.sample(logits), or with mlx-lm, "
            "mlx_lm.generate(model, tokenizer, prompt, **sampler.to_mlx_lm())."
        )

    def to_json(self) -> dict[str, Any]:
        """A description in plain JSON values, which `from_json` reads."""
        parts = {"engine": self.engine, "settings": self._named, "sources": self.sources}
        left_out = {"left_out": self._left_out} if self._left_out else {}
        return serialization.describe(self.order, **parts, **left_out)

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> "Sampler":
        """The sampler that `to_json` described. A user's stage comes back unable to run."""
        arguments, sources, left_out = serialization.rebuild(description)
        return cls(**arguments).with_sources(sources, left_out)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sampler) and self._identity == other._identity

    def __hash__(self) -> int:
        numbers = frozenset((c.key, c.value) for c in self.controls if c.setting.slider_range)
        return hash((self.engine, self.stages, numbers))

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.engine, self.stages, self._settings

    def __repr__(self) -> str:
        engine = {} if self.engine is None else {"engine": self.engine}
        prepended = self._prepended()
        order = {"order": list(self._entries)} if prepended is None else {}
        prefixes = "".join(f".with_stage({stage!r})" for stage in reversed(prepended or []))
        return f"Sampler({keywords({**engine, **order, **self._named})}){prefixes}"
