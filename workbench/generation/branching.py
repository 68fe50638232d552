"""Turning the first steps of a trace back into a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, whole_number
from workbench.generation.options import ENDING_OPTIONS, STEERING_OPTIONS, fresh_seed
from workbench.generation.request import Request
from workbench.generation.run import Run
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt
from workbench.traces.trace import Trace

Given = int | str | Sequence[int] | None
_CHANGEABLE = (
    "sampler",
    "seed",
    "max_tokens",
    *ENDING_OPTIONS,
    "draft",
    "cache_policy",
    "record",
    *STEERING_OPTIONS,
)


def branch_run(
    model: Model,
    trace: Trace,
    step: int,
    token: Given,
    changes: dict[str, Any],
    origin: str = "forced",
) -> Run:
    """The run that continues `trace` from `step`, with `token` of this `origin`."""
    check_origin(model, trace)
    step = whole_number("step", step, 0, len(trace))
    given = _token_ids(model, token)
    request = branch_request(trace, step, len(given), changes)
    in_answer = trace.meta.get("in_answer", False)
    prompt = Prompt(list(trace.prompt_tokens), trace.meta["in_thinking"], in_answer=in_answer)
    seed = fresh_seed() if request.seed is None else request.seed
    head = trace.head(step, request.sampler_for(model, prompt, inherited=True), seed)
    head.record = request.record
    head.meta |= request.described(model, prompt) | {"branched_at": step}
    run = Run(model, request, prompt, head, given, origin)
    if len(given) > max(run.room, 1):
        raise WorkbenchError(
            f"{token!r:.60} is {len(given)} tokens, and the run has room for {run.room} after step "
            f"{step}. Raise max_tokens, or give less."
        )
    return run


def check_origin(model: Model, trace: Trace) -> None:
    """Refuse a trace that this model cannot go on from."""
    if not isinstance(trace, Trace):
        raise WorkbenchError(f"branch takes a trace from wb.generate, not {trace!r:.60}.")
    if server := trace.meta.get("server"):
        raise WorkbenchError(f"This trace was made by {server}. Branch on that, from wb.connect.")
    if not trace.prompt_tokens:
        raise WorkbenchError(f"This run never started, so it has no steps. {trace.error}")
    check_maker(model, trace, "generate the trace again with this one")


def check_maker(model: Model, trace: Trace, remedy: str) -> None:
    """Refuse a trace that another model made."""
    if why := model.mismatch(trace.meta.get("fingerprint")):
        raise WorkbenchError(
            f"This trace was made by {trace.meta.get('model')}, and this {model.name} {why}. Load "
            f"that model, or {remedy}."
        )


def _token_ids(model: Model, token: Given) -> list[int]:
    if token is None:
        return []
    if isinstance(token, int | np.integer):
        return model.check_tokens([token])
    if not isinstance(token, Sequence) or not token:
        raise WorkbenchError(
            f"token must be some text, an id or a list of ids, not {token!r:.60}. Another sampler "
            "goes in sampler=."
        )
    return model.encode_text(token) if isinstance(token, str) else model.check_tokens(token)


def branch_request(trace: Trace, step: int, given: int, changes: dict[str, Any]) -> Request:
    """The request of a branch that starts with `given` tokens. Its limit counts from step 0."""
    changes = {name: value for name, value in changes.items() if value is not None}
    for name in changes:
        if name not in _CHANGEABLE:
            raise WorkbenchError(
                f"A branch keeps its trace's {name}. Generate a new trace instead."
            )
    limit, policy = trace.meta["max_tokens"], trace.meta["policy"]
    if "max_tokens" in changes:
        changes["max_tokens"] = step + whole_number("max_tokens", changes["max_tokens"])
    elif step + max(given, 1) > limit:
        changes["max_tokens"] = step + max(given - 1, 0) + (limit or Request.max_tokens)
    if "min_tokens" not in changes:
        changes["min_tokens"] = min(
            trace.meta.get("min_tokens", 0), changes.get("max_tokens", limit)
        )
    elif whole_number("min_tokens", changes["min_tokens"]):
        changes["min_tokens"] += step
    request = Request.of(trace, **changes)
    if (request.policy and request.policy.name) != policy:
        raise WorkbenchError(f"A branch keeps its trace's cache policy, {policy}. Pass that one.")
    return request
