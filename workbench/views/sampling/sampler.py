"""A sampler: its stages in order, each value, and where that value came from."""

import textwrap
from collections.abc import Mapping

from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage
from workbench.views import theme
from workbench.views.theme import Html, tag


def sampler_html(sampler: Sampler) -> Html:
    """A row for each setting, under the stage that reads it."""
    rows: list[list[object]] = []
    for position, stage in enumerate(sampler.stages):
        name: object = tag("span", theme.muted(f"{position + 1} "), stage.name, title=stage.help)
        controls = [
            control
            for control in sampler.controls
            if control.position == position and control.key in sampler.sources
        ]
        if not controls:
            rows.append([name, "", "", theme.muted(short_help(stage))])
        for key, _, setting, value in controls:
            given = tag("span", f"{key} = {value_text(value)}", cls="wb-mono")
            source = sampler.sources[key]
            colour = theme.BLUE if source == "explicit" else theme.GREY
            rows.append([name, given, theme.badge(source, colour), theme.muted(setting.help)])
            name = ""
    chain = theme.table(["stage", "setting", "from", "meaning"], rows)
    return theme.card(
        "Sampler",
        chain if rows else theme.muted("No stages: it draws from the model's own distribution."),
        *setting_notes(sampler.ignored, "ignored"),
        facts=[sampler.engine and f"as {sampler.engine} runs it"],
    )


def setting_notes(reasons: Mapping[str, str], verb: str) -> list[Html]:
    """A note for each setting that was not honoured."""
    return [theme.warning(f"{name} is {verb}: {why}") for name, why in reasons.items()]


def settings_line(sampler: Sampler) -> str:
    """The engine, settings and any stages without settings, in one line."""
    parts = [f"{name} {value_text(value)}" for name, value in sampler.settings.items()]
    parts += [stage.name for stage in sampler.stages if not stage.given]
    line = ", ".join(parts) or "no stages"
    return f"{sampler.engine}: {line}" if sampler.engine else line


def differences(sampler: Sampler, other: Sampler) -> str:
    """What `sampler` has that tells it from `other`, in one line."""
    own, others = sampler.settings, other.settings
    parts = [sampler.engine or "no engine"] if sampler.engine != other.engine else []
    parts += [f"{k} {value_text(value)}" for k, value in own.items() if others.get(k) != value]
    names, other_names = ([stage.name for stage in each.stages] for each in (sampler, other))
    shared = [name for name in names if name in other_names]
    if sampler.engine == other.engine and shared != [name for name in other_names if name in names]:
        parts.append(" → ".join(names))
    else:
        parts += [s.name for s in sampler.stages if not s.given and s.name not in other_names]
    lacking = [f"no {name}" for name in others if name not in own]
    return ", ".join(parts or lacking) or settings_line(sampler)


def stage_values(stage: Stage) -> str:
    """The values given to a stage, without their names."""
    return ", ".join(map(value_text, stage.given.values()))


def short_help(stage: Stage) -> str:
    """The first paragraph of a stage's help."""
    return " ".join(stage.help.partition("\n\n")[0].split())


def value_text(value: object) -> str:
    """A setting's value, shortened if it is a long list or mapping."""
    if isinstance(value, float):
        return f"{value:g}"
    return textwrap.shorten(repr(value), 40, placeholder=" …")
