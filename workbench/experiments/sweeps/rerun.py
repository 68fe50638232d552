"""A sweep's run, made again as a full trace or as a check."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.errors import WorkbenchError
from workbench.experiments.analysis.sweep_run import SweepRun
from workbench.experiments.metrics import first_difference
from workbench.experiments.sweeps.plan import Plan, Variant
from workbench.experiments.sweeps.prompts import read_prompt
from workbench.experiments.sweeps.scheduling import SweepJob, run_jobs
from workbench.generation.api import branch, generate
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.models.model import Model
from workbench.traces.trace import Trace


def reopen(model: Model | Remote, plan: Plan, variant: Variant, run: SweepRun) -> Trace:
    """The run's trace. Where rounding tips a near tie the other way, its token is `forced`."""
    if not variant.runnable:
        raise WorkbenchError(
            "This run used a stage or cache rule of your own, and a store holds no code. Call "
            "wb.sweep with it and the same store, which makes nothing again, and use those results."
        )
    if read_prompt(model, run.prompt, plan.options).id != run.key.prompt_id:
        raise WorkbenchError(
            f"The prompt {run.prompt!r:.60} now has other tokens than when it ran, so the "
            "tokenizer or chat template has changed. Load the revision that made the sweep."
        )
    request = plan.request(run.prompt, variant, run.seed, record=True)
    if isinstance(model, Remote):
        if (trace := model.stream(request).result()).text != run.text:
            raise WorkbenchError(
                "Asked again with the same seed, the server wrote another text, so this run cannot "
                "be reopened. wb.probe tells whether it repeats a seed. Try concurrency=1."
            )
        return trace
    trace, step = _followed(model, request, run)
    if step is not None:
        raise WorkbenchError(
            f"Made again, this run parts from its stored tokens at step {step}. One of its "
            "stages is not a pure function, or code has changed since. Sweep into a new store."
        )
    return trace


def reproduces(model: Model, plan: Plan, variant: Variant, runs: Sequence[SweepRun]) -> bool:
    """Whether `variant` makes these runs again, within rounding."""
    if not runs:
        return True
    old, jobs = {run.key: run for run in runs}, {}
    for key, run in old.items():
        request = plan.request(run.prompt, variant, run.seed, max_tokens=len(run.tokens))
        jobs[key] = SweepJob(key, request, read_prompt(model, run.prompt, plan.options))
    logits = model.probe([jobs[runs[0].key].prompt.encoded.tokens[:8]], model.make_cache(), 1)
    allowed = model.rounding.allowed(logits)
    reports = run_jobs(model, list(jobs.values()))
    for new in [run for report in reports for run in report.runs]:
        run = old[new.key]
        if new.failed:
            return False
        if new.tokens != run.tokens:
            trace, step = _followed(model, replace(jobs[run.key].request, record=True), run)
            if step is not None:
                return False
            new = SweepRun.from_trace(run.key, run.prompt, trace)
        if max(abs(new.surprise - run.surprise), abs(new.distortion - run.distortion)) > allowed:
            return False
    return True


def _followed(model: Model, request: Request, run: SweepRun) -> tuple[Trace, int | None]:
    """A trace that follows `run` through near ties, and the step at which it cannot, if any."""
    trace = generate(model, request.prompt, request.sampler, **request.options)
    while (step := first_difference(trace.tokens, run.tokens)) is not None:
        if trace.finish_reason == "interrupted":
            raise KeyboardInterrupt
        ended = step == min(len(trace), len(run.tokens))
        if ended or not _near_tie(model, trace, step, run.tokens[step]):
            break
        trace = branch(model, trace, step, run.tokens[step], cache_policy=request.cache_policy)
    return trace, step


def _near_tie(model: Model, trace: Trace, step: int, token: int) -> bool:
    """Whether moving the logits within rounding is enough to draw `token` at this step."""
    logits = np.array(trace.logits(step))
    nudge = model.rounding.allowed(logits)
    logits[token] += nudge
    logits[trace.tokens[step]] -= nudge
    return trace.sampler.step(logits, trace.head(step).state(), trace.seed).token == token
