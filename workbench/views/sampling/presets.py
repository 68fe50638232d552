"""A preset's account of its fields, and an export."""

from workbench.files.presets.exports import Export
from workbench.files.presets.preset import Field, Preset
from workbench.views import theme
from workbench.views.sampling.sampler import setting_notes

_COLOURS = {"applied": theme.BLUE, "defaulted": theme.PURPLE, "unsupported": theme.GREY}


def preset_html(preset: Preset) -> str:
    """The chain, the fields that shape it, and the rest folded away."""
    shaping = [f for f in preset.fields if f.status != "unsupported" or f.matters]
    idle = [f for f in preset.fields if f.status == "unsupported" and not f.matters]
    chain = theme.join((theme.badge(stage.name) for stage in preset.sampler.stages), " → ")
    return theme.card(
        preset.name,
        theme.tag("div", chain),
        _fields(shaping),
        theme.details(f"{len(idle)} more, with no effect", _fields(idle)) if idle else None,
        facts=[preset.format, preset.sampler.engine and f"runs as {preset.sampler.engine}"],
    )


def export_html(export: Export) -> str:
    """The text to copy, with what it leaves out."""
    losses = setting_notes({name: f"{why}." for name, why in export.dropped.items()}, "dropped")
    text = theme.tag("pre", export.text, style="white-space:pre-wrap")
    return theme.card("Export", text, *losses, facts=[export.format])


def _fields(fields: list[Field]) -> theme.Html:
    rows = []
    for field in fields:
        status = theme.badge(
            field.status, theme.ORANGE if field.matters else _COLOURS[field.status]
        )
        rows.append([field.name, f"{field.value!r:.60}", status, field.note])
    return theme.table(["field", "value", "status", "note"], rows)
