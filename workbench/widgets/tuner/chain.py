"""The chain of stages as controls, built from the stages' own declarations."""

import ast
from collections.abc import Collection

from workbench.errors import WorkbenchError
from workbench.sampling.engines.ordering import Control
from workbench.sampling.sampler import Sampler
from workbench.views.sampling.sampler import short_help
from workbench.views.theme import Html, join, muted, tag
from workbench.widgets.controls import PaneCall, button, checkbox, slider, text_box, typed_integer


def chain_html(sampler: Sampler, unfolded: Collection[str]) -> Html:
    """A block for each stage, with the settings that are set, or all if it is `unfolded`."""
    shown: dict[str, Control] = {}  # A setting that stages share shows once.
    for control in sampler.controls:
        stage = sampler.stages[control.position]
        if control.setting.name in stage.given or not stage.given or stage.name in unfolded:
            shown.setdefault(control.key, control)
    return join(
        tag(
            "div",
            _head(sampler, position),
            *(_row(c, stage.name) for c in shown.values() if c.position == position),
            cls="wb-stage",
        )
        for position, stage in enumerate(sampler.stages)
    )


def typed_value(control: Control, typed: str | bool) -> object:
    """What the text in a setting's box means. An empty box unsets it."""
    if isinstance(typed, bool) or control.setting.kind is str:
        return typed
    try:
        if control.setting.slider_range and typed.strip():
            number = typed_integer(typed)
            return number if isinstance(number, int) else float(number)
        return ast.literal_eval(typed.strip() or "None")
    except (SyntaxError, TypeError, ValueError):
        how = "with a point for decimals" if control.setting.kind is float else "as in Python"
        raise WorkbenchError(
            f"{control.key} must be {control.setting.allowed}, written {how}, not {typed!r:.60}."
        ) from None


def _head(sampler: Sampler, position: int) -> Html:
    stage, names = sampler.stages[position], [stage.name for stage in sampler.stages]
    name, last = stage.name, len(names) - 1
    # By name where possible, so that a second click on a stale picture cannot hit another stage.
    which = name if names.count(name) == 1 else position

    def tool(sign: str, help: str, call: PaneCall, enabled: bool = True) -> Html:
        return button(sign, help, call, "wb-tool", enabled)

    fold = tool("⋯", f"Show or hide the other settings of {name}", ("fold", name))
    return tag(
        "div",
        tag("b", muted(f"{position + 1} "), name, title=short_help(stage), cls="wb-cut"),
        fold if 0 < len(stage.given) < len(stage.settings) else None,
        tool("↑", f"Run {name} earlier", ("move_stage", which, position - 1), position > 0),
        tool("↓", f"Run {name} later", ("move_stage", which, position + 1), position < last),
        tool("✕", f"Remove {name}", ("remove_stage", which)),
        cls="wb-stage-head",
    )


def _row(control: Control, stage: str) -> Html:
    key, _, setting, value = control
    common = key, f"{setting.help} It must be {setting.allowed}.".strip(), ("set", key)
    if setting.slider_range:
        field = slider(*common, value, setting.slider_range)
    elif setting.kind is bool:
        field = checkbox(*common, bool(value))
    else:
        literal = value is not None and setting.kind is not str
        typed = repr(value).replace("-inf", "-1e999") if literal else value
        field = text_box(*common, typed, live=False)
    name = None if key == stage else tag("span", key, cls="wb-muted", title=key)
    return tag("div", name, field, cls=f"wb-setting-row wb-setting-{key}")
