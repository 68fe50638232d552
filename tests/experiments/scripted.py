"""Sweep results whose runs a test dictates, with no model."""

from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.sweeps.plan import Plan, variants_of
from workbench.experiments.sweeps.results import LabelledRun, SweepResults

USUAL = {"tokens": (1, 2, 3, 4), "text": "a b c d", "answer": "", "finish_reason": "max_tokens"}
USUAL |= {"error": None, "surprise": 1.0, "distortion": 0.0}


def scripted(samplers, draw=lambda prompt, variant, seed: {}, prompts=3, seeds=1):
    """`draw` gives the fields of a run that are not the usual ones, from its three indices."""
    variants = variants_of(samplers if isinstance(samplers, list | dict) else [samplers], [None])
    named = {str(prompt): str(prompt) for prompt in range(prompts)}
    rows = [
        LabelledRun(variant, SweepRun(RunKey(p, variant.id, s), p, **USUAL | draw(int(p), v, s)))
        for p in named
        for v, variant in enumerate(variants)
        for s in range(seeds)
    ]
    plan = Plan({"name": "scripted"}, {"max_tokens": 4}, named, variants)
    return SweepResults.of(plan, rows)
