"""Running one step of a trace again, with a tap open."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.caching.context import Context
from workbench.caching.kinds import layers_of
from workbench.caching.layer import Layer
from workbench.caching.lossy.policy import CachePolicy, PolicyLike, as_policy, reading_of
from workbench.errors import WorkbenchError
from workbench.generation.branch_cache import BranchCache
from workbench.generation.branching import check_maker
from workbench.generation.request import Request
from workbench.models.model import Model, check_model
from workbench.models.rounding import largest_gap
from workbench.models.tapped_pass import TappedPass
from workbench.models.taps import tap
from workbench.traces.replay import step_index
from workbench.traces.trace import Trace

_WORTH_KEEPING = 32  # Tokens. Fewer are read again sooner than they are stored.


@dataclass(frozen=True)
class Revisit:
    """The pass over the last of `tokens`, which predicts `step`."""

    step: int
    tokens: list[int]
    logits: np.ndarray
    tapped: TappedPass
    before: list[Layer]  # Each layer's cache around the pass. Only its bookkeeping is still good.
    after: list[Layer]
    warning: str | None  # Set if the trace has other logits than these.


def revisit(
    model: Model,
    trace: Trace,
    step: int,
    policy: PolicyLike | None,
    *,
    hidden: bool = False,
    attention: bool = False,
) -> Revisit:
    """Run the pass behind `step` under the run's cache policy, from its cache if that is kept."""
    check_model(model)
    if not isinstance(trace, Trace):
        raise WorkbenchError(f"Expected a trace from wb.generate or wb.score, not {trace!r:.60}.")
    check_maker(model, trace, "let this one read the text with wb.score")
    step = step_index(step, len(trace))
    tokens = trace.prompt_tokens + trace.tokens[:step]
    cache = _context_before(model, trace, tokens, _policy_of(trace, policy)).cache
    before = [copy.copy(layer) for layer in layers_of(cache)]
    with tap(model, hidden=hidden, attention=attention) as passes:
        logits = model.forward([tokens[-1:]], cache)[0, 0]
    logits, warning = _reconciled(model, trace, step, logits)
    return Revisit(step, tokens, logits, passes[0], before, layers_of(cache), warning)


def _policy_of(trace: Trace, given: PolicyLike | None) -> CachePolicy | None:
    name = trace.meta.get("policy")
    if given is None:
        return Request.of(trace).policy if name else None
    if (policy := as_policy(given)).name != name:
        raise WorkbenchError(
            f"This trace ran under {name or 'the exact cache'}, not {policy.name}. Pass that "
            "policy, or generate the trace again under this one."
        )
    return policy


def _context_before(model: Model, trace: Trace, tokens: list[int], policy: Any) -> Context:
    """A context of its own that holds all but the last token."""
    kept = trace.prefix_cache or BranchCache(model)
    prompt = len(trace.prompt_tokens)
    if len(tokens) == prompt:  # A policy that acts after the prompt has yet to.
        policy = reading_of(policy)
    context, _ = kept.resume(model, tokens, policy, prompt_length=prompt)
    context.rewind(max(len(context) - len(tokens) + 1, 0))
    if missing := tokens[len(context) : -1]:
        context.extend(missing)
    if isinstance(kept, BranchCache) and len(missing) >= _WORTH_KEEPING:
        kept.keep(context)  # The next question is likely to be about a step nearby.
        trace.prefix_cache = kept
    return context


def _reconciled(
    model: Model, trace: Trace, step: int, logits: np.ndarray
) -> tuple[np.ndarray, str | None]:
    """The trace's logits if they are these but for rounding, which could reorder close tokens.

    Otherwise these, and a warning.
    """
    if not trace[step].recorded or trace[step].evidence:
        return logits, None
    recorded = trace.logits(step)
    if model.rounding.agree(logits, recorded):
        return recorded, None
    return logits, (
        f"The model's logits here differ from the trace's by up to "
        f"{largest_gap(logits, recorded):.2g} nats. The run may have mixed in another context's, "
        "or rounded differently under a lossy cache or on another device."
    )
