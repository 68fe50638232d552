"""The built-in stages and their settings, by name."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from workbench.sampling.constraints import grammar, length, thinking
from workbench.sampling.stage import Setting, Stage
from workbench.sampling.stages import filters, penalties, temperatures

# In the order of a sampler with no engine.
STAGES: dict[str, Stage] = {
    stage.name: stage
    for stage in (
        penalties.logit_bias,
        penalties.penalties,
        penalties.dry,
        penalties.no_repeat_ngram,
        filters.greedy,
        temperatures.temperature,
        filters.top_n_sigma,
        filters.top_h,
        filters.top_k,
        filters.top_p,
        filters.min_p,
        filters.typical,
        filters.epsilon,
        filters.eta,
        filters.top_a,
        filters.tail_free,
        filters.p_less,
        filters.xtc,
        temperatures.mirostat,
        temperatures.adaptive_p,
    )
}
SETTINGS: dict[str, Setting] = {
    name: setting for stage in STAGES.values() for name, setting in stage.settings.items()
}
stages = SimpleNamespace(**STAGES, log_softmax=penalties.log_softmax)

# All the code that a saved sampler can name.
BUILT_IN: dict[str, Stage] = vars(stages) | {
    stage.name: stage for stage in (grammar.GRAMMAR, thinking.THINKING_BUDGET, length.MIN_TOKENS)
}
PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
# The settings that turn a stage on, by default its first. The rest only tune it.
_SWITCHES = {"penalties": PENALTIES, "temperature": ("temperature", "dynatemp_range")}


def built_in(stage: Stage) -> bool:
    """Whether all of a stage's code is the workbench's, and none a user's."""
    ours = BUILT_IN.get(stage.name)
    code = stage.function, stage.init, stage.accept
    return ours is not None and code == (ours.function, ours.init, ours.accept)


def non_default(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the built-in settings that differ from what leaving them out means."""
    return {k: v for k, v in settings.items() if k in SETTINGS and v != SETTINGS[k].default}


def turns_on(settings: Mapping[str, Any], name: str) -> bool:
    """Whether these settings make the stage of this name do anything."""
    switches = _SWITCHES.get(name) or list(STAGES[name].settings)[:1]
    if name in ("top_n_sigma", "adaptive_p") and settings.get(switches[0], -1) < 0:
        return False
    return not non_default(settings).keys().isdisjoint(switches)


def is_off(stage: Stage) -> bool:
    """Whether a built-in stage is set to do nothing on any row."""
    return stage.name in STAGES and built_in(stage) and not turns_on(stage.arguments, stage.name)
