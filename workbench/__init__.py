"""See why a language model chose that token, and what its cache holds.

Names are imported on first use, so `import workbench` does not load MLX, pandas or Jupyter.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "errors": ["WorkbenchError"],
    "sampling.sampler": ["Sampler"],
    "sampling.stage": ["Candidates", "History", "Setting", "Stage", "stage"],
    "sampling.stages.catalogue": ["stages"],
    "sampling.adapters": ["from_mlx_lm"],
    "sampling.constraints.grammar": ["grammar"],
    "sampling.partial.unknown": ["Unknown"],
    "sampling.vocabulary": ["Vocabulary"],
    "files.presets.loading": ["load_preset"],
    "files.presets.exports": ["export_preset"],
    "files.prompts": ["load_prompts"],
    "models.model": ["Model"],
    "models.loading": ["load"],
    "models.tiny": ["tiny"],
    "caching.context": ["Context", "load_context"],
    "caching.prefix.prefix_cache": ["PrefixCache"],
    "caching.lossy.policy": ["CachePolicy"],
    "caching.inspection.tables": ["inspect_cache"],
    "caching.inspection.diff": ["diff_caches"],
    "traces.trace": ["Trace"],
    "sampling.partial.evidence": ["Evidence"],
    "servers.responses": ["load_trace"],
    "traces.engine_comparison": ["compare_engines"],
    "generation.request": ["Request"],
    "generation.batcher": ["Batcher"],
    "generation.api": ["generate", "generate_batch", "stream", "branch", "stream_branch", "score"],
    "generation.steering.mix": ["mix"],
    "generation.search.reselection": ["search"],
    "generation.search.beams": ["beam_search"],
    "generation.search.particles": ["smc"],
    "experiments.forks": ["forks"],
    "generation.drafts.report": ["speculation_report"],
    "servers.server": ["connect"],
    "servers.probing.probe": ["probe"],
    "experiments.sweeps.sweep": ["sweep", "grid", "load_sweep"],
    "experiments.loops.diagnosis": ["diagnose_loop"],
    "experiments.fidelity": ["cache_fidelity"],
    "experiments.inside.lens": ["lens"],
    "experiments.inside.attention": ["attention"],
    "experiments.model_comparison": ["compare_models"],
    "experiments.simulation": ["simulate"],
    "widgets.tuner.tuner": ["tune"],
    "widgets.cache_explorer.explorer": ["explore_cache"],
    "widgets.sweep_explorer": ["explore_sweep"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
