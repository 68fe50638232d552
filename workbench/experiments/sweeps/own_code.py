"""Whether a user's stage or cache rule still does what it did when its runs were made.

Code can change by any route, so only behaviour is compared, in two ways. A probe runs each stage
on made-up logits: it needs no forward pass, and sees a change to any one token. Making a few runs
again sees what only real logits, texts and keys bring out.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from workbench.errors import notice
from workbench.experiments.analysis.sweep_run import SweepRun
from workbench.experiments.sweeps.plan import Effects, Plan, Variant
from workbench.experiments.sweeps.prompts import SweepPrompt
from workbench.experiments.sweeps.rerun import reproduces
from workbench.generation.remote import Remote
from workbench.models.model import Model
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage

# The probe's inputs are part of the store's format.
MADE_UP = "made up"  # The name of the one text that is no prompt's.
_STEPS = 256
_SHARPNESS = (2.0, 5.0, 0.5, 9.0)
_FAILED = 1e9  # Stands for a step at which the stage raised; no real step comes near it.
_TOLERANCE = 1e-3  # Float32 rounding over a large vocabulary reaches a quarter of this.
RUNS_WITH_PROBE, RUNS_WITHOUT = 2, 8  # How many to make again, for each variant.


def with_probes(model: Model, plan: Plan, prompts: Iterable[SweepPrompt]) -> Plan:
    """The plan, with what each of the user's stages does after these prompts and along a text."""
    stages = {id(stage): stage for variant in plan.variants for stage in variant.own_stages}
    if not stages:
        return plan
    # RandomState's streams are frozen, where Generator's may change with NumPy.
    logits, weights = np.random.RandomState(0).standard_normal((2, model.vocab_size))
    weights += np.sign(weights)  # No token weighs nothing.
    made_up = [token % model.vocab_size for token in (11, 32, 13, 11, 32, 10, 198, 7)]
    texts = {MADE_UP: (made_up, min(plan.options["max_tokens"], _STEPS))}
    texts |= {prompt.id: (prompt.encoded.tokens, 1) for prompt in prompts}
    effects = {
        key: {name: _effects(model, stage, *text, logits, weights) for name, text in texts.items()}
        for key, stage in stages.items()
    }

    def probed(variant: Variant) -> Variant:
        own = [effects[id(stage)] for stage in variant.own_stages]
        probe = {name: [x for each in own for x in each[name]] for name in texts if own}
        return replace(variant, probe=probe)

    return replace(plan, variants=list(map(probed, plan.variants)))


def _effects(
    model: Model,
    stage: Stage,
    prompt: list[int],
    steps: int,
    logits: np.ndarray,
    weights: np.ndarray,
) -> list[float]:
    """For each step, a weighted sum of how far the stage moved each logit."""
    effects: list[float] = []
    try:
        sampler = Sampler.chain(stage)
        state = sampler.start(prompt, vocabulary=model.vocabulary)
        for step in range(steps):
            before = (np.roll(logits, 7919 * step) * _SHARPNESS[step % 4]).astype(np.float32)
            draw = sampler.step(before, state, 0)
            after = draw.path[-1].spread(draw.path[-1].logits, -1e30)
            # Compressed, so that a ban does not drown a small bias.
            moved = np.arcsinh(np.subtract(after, before, dtype=np.float64).clip(-1e30))
            effects.append(round(float(weights @ moved), 5))
            # Every third token repeats an earlier one, for stages that act on repetition.
            state = draw.accept(int(state.history.tokens[-3]) if step % 3 == 2 else None)
    except Exception:  # Made-up input may be more than a stage expects.
        pass
    return effects + [_FAILED] * (steps - len(effects))


def same_probe(first: Effects, second: Effects) -> bool:
    """Whether two probes agree, within rounding, on every text that both have."""
    return all(
        math.isclose(a, b, rel_tol=0, abs_tol=_TOLERANCE)
        for name in first.keys() & second.keys()
        for a, b in zip_longest(first[name], second[name], fillvalue=math.nan)
    )


def telling_runs(runs: Iterable[SweepRun], count: int) -> list[SweepRun]:
    """The runs likeliest to show a change: the longest, from as many prompts as possible."""
    by_prompt = defaultdict(list)
    for run in sorted(runs, key=lambda run: (-len(run.tokens), run.key)):
        if run.tokens and not run.failed:
            by_prompt[run.key.prompt_id].append(run)
    return list(filter(None, chain.from_iterable(zip_longest(*by_prompt.values()))))[:count]


def with_stored_ids(
    model: Model | Remote, plan: Plan, stored: Sequence[Variant], runs: Iterable[SweepRun]
) -> Plan:
    """The plan, in which each variant that behaves as a stored one did takes that one's id."""
    runs_of, described_as = defaultdict(list), defaultdict(list)
    for run in runs:
        runs_of[run.key.variant_id].append(run)
    for old in stored:
        described_as[old.description].append(old)

    def behaves_as(variant: Variant, old: Variant) -> bool:
        if isinstance(model, Remote) or not any(variant.own_code):
            return not old.probe
        few = old.probe and not variant.own_code[1]  # A cache rule has no probe.
        wanted = [run for run in runs_of[old.id] if run.key.prompt_id in plan.prompts]
        sample = telling_runs(wanted or runs_of[old.id], RUNS_WITH_PROBE if few else RUNS_WITHOUT)
        return same_probe(variant.probe, old.probe) and reproduces(model, plan, variant, sample)

    found: dict[str, Variant] = {}
    changed = []
    for variant in {variant.id: variant for variant in plan.variants}.values():
        rivals = described_as[variant.description]
        rivals.sort(key=lambda old: not runs_of[old.id])  # One with no runs proves little.
        if same := next((old for old in rivals if behaves_as(variant, old)), None):
            rivals.remove(same)
            found[variant.id] = same
        elif any(runs_of[old.id] for old in rivals):
            changed.append(variant)
    if changed:
        notice(
            f"Your code in {changed[0].own_code_names} no longer does what the store recorded, so "
            "it is swept as a new setting."
        )
    ids = _ids(plan.variants, stored, found)
    variants = [
        replace(v, id=ids[v.id], probe={**found.get(v.id, v).probe, **v.probe})
        for v in plan.variants
    ]
    return replace(plan, variants=variants)


def _ids(
    variants: Sequence[Variant], stored: Sequence[Variant], found: Mapping[str, Variant]
) -> dict[str, str]:
    """Each variant's id in the store. A new one reuses the halves that the store already knows."""
    built_in = {
        said: half
        for old in stored
        for said, half, own in zip(old.description, old.halves, old.own_code, strict=True)
        if not own
    }
    known: dict[str, str] = {}
    for variant in variants:
        if variant.id in found:
            known |= zip(variant.halves, found[variant.id].halves, strict=True)
    ids = {ours: old.id for ours, old in found.items()}
    taken = {old.id for old in stored}
    for variant in variants:
        if variant.id not in ids:
            parts = zip(variant.description, variant.halves, variant.own_code, strict=True)
            fresh = [half if own else built_in.get(said, half) for said, half, own in parts]
            options = ["-".join(known.get(half, half) for half in fresh), "-".join(fresh)]
            ids[variant.id] = next((each for each in options if each not in taken), variant.id)
            taken.add(ids[variant.id])
    return ids
