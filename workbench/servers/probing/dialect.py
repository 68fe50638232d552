"""Which dialect agrees with the findings on settings, order and history."""

from workbench.sampling.engines.dialects import ENGINES, Engine
from workbench.sampling.sampler import Sampler
from workbench.servers.apis.ollama import Ollama
from workbench.servers.probing.filters import PAIRS
from workbench.servers.probing.penalties import PENALTIES
from workbench.servers.probing.report import HONOURED, IGNORED, Finding
from workbench.servers.probing.trials import EXTRAS, Trials, Undecided


def which_fits(trials: Trials) -> Finding:
    """The one dialect that fits, or among several the one that the server claims."""
    claimed, is_ollama = trials.api.engine, isinstance(trials.api, Ollama)
    names = [name for name in ENGINES if name.startswith("ollama") or not is_ollama]
    conflicts = {name: _conflict(trials, ENGINES[name]) for name in names}
    fits = [name for name in names if conflicts[name] is None and name != "ollama-wip"]
    doubts = [f.doubt for f in trials.findings.values() if f.doubt is not None]
    doubt = min(sum(doubts), 1.0)
    if not fits:
        nearest = [claimed] if claimed in conflicts else names
        reasons = (f"unlike {name}, {conflicts[name]}" for name in nearest if conflicts[name])
        return Finding("none fits", "; ".join(reasons), doubt, amiss=True)
    if trials.found("temperature before top_p") is None:
        raise Undecided("the order of its stages is unknown")
    if len(fits) > 1 and claimed not in fits:
        raise Undecided(f"{', '.join(fits)} all fit")
    name = claimed if claimed in fits else fits[0]
    evidence = f"it agrees with all {len(doubts)} findings on settings, order and history"
    return Finding(name, evidence, doubt, name)


def _conflict(trials: Trials, row: Engine) -> str | None:
    """The first finding that this engine would not have given."""
    idle = Sampler(row.name).replace(**{k: 2 for k in PENALTIES if k in row.settings}).ignored
    for name, finding in trials.findings.items():
        works = name in row.settings and name not in idle
        if finding.answer == HONOURED and not works:
            return f"it honours {name}"
        # An engine may have a setting that its OpenAI-style endpoint leaves out.
        if finding.answer == IGNORED and works and (trials.api.exact or name not in EXTRAS):
            return f"it ignores {name}"
    for one, other in PAIRS:
        first, order = trials.found(f"{one} before {other}"), list(row.stages)
        if first is not None and first != (order.index(one) < order.index(other)):
            return f"{one} comes {'before' if first else 'after'} {other}"
    counts_prompt = row.stages["penalties"].options.get("counts") != "generated"
    for name in PENALTIES:
        sees = trials.found(f"{name} sees the prompt")
        if sees is not None and sees != (counts_prompt or name == "repeat_penalty"):
            return f"{name} {'sees' if sees else 'does not see'} the prompt"
    return None
