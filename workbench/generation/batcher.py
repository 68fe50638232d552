"""The one decode loop. Runs wait, are prefilled, and decode; any may join or leave meanwhile."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar
from weakref import WeakValueDictionary, proxy

import mlx.core as mx
import numpy as np

from workbench.caching.budgets import MIB, Footprint, budget
from workbench.caching.context import Context
from workbench.caching.layer import Extent
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.caching.stepping import Feed, passes, step
from workbench.errors import WorkbenchError, byte_count
from workbench.generation.branch_cache import BranchCache
from workbench.generation.lanes import Lanes, Read, Retire
from workbench.generation.prefill import PASS_TOKENS, Prefill, read_together, start_of
from workbench.generation.request import Request
from workbench.generation.run import Run
from workbench.generation.timeline import Timeline, Track
from workbench.models.model import Model, check_model
from workbench.models.text.prompts import Prompt

MAX_ROWS = 256  # A wider step gains no throughput, and is slower to stop.
_LOOKAHEAD = 64  # Waiting prompts among which to look for a shared start or a similar length.
# `work_through` starts more runs while fewer than this are open. Any wider gains little speed, and
# only delays the first results.
IN_FLIGHT = 64

Job = TypeVar("Job")


class Batcher:
    """Continuous batching: `add` requests at any time, and call `step` while it is `busy`.

    A run decodes once there is room within `max_bytes` for its cache at full length; one always
    does. Use a batcher from one thread. Only `Run.cancel` may be called from others.
    `lanes` is for the searches, which replace the step from logits to tokens.
    """

    def __init__(
        self,
        model: Model,
        *,
        prefix_cache: PrefixCache | None = None,
        max_bytes: int | None = None,
        lanes: Callable[[Read, Retire], Lanes] = Lanes,
    ) -> None:
        check_model(model)
        if not isinstance(prefix_cache, PrefixCache | None):
            raise WorkbenchError(
                f"prefix_cache must be a wb.PrefixCache, not {prefix_cache!r:.60}."
            )
        self.model = model
        self.prefix_cache = prefix_cache
        if max_bytes is None:  # A batch that outgrows its buffers briefly takes twice this.
            max_bytes = budget(model, 2048 * MIB, 1 / 4)
        self.max_bytes = byte_count("max_bytes", max_bytes)
        self.timeline = Timeline()
        self._cache = prefix_cache or BranchCache(model)
        self._keeps_all = not isinstance(self._cache, BranchCache)
        if self._keeps_all:
            model.probe_again()
        self._open: dict[Run, Track] = {}
        self._cancelled: deque[Run] = deque()
        self._queue: dict[object, Prefill] = {}
        self._reserved: dict[Run, int] = {}  # Bytes, for each run that is decoding.
        me = proxy(self)  # A cycle would keep the model and its caches until a full collection.
        self._lanes = lanes(partial(Batcher._read, me), partial(Batcher._retire, me))
        self._prompts: WeakValueDictionary[str, Prompt] = WeakValueDictionary()
        self._footprints: dict[object, Footprint] = {}  # By cache policy, or draft model.
        self._prefilled = 0  # Tokens, since the last decode step.
        self._shares_passes = True

    def __repr__(self) -> str:
        waiting = len(self._open) - len(self._reserved)
        return (
            f"<Batcher of {self.model.name}: {len(self._reserved)} decoding, {waiting:,} waiting>"
        )

    @property
    def busy(self) -> bool:
        """Whether any run has yet to end."""
        return bool(self._open)

    def add(self, request: Request) -> Run:
        """Queue a request. One that this model cannot take comes back as a failed run."""
        if not isinstance(request, Request):
            raise WorkbenchError(f"Expected a wb.Request(prompt, ...), not {request!r:.60}.")
        try:
            run = Run(self.model, request, self.encode(request))
        except Exception as error:
            run = Run.refused(self.model, request, error)
        return self.add_run(run)

    def add_run(self, run: Run) -> Run:
        """Queue a run that is already made."""
        self._open[run] = self.timeline.add(_label(run.request))
        run.on_cancel = self._cancelled.append
        run.begin()
        if isinstance(draft := run.request.draft, Model) and draft not in self._footprints:
            try:
                self._footprints[draft] = Footprint.of(draft)
            except Exception as error:
                run.fail(error)
        if run.done:
            self._close_track(run)
        elif (key := start_of(run)) in self._queue:
            self._queue[key].runs.append(run)
        else:
            self._queue[key] = Prefill(run)
        return run

    def step(self) -> None:
        """Read the next chunk of some prompts, or give every decoding run its next token.

        A KeyboardInterrupt ends all runs, keeping their tokens, and is raised again.
        """
        try:
            if self._cancelled:
                self._end_cancelled()
            # Prefill goes first, since a wide batch is cheaper by the token, but not for long.
            elif (self._reserved and self._prefilled >= PASS_TOKENS) or not self._admit():
                self._decode()
            if not self._open:
                self.close()
        except KeyboardInterrupt:
            self.close("interrupted")
            raise
        except Exception as error:  # Not one run's fault: memory ran out between passes, say.
            for run in self._open:
                run.fail(error)
            self.close()

    def work_through(
        self, blocks: Iterator[dict[Run, Job]], running: dict[Run, Job]
    ) -> Iterator[tuple[list[Run], int]]:
        """Add `blocks` of runs as others end. After each step, yield those that have ended and how
        many token positions it computed. Runs stay in `running` until the caller has seen them."""
        try:
            while True:
                while len(running) < IN_FLIGHT and (block := next(blocks, None)):
                    running |= {self.add_run(run): job for run, job in block.items()}
                if not running:
                    return
                with self.model.lock:  # Another thread's tokens do not count.
                    before = self.model.tokens_processed
                    self.step()
                    computed = self.model.tokens_processed - before
                yield (ended := [run for run in running if run.done]), computed
                for run in ended:
                    del running[run]
        finally:
            self.close("interrupted")

    def close(self, reason: str = "cancelled") -> None:
        """End every run now, keeping its tokens."""
        for run in list(self._open):
            run.finish(reason)
            self._close_track(run)
        self._queue.clear()
        self._lanes.lanes = []
        mx.clear_cache()

    def encode(self, request: Request) -> Prompt:
        """The prompt of a request. Those that are equal and under way are encoded once."""
        given, options = request.prompt, request.prompt_options
        key = repr((given, options)) if isinstance(given, str | list) else None
        prompt = self._prompts.get(key) if key else None
        if prompt is None:
            prompt = self.model.encode(given, **options)
            if key:
                self._prompts[key] = prompt
        return prompt

    def _end_cancelled(self) -> None:
        while self._cancelled:
            run = self._cancelled.popleft()
            run.finish("cancelled")
            if run not in self._reserved:
                self._close_track(run)
        self._lanes.reap()

    def _admit(self) -> bool:
        """Bring the first waiting prompts nearer to decoding. False if none can be."""
        waiting, reading = self._waiting(), list[Prefill]()
        rows, largest, tokens, unsized = len(self._reserved), 0, 0, 0
        for index, prefill in enumerate(waiting):
            if prefill.held_back:
                continue
            if prefill.policy not in self._footprints:  # Its cache's size is unknown, so read few.
                unsized += len(prefill.tokens)
            if prefill.context is None:
                enough = reading and (tokens >= 4 * PASS_TOKENS or unsized > PASS_TOKENS)
                if enough or not self._fitting(prefill, rows, largest):
                    break
                self._guarded(prefill, self._begin, waiting[index + 1 :])
            rows += len(prefill.runs)
            if prefill.feed:
                reading.append(prefill)
                largest = max(largest, self._bytes_for(prefill.runs[0]))
                tokens += len(prefill.feed.tokens)
        if reading:
            self._prefill(read_together(reading))
        started = [self._guarded(p, self._start) for p in waiting if p.ready and p.runs]
        return bool(reading) or any(started)

    def _waiting(self) -> list[Prefill]:
        for key, prefill in list(islice(self._queue.items(), _LOOKAHEAD)):
            while prefill.runs and prefill.runs[0].done:
                prefill.runs.popleft()
            if not prefill.runs:
                del self._queue[key]
        return [prefill for prefill in islice(self._queue.values(), _LOOKAHEAD) if prefill.runs]

    def _guarded(
        self, prefill: Prefill, action: Callable[..., object], *arguments: object
    ) -> object:
        try:
            return action(prefill, *arguments)
        except Exception as error:
            return self._fail(prefill, error)

    def _fail(self, prefill: Prefill, error: Exception) -> bool:
        while prefill.runs:
            (run := prefill.runs.popleft()).fail(error)
            self._close_track(run)
        return True

    def _begin(self, prefill: Prefill, later: list[Prefill]) -> None:
        cache = self._cache if self.prefix_cache or self._cache.nbytes else None
        # With no later prompt in sight, one that is yet to be added may start like this one.
        prefill.is_shared = not later and len(self.timeline.tracks) > len(prefill.runs)
        recorded = any(run.request.record for run in prefill.runs)
        prefill.begin(self.model, cache, later, reusable=self._keeps_all or recorded)
        assert prefill.context is not None
        prefill.context.extent = Extent(tokens=max(run.longest for run in prefill.runs))
        prefill.context.budget_share = 1 / min(len(self._open), MAX_ROWS)

    def _prefill(self, group: list[Prefill]) -> None:
        for prefill in group:
            self._enter(prefill, "prefilling")
        start, feeds = time.perf_counter(), [prefill.feed for prefill in group if prefill.feed]
        self._prefilled += sum(len(feed.tokens) for feed in feeds)
        results, seconds = self._read(feeds), time.perf_counter() - start
        for prefill, result in zip(group, results, strict=True):
            if isinstance(result, Exception):
                self._fail(prefill, result)
                continue
            prefill.advance(seconds)
            for context in prefill.take_contexts() if prefill.ready else ():
                if self._keeps_all or prefill.is_shared:
                    self._cache.store(context.fork())

    def _start(self, prefill: Prefill) -> bool:
        """Move as many runs as fit from a finished prefill to decoding."""
        context = prefill.context
        assert context is not None
        if prefill.policy not in self._footprints:
            self._footprints[prefill.policy] = Footprint(context.fork().cache, len(context))
        fitting = self._fitting(prefill, len(self._reserved))
        contexts = [context, *prefill.others]
        if some_wait := fitting < len(prefill.runs):
            for each in contexts:
                each.leave_batch()
        else:  # Before the first token, whose listener may add the same prompt again.
            del self._queue[prefill.key]
        if runs := [run for run in islice(prefill.runs, fitting) if not run.done]:
            for run in runs:
                self._reserved[run] = self._bytes_for(run)
                run.trace.reuse = prefill.reuse if self.prefix_cache else None
                self.timeline.enter(self._open[run], "decoding")
            rows = min(len(self._open), self.max_bytes // max(self._reserved.values()))
            context.extent = context.extent._replace(rows=rows)
            own = [each.fork() for each in contexts] if some_wait else contexts
            self._lanes.join(runs, own, prefill.seconds)
        for _ in range(fitting):
            prefill.runs.popleft()
        self._enter(prefill, "waiting")
        return fitting > 0

    def _fitting(self, prefill: Prefill, running: int, largest: int = 0) -> int:
        """How many of the waiting runs may start beside `running` others, of `largest` bytes.

        Padding makes every row as large as the largest. Runs that start together can share
        lanes, so a prompt's runs wait until all of them fit or half of the room is free.
        """
        largest = max([largest, *self._reserved.values()])
        count = capacity = 0
        for run in islice(prefill.runs, MAX_ROWS):
            largest = max(largest, self._bytes_for(run))
            capacity = max(1, min(self.max_bytes // largest, MAX_ROWS))
            if running + count >= capacity:
                break
            count += 1
        return count if count == len(prefill.runs) or 2 * running <= capacity else 0

    def _bytes_for(self, run: Run) -> int:
        """Its cache at full length, once the first prompt has shown its size, and its logits."""
        footprint = self._footprints.get(run.request.policy)
        longest = run.longest - len(run.prompt.tokens) + max(map(len, run.prompts))
        each = (footprint.at(longest) if footprint else 0) + 4 * self.model.vocab_size
        if isinstance(draft := run.request.draft, Model):
            each += self._footprints[draft].at(longest)
        return each * len(run.prompts)  # A mix's further contexts count as the run's own does.

    def _decode(self) -> None:
        self._prefilled = 0
        if self._lanes.lanes:
            self.timeline.note_width(len(self._reserved), len(self._lanes.lanes))
            self._lanes.step()

    def _read(self, feeds: Sequence[Feed]) -> list[np.ndarray | Exception]:
        """Each feed's logits, or its own failure. If a shared pass raises, each tries alone."""
        results: dict[int, np.ndarray | Exception] = {}
        for group in passes(feeds) if self._shares_passes else [[feed] for feed in feeds]:
            rows: Sequence[np.ndarray | Exception]
            try:
                rows = step(group)
            except Exception as error:
                rows = [self._read([feed])[0] for feed in group] if group[1:] else [error]
                if not any(isinstance(row, Exception) for row in rows):
                    self._shares_passes = False  # The next shared pass would fail too.
                    warnings.warn(
                        f"A pass of {len(group)} rows together raised {error!r}, though each runs "
                        "alone. The rest of this batch goes row by row: the same text, more "
                        "slowly. If memory ran out, lower max_bytes.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
            results |= {id(feed): row for feed, row in zip(group, rows, strict=True)}
        return [results[id(feed)] for feed in feeds]

    def _retire(self, runs: list[Run], own_context: Callable[[], Context] | None) -> None:
        for run in runs:
            self._close_track(run)
        if not (own_context and (sound := [run for run in runs if run.exception is None])):
            return
        footprint, held = self._footprints[sound[0].request.policy], sound[0].length - 1
        exact = footprint.is_exact
        used = footprint.at(held) if exact else Footprint(own_context().cache, held).used
        for run in sound:
            run.cache_bytes = used
            run.trace.prefix_cache = self._cache if run.request.record else None
        if not isinstance(self._cache, BranchCache):
            self._cache.store(own_context())
        elif any(run.request.record for run in sound):
            self._cache.keep(own_context())

    def _enter(self, prefill: Prefill, phase: str) -> None:
        if prefill.phase != phase:
            prefill.phase = phase
            for run in prefill.runs:
                if not run.done:
                    self.timeline.enter(self._open[run], phase)

    def _close_track(self, run: Run) -> None:
        self._reserved.pop(run, None)
        if (track := self._open.pop(run, None)) is not None:
            self.timeline.finish(track, str(run.trace.finish_reason), len(run.trace))


def _label(request: Request) -> str:
    prompt = request.prompt
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content", "")
    return " ".join(str(prompt).split())
