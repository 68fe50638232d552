"""A sampler as a server will run it. What the server cannot honour is refused."""

from workbench.errors import WorkbenchError
from workbench.files.presets.exports import translate
from workbench.sampling.engines.defaults import in_terms_of
from workbench.sampling.engines.dialects import ENGINES, NO_ENGINE
from workbench.sampling.sampler import Sampler
from workbench.sampling.stages.catalogue import SETTINGS
from workbench.servers.apis.base import SWITCHES, Api
from workbench.servers.chunks import Body

# llama.cpp takes any order of the stages between these.
_LLAMA_CPP_ENDS = {"logit_bias": -1, "mirostat": 1, "adaptive_p": 2}


def fitted(api: Api, sampler: Sampler) -> tuple[Sampler, Body, list[str]]:
    """The sampler that will run, the value to send for each setting, and the stages' order."""
    engine, openai = api.engine, ENGINES["vllm"]  # vLLM takes OpenAI's settings as OpenAI does.
    row = ENGINES[engine] if engine else openai
    given = in_terms_of(openai, sampler.settings)
    for name, value in given.items():
        idle = name not in SETTINGS or value == SETTINGS[name].default
        if not idle and name not in (*api.settings, "repeat_last_n", "do_sample"):
            remedy = "." if api.exact else ", or name the server's engine= in wb.connect."
            raise WorkbenchError(f"{api.title} has no {name}. Leave it out{remedy}")
    if sampler.engine is None and sampler.order is None:  # Only settings, so the server's order.
        sampler = Sampler(engine, **in_terms_of(row if engine else NO_ENGINE, given))
    settings, order, dropped = translate(sampler, row, spelling=openai)
    for name, reason in dropped.items():
        raise WorkbenchError(f"{name} cannot be sent to {api.title}: {reason}. Leave it out.")
    moved = Sampler(row.name, **in_terms_of(row, settings))
    if engine and (sampler.engine != engine or sampler.order is not None):
        stages = _stages_in_order(api, moved, order)
        sampler = sampler if sampler.engine == engine else moved.with_stages(stages)
    # Whatever is not stated would take the server's default, which nothing here has seen.
    switches = SWITCHES if api.exact else ("temperature", "top_p")
    off = {name: row.settings[name].default for name in switches if name in row.settings}
    sent = {name: value for name, value in (off | settings).items() if name in api.settings}
    return sampler, sent, order


def _stages_in_order(api: Api, moved: Sampler, order: list[str]) -> list[str]:
    """The names of the stages of `moved` in `order`, if the server can run them so."""
    usual = [stage.name for stage in moved.stages]
    named = dict.fromkeys("temperature" if name == "greedy" else name for name in order)
    wanted = [name for name in named if name in usual]
    places = _LLAMA_CPP_ENDS if api.engine == "llama.cpp" else {n: usual.index(n) for n in usual}
    if wanted != sorted(wanted, key=lambda name: places.get(name, 0)):
        raise WorkbenchError(
            f"{api.title} cannot run the order {', '.join(wanted)}. For the same settings in its "
            "own order, pass wb.Sampler(**sampler.settings)."
        )
    return wanted
