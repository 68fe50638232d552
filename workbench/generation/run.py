"""A request under way: its sampler's state, its text so far, and when it ends."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.generation.options import fresh_seed
from workbench.generation.request import Request, check_same_tokens
from workbench.generation.steering.ban import Ban
from workbench.generation.steering.mix import mixed_table
from workbench.generation.steering.phrases import phrases_of
from workbench.generation.steering.steering import Seen, Steering
from workbench.generation.text.segments import Segmenter
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt
from workbench.sampling.constraints.grammar import grammar_ended, is_grammar
from workbench.sampling.draw import Draw
from workbench.sampling.sampler import Sampler
from workbench.traces.records import Mixed
from workbench.traces.trace import Trace
from workbench.traces.transcript import Event


@dataclass(frozen=True)
class Update:
    """One new token. `text` is what it adds to `trace.text`; `events` are that text, parsed.

    Text that may yet become a stop string, a marker or a whole character comes with a later token.
    """

    step: int
    token: int
    text: str
    events: tuple[Event, ...]


def _segmenter_after(request: Request, prompt: Prompt, trace: Trace, model: Model) -> Segmenter:
    """The request's segmenter, once it has read the trace's tokens and given out their text."""
    segmenter = Segmenter(
        model.vocabulary,
        model.chat_format,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        stop_in_thinking=request.stop_in_thinking,
        min_tokens=request.min_tokens,
        in_thinking=prompt.in_thinking,
        in_answer=prompt.in_answer,
        tools=request.tools,
        stages=trace.sampler.stages,
    )
    for token in trace.tokens:
        segmenter.push(token)
    segmenter.take_text()
    return segmenter


def _ban_for(request: Request, model: Model, trace: Trace, forced: int) -> Ban | None:
    if not request.ban:
        return None
    grammar = any(map(is_grammar, trace.sampler.stages))
    phrases = phrases_of(request.ban, model.vocabulary)
    return Ban(phrases, trace.tokens, len(trace) + forced, grammar)


class Run:
    """A request on its way through a `Batcher`.

    `trace` grows as the batcher steps, and `listener`, if set, is given each `Update`. After a
    failure, `exception` is what was raised. A `trace` that has tokens already is continued.

    The next tokens are the `given` ones, whatever is drawn, and have this `origin`: "forced" in a
    branch, "given" to be scored and no more, or "sampled" to count as draws. A ban can take back
    only the last kind, of which a run with a ban is given at most one.

    Under a ban, steps are `written` first, and reach `trace` once they cannot be taken back.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        prompt: Prompt,
        trace: Trace | None = None,
        given: Iterable[int] = (),
        origin: str = "forced",
    ) -> None:
        if isinstance(request.draft, Model):
            check_same_tokens(model, request.draft, "draft")
        if trace is None:
            typed, meta = request.prompt, request.described(model, prompt)
            meta["prompt"] = typed if isinstance(typed, str) else None
            if isinstance(typed, list | tuple) and typed and isinstance(typed[0], Mapping):
                meta["messages"] = deepcopy(list(typed))  # A chat loop goes on to change them.
            seed = fresh_seed() if request.seed is None else request.seed
            sampler = request.sampler_for(model, prompt)
            trace = Trace(prompt.tokens, sampler, seed, model.vocabulary, meta, request.record)
        trace.policy = request.policy
        trace.unsaved = {"amateur": request.amateur, "mix": request.mix}
        self.request = request
        self.prompt = prompt
        self.trace = trace
        self.given = deque(given)
        self.listener: Callable[[Update], object] | None = None
        self.on_draw: Callable[[int, Draw], object] | None = None  # With the draw's step.
        self.on_cancel: Callable[[Run], object] | None = None
        self.exception: Exception | None = None
        self.cache_bytes: int | None = None  # In use when it ended.
        self.state: Any = None  # The sampler's, from `begin` until the run ends.
        self.last_token = trace[-1].token if len(trace) else -1
        self.others = request.other_prompts(model, prompt)
        prompts = [(model, prompt.tokens), *self.others]
        self.prompts = [tokens for _, tokens in prompts]  # Of its own context, then the others.
        rooms = (its.max_positions - len(tokens) for its, tokens in prompts if its.max_positions)
        self.longest = len(prompt.tokens) + min([request.max_tokens, *rooms])  # Of `length`.
        forced = 0 if origin == "sampled" else len(self.given)
        mix, ban = request.mix_for(prompt), _ban_for(request, model, trace, forced)
        self.steering = Steering(trace.sampler, mix, ban) if mix or ban else None
        self.written, self._ban = trace.fork() if ban else trace, ban
        self._held: list[Update] = []  # One for each step that has not reached `trace`.
        self._model = model
        self._origin = origin
        self._segmenter = _segmenter_after(request, prompt, trace, model)

    @classmethod
    def refused(cls, model: Model, request: Request, error: Exception) -> Run:
        """A run that failed before it had a prompt."""
        sampler, limit = request.sampler or Sampler(), request.max_tokens
        plain = Request(request.prompt, sampler, max_tokens=limit, seed=request.seed)
        run = cls(model, plain, Prompt([]))
        run.fail(error)
        return run

    def __repr__(self) -> str:
        return f"<Run: {len(self.trace):,} tokens, {self.trace.finish_reason or 'running'}>"

    def fork(self, seed: int) -> Run:
        """A copy that goes on by itself with this seed, outside any batcher. It has no ban."""
        other = copy(self)
        other.trace = other.written = self.trace.fork()
        other.trace.seed, other._segmenter = seed, self._segmenter.fork()
        other.on_cancel = other.listener = None
        return other

    def cancel(self) -> None:
        """End the run at the batcher's next step, keeping its tokens. Safe from any thread."""
        if (notify := self.on_cancel) is not None:
            notify(self)

    @property
    def done(self) -> bool:
        return self.trace.finish_reason is not None

    @property
    def tokens(self) -> list[int]:
        """The prompt and all that follows it."""
        return self.prompt.tokens + self.written.tokens

    @property
    def length(self) -> int:
        """How many those are."""
        return len(self.prompt.tokens) + len(self.written)

    @property
    def room(self) -> int:
        """How many more tokens the run may have."""
        return self.longest - self.length

    def begin(self) -> None:
        """Set up the sampler's state, and end the run if it has nowhere to go."""
        if self.done:
            return
        try:
            self.state = self.trace.state()
        except Exception as error:  # A user's stage may raise anything.
            self.fail(error)
        else:
            if reason := self._reason_to_end():
                self.finish(reason)

    def advance(
        self,
        logits: np.ndarray,
        seconds: float,
        drafted: int | None = None,
        sibling: Draw | None = None,
        others: Sequence[np.ndarray] = (),
    ) -> Draw | None:
        """Add the token that `logits`, which took `seconds`, lead to.

        `sibling` is another run's draw from the same logits, whose passes over them are reused.
        `others` are the further contexts' logits. None if the run failed, or was sent back.
        """
        start, seed = time.perf_counter(), self.trace.seed
        try:
            given = self.given.popleft() if self.given else None
            if self.steering is None:
                raw = logits if sibling is None else sibling.path[0]
                seen, draw = Seen(logits), self.trace.sampler.step(raw, self.state, seed)
            elif drawn := self.steering.draw(
                logits, others, self.state, seed, given, self.room == 1
            ):
                seen, draw = drawn
            else:
                self._go_back()
                return None
            token, origin = draw.token, "drafted" if draw.token == drafted else "sampled"
            if given is not None and not seen.taken_back:
                token, origin = given, self._origin
            self.write(seen, draw, token, origin, seconds + time.perf_counter() - start)
        except Exception as error:  # A user's stage may raise anything.
            self.fail(error)
            return None
        return draw

    def write(self, seen: Seen, draw: Draw, token: int, origin: str, seconds: float) -> None:
        """Add `token`, at a step where the sampler made `draw`, and end the run if it is over."""
        self.state = draw.accept(token)
        if self.on_draw is not None:
            self.on_draw(len(self.written), draw)
        mixed: tuple[Mixed, ...] = ()
        if seen.rows and self.trace.record:
            mixed = mixed_table({**seen.rows, "mix": draw.path[0]}, token, self.trace.label)
        self.written.append(seen.logits, draw, token, seconds, origin, mixed, seen.taken_back)
        self.last_token = token
        events = self._segmenter.push(token)
        if reason := self._reason_to_end():
            events += self._segmenter.close()
        if self.listener is not None or self._ban:
            text = self._segmenter.take_text()
            self._held.append(Update(len(self.written) - 1, token, text, tuple(events)))
        if reason:
            self.finish(reason)
        elif self._held:
            self._release(self._ban.settled if self._ban else len(self.written))
            self._announce()

    def _release(self, steps: int) -> None:
        """Let the trace have the first so many steps."""
        self.trace.records.extend(self.written.records[len(self.trace) : steps])

    def _announce(self) -> None:
        while self._held and self._held[0].step < len(self.trace):
            update = self._held.pop(0)
            if self.listener is not None:
                self.listener(update)

    def _go_back(self) -> None:
        """Drop the steps that the ban has taken back."""
        assert self._ban is not None
        step, records = self._ban.step, self.written.records
        del records[step:], self._held[step - len(self.trace) :]
        self.state, self.last_token = (
            self._ban.places[step].state,
            records[-1].token if step else -1,
        )
        self._segmenter = _segmenter_after(self.request, self.prompt, self.written, self._model)

    def _reason_to_end(self) -> str | None:
        if self._origin == "given":
            return None if self.given else "scored"
        if self._segmenter.stopped:
            return "stop"
        if self.last_token in self._model.eos_ids and not self.request.ignore_eos:
            return "eos"
        if grammar_ended(self.state.memories):
            return "grammar"
        if self.room > 0:
            return None
        return "max_tokens" if len(self.written) >= self.request.max_tokens else "context_limit"

    def finish(self, reason: str, error: str | None = None) -> None:
        """Close the trace, unless it is closed already."""
        if not self.done:
            self._release(len(self.written))
            segmenter = self._segmenter
            if reason in ("interrupted", "error"):  # These can fall in the middle of a token.
                segmenter = _segmenter_after(self.request, self.prompt, self.trace, self._model)
            self.trace.finish(reason, segmenter.transcript(), error=error)
        self.state = self.on_cancel = None
        self._announce()

    def fail(self, error: Exception) -> None:
        """End the run, with `error` on its trace."""
        self.exception = error
        self.finish("error", f"{type(error).__name__}: {error}")
