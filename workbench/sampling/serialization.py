"""Samplers as JSON values. Reading one never runs code that the file names."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from workbench.errors import WorkbenchError
from workbench.sampling.stage import Setting, Stage
from workbench.sampling.stages.catalogue import BUILT_IN, built_in

VERSION = 2


def describe(order: Iterable[str | Stage] | None, **parts: Any) -> dict[str, Any]:
    """A sampler's order, engine, settings and their sources as JSON values."""
    listed = [e if isinstance(e, str) else _describe_stage(e) for e in order or ()]
    return {"version": VERSION, "order": None if order is None else listed, **_plain(parts)}


def rebuild(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """The arguments of the sampler that was described, its sources, and what it left out."""
    try:
        if saved["version"] not in (1, VERSION):
            raise WorkbenchError(
                f"This sampler was saved in format {saved['version']!r}, and this version "
                f"of the workbench reads format {VERSION}. Upgrade mlx-workbench."
            )
        engine, order, sources = saved["engine"], saved["order"], {**saved["sources"]}
        if (saved["version"], engine) == (1, "ollama"):  # Format 1 meant the MLX runner by it.
            engine = "ollama-mlx"
            sources |= {k: f"{engine} default" for k in sources if sources[k] == "ollama default"}
        order = order and [e if isinstance(e, str) else _rebuild_stage(e) for e in order]
        arguments = dict(engine=engine, order=order, **saved["settings"])
        return arguments, sources, {**saved.get("left_out", {})}
    except WorkbenchError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise WorkbenchError(
            f"This does not describe a sampler ({error!r}). Pass what Sampler.to_json gave."
        ) from None


def is_placeholder(stage: Stage) -> bool:
    """Whether the stage stands in for code that was not saved."""
    return stage.function is _unsaved


def _unsaved(*_: Any, **__: Any) -> NoReturn:
    raise WorkbenchError(
        "It is someone's own stage, and a saved sampler holds no code. "
        "Define the stage again and build the sampler with Sampler.chain."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no infinity.
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def _range(setting: Setting) -> list[Any]:
    return _plain([setting.low, setting.high, *setting.excluded])


def _describe_stage(stage: Stage) -> dict[str, Any]:
    usual = BUILT_IN[stage.name] if built_in(stage) else None
    ranges = {  # An engine's own, such as Ollama's for a repeat penalty of 0.
        name: _range(setting)
        for name, setting in stage.settings.items()
        if usual and _range(setting) != _range(usual.settings[name])
    }
    return {
        "name": stage.name,
        "module": usual and usual.function.__module__.rpartition(".")[2],
        "given": _plain(stage.given),
        "defaults": _plain({name: setting.default for name, setting in stage.settings.items()}),
        "options": _plain(stage.options),
        **({"ranges": ranges} if ranges else {}),
    }


def _rebuild_stage(saved: Mapping[str, Any]) -> Stage:
    stage = BUILT_IN.get(saved["name"]) if saved["module"] else None
    if stage is None:
        settings = {name: Setting(value, name=name) for name, value in saved["defaults"].items()}
        return Stage(
            str(saved["name"]), _unsaved, settings, {**saved["given"]}, {**saved["options"]}
        )
    options = {
        name: stage.settings[name].check(value) if name in stage.settings else value
        for name, value in saved["options"].items()
    }
    stage = stage.variant(**options)
    for name, saved_range in saved.get("ranges", {}).items():
        low, high, *excluded = map(float, saved_range)
        stage = stage.redeclare(name, low=low, high=high, excluded=tuple(excluded))
    for name, default in saved["defaults"].items():
        if default != _plain(stage.settings[name].default):
            stage = stage.redeclare(name, default=stage.settings[name].check(default))
    return stage(**saved["given"])
