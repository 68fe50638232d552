"""How an engine, an order and a set of settings become a list of stages.

An order holds names and stages. A name stands for the engine's stage, takes its values from the
sampler's settings, and runs only if one of them is set. A stage carries its own and always runs.
"""

import inspect
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, one_of
from workbench.sampling.engines.dialects import Engine
from workbench.sampling.stage import Setting, Stage
from workbench.sampling.stage import stage as make_stage

Order = tuple[str | Stage, ...]


class Control(NamedTuple):
    """One adjustable value of a sampler: `sampler.replace(**{key: value})` changes it."""

    key: str
    position: int  # Of its stage, in `sampler.stages`.
    setting: Setting
    value: Any


def checked_order(engine: Engine, order: Iterable[Any]) -> Order:
    """`order` as a tuple, if each entry is a stage or names one of the engine's, once."""
    if isinstance(order, str) or not isinstance(order, Iterable):
        raise WorkbenchError(f"order must be a list of stages or their names, not {order!r}.")
    entries = tuple(entry if isinstance(entry, str | Stage) else _wrapped(entry) for entry in order)
    for entry in entries:
        if isinstance(entry, str):
            one_of(f"{engine.name} stage" if engine.name else "stage", entry, engine.stages)
            if entries.count(entry) > 1:
                raise WorkbenchError(f"order names {entry!r} twice. To repeat it, pass stages.")
    return entries


def _wrapped(function: Any) -> Stage:
    if not inspect.isfunction(function) or "logits" in inspect.signature(function).parameters:
        raise WorkbenchError(
            f"{function!r} is not a stage. Pass a function of (candidates, history), or wrap "
            "an mlx-lm logits processor with wb.from_mlx_lm."
        )
    return make_stage(function)


def by_name(engine: Engine, order: Order) -> tuple[Order, dict[str, Any]]:
    """Entries that are just the engine's own stages as names, and their settings."""
    uses = Counter(entry if isinstance(entry, str) else entry.name for entry in order)
    stages = [entry for entry in order if isinstance(entry, Stage)]
    settings: dict[str, Any] = {}
    entries: list[str | Stage] = []
    for entry in order:
        if isinstance(entry, Stage) and uses[entry.name] == 1 and _is_own(engine, entry, stages):
            settings |= entry.given
            entry = entry.name
        entries.append(entry)
    return tuple(entries), settings


def _is_own(engine: Engine, stage: Stage, beside: list[Stage]) -> bool:
    shared = [name for name, setting in stage.settings.items() if setting.shared]
    return (
        replace(stage, given={}) == engine.stages.get(stage.name)
        and _is_set(stage, stage.given)
        and all(
            other.given.get(name) == stage.given.get(name)
            for name in shared
            for other in beside
            if name in other.settings
        )
    )


def _is_set(stage: Stage, settings: Mapping[str, Any]) -> bool:
    """Whether `settings` names one of the stage's own, or the stage needs none."""
    own = [name for name, setting in stage.settings.items() if not setting.shared]
    return not own or any(name in settings for name in own)


def unplaced(
    engine: Engine, order: Collection[str | Stage], settings: Mapping[str, Any]
) -> list[str]:
    """The engine's stages that `settings` turn on and `order` leaves out."""
    active = {
        name: value
        for name, value in settings.items()
        if name in engine.settings and value != engine.settings[name].default
    }
    return [
        name
        for name, stage in engine.stages.items()
        if name not in order and stage.settings and _is_set(stage, active)
    ]


def inserted(engine: Engine, order: Order, name: str) -> Order:
    """`order` with a stage put before the first that the engine runs later."""
    names = list(engine.stages)
    later = names[names.index(name) + 1 :]
    at = next((i for i, e in enumerate(order) if getattr(e, "name", e) in later), len(order))
    return (*order[:at], name, *order[at:])


def assemble(
    engine: Engine, order: Order, settings: Mapping[str, Any]
) -> tuple[dict[int, Stage], list[Control]]:
    """The stages that run, by their index in `order`, and a control for each of their values."""
    stages: dict[int, Stage] = {}
    controls: list[Control] = []
    taken = {k for entry in order if isinstance(entry, str) for k in engine.stages[entry].settings}
    for index, entry in enumerate(order):
        stage = engine.stages[entry] if isinstance(entry, str) else entry
        if isinstance(entry, str):
            if not _is_set(stage, settings):
                continue
            stage = replace(stage, given={k: settings[k] for k in stage.settings if k in settings})
        for name, value in stage.values.items():
            key, repeat = name, 1
            while isinstance(entry, Stage) and key in taken:
                repeat += 1
                key = f"{name}_{repeat}"
            taken.add(key)
            controls.append(Control(key, len(stages), stage.settings[name], value))
        stages[index] = stage
    return stages, controls
