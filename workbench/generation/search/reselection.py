"""The decode loop with a rule between the forward pass and the next tokens."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.caching.context import Context
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.display import Shown
from workbench.errors import WorkbenchError
from workbench.generation.batcher import MAX_ROWS, Batcher
from workbench.generation.lanes import Lane, Lanes, Read, Retire
from workbench.generation.request import Request, known_options
from workbench.generation.run import Run
from workbench.generation.search.hypothesis import Hypothesis, Prediction
from workbench.generation.steering.phrases import phrases_of
from workbench.generation.streams import Stream
from workbench.models.model import Model, check_model
from workbench.models.text.prompts import PromptLike
from workbench.sampling.sampler import Sampler
from workbench.traces.trace import Trace

MAX_HYPOTHESES = 100_000

Rule = Callable[[list[Hypothesis]], Iterable[Hypothesis]]


class Node(NamedTuple):
    """A hypothesis after one step. `token` is None if it had ended before."""

    parent: int  # Its place among the nodes of the step before.
    token: int | None
    score: float


class Search(Shown, list[Trace]):
    """The traces that a search ended with, and their `scores`.

    `steps` lists the nodes that were kept after each step. The last are the traces', in order.
    """

    def __init__(
        self, traces: Iterable[Trace], scores: Iterable[float], steps: list[list[Node]]
    ) -> None:
        super().__init__(traces)
        self.scores, self.steps = np.array(list(scores)), steps

    def ancestry(self) -> np.ndarray:
        """[steps, traces]: the place of each trace's ancestor among each step's nodes."""
        places = [list(range(len(self)))]
        for nodes in self.steps[:0:-1]:
            places.append([nodes[place].parent for place in places[-1]])
        return np.array(places[::-1])[: len(self.steps)]


def search(
    model: Model,
    prompt: PromptLike,
    rule: Rule,
    sampler: Sampler | None = None,
    *,
    prefix_cache: PrefixCache | None = None,
    **options: Any,
) -> Search:
    """Decode a group of texts, which `rule` reselects at every step, until all have ended.

    `rule` gets a list of hypotheses, at first only the empty one, and returns those to keep. One
    that it has not extended takes its sampler's draw, and one that it repeats is copied.
    `options` are those of `generate`. Interrupting returns the texts so far.
    """
    if not callable(rule) or isinstance(rule, Sampler):
        raise WorkbenchError(f"rule must be a function of a list of hypotheses, not {rule!r:.60}.")
    request = Request(prompt, sampler, **known_options(options))
    if request.draft is not None:
        raise WorkbenchError("A search reselects after every token, so it takes no draft.")
    check_model(model)
    # A text that spells a phrase is dropped, where a single run would be sent back.
    root = Run(model, replace(request, ban=()), model.encode(prompt, **request.prompt_options))
    root.trace.meta["ban"] = list(request.ban)
    root.begin()
    phrases = phrases_of(request.ban, model.vocabulary) if request.ban else None
    seed = root.trace.seed
    empty = Hypothesis(root.fork(seed), np.random.default_rng(seed), phrases)
    group = _SearchGroup(rule, root, [empty])
    batcher = Batcher(model, prefix_cache=prefix_cache, lanes=partial(_GroupLanes, group))
    Stream(batcher, batcher.add_run(root)).result()
    for each in group.hypotheses:
        each.run.finish("interrupted")
        each.trace.reuse = root.trace.reuse
    kept = group.hypotheses
    return Search([each.trace for each in kept], [each.score for each in kept], group.steps)


@dataclass
class _SearchGroup:
    """To the batcher, all the hypotheses are one run, `root`, which never gets a token."""

    rule: Rule
    root: Run
    hypotheses: list[Hypothesis]
    steps: list[list[Node]] = field(default_factory=list)


class _GroupLanes(Lanes):
    """A lane for each distinct text of a group."""

    def __init__(self, group: _SearchGroup, read: Read, retire: Retire) -> None:
        super().__init__(read, retire)
        self._group = group

    def join(self, runs: list[Run], contexts: list[Context], seconds: float) -> None:
        self.lanes = [Lane([self._group.hypotheses[0].run], contexts)]
        self._reselect([[context.logits for context in contexts]], seconds)

    def step(self) -> None:
        start, rows = time.perf_counter(), dict[Lane, list[np.ndarray]]()
        while unread := [lane for lane in self.lanes if lane not in rows][:MAX_ROWS]:
            for lane, result in zip(unread, self._forward(unread, 0), strict=True):
                if isinstance(result, Exception):
                    raise result
                if len(result[0]):
                    rows[lane] = [each[0] for each in result]
        self._reselect([rows[lane] for lane in self.lanes], time.perf_counter() - start)

    def _reselect(self, rows: Sequence[Sequence[np.ndarray]], seconds: float) -> None:
        lanes = {
            Prediction(lane.runs[0], its, seconds): lane
            for lane, its in zip(self.lanes, rows, strict=True)
        }
        of_run = {run: prediction for prediction, lane in lanes.items() for run in lane.runs}
        group, step = self._group, len(self._group.steps)
        given = [h.at(step, i, of_run.get(h.run)) for i, h in enumerate(group.hypotheses)]
        kept = _kept(group.rule(given), step)
        ways: dict[Prediction | None, dict[int, list[Run]]] = {each: {} for each in lanes}
        for each in kept:
            if not each.done:
                ways[each.source].setdefault(each.run.last_token, []).append(each.run)
        self.lanes = [part for p, lane in lanes.items() for part in lane.split([*ways[p].values()])]
        nodes = [Node(h.index, h.run.last_token if h.source else None, h.score) for h in kept]
        group.hypotheses, group.steps = kept, [*group.steps, nodes]
        if not self.lanes:
            group.root.finish("searched")
            self._retire([group.root], None)


def _kept(returned: Any, step: int) -> list[Hypothesis]:
    """What the rule returned, each with its token for this step."""
    kept, seen = [], set[Hypothesis]()
    for count, each in enumerate(returned if isinstance(returned, Iterable) else [returned]):
        if not isinstance(each, Hypothesis):
            raise WorkbenchError(f"A rule returns a list of hypotheses, not {each!r:.60}.")
        if count == MAX_HYPOTHESES:
            raise WorkbenchError(f"A search keeps at most {MAX_HYPOTHESES:,} hypotheses.")
        if each.step != step:
            raise WorkbenchError(
                "The rule returned a hypothesis of an earlier step. Return only those that it is "
                "given, their copies and their extensions. To keep one that has ended, return it "
                "at every step."
            )
        own = each.copy() if each in seen else each
        seen.add(each)
        own = own.extend() if own.prediction else own
        if math.isnan(own.score):
            raise WorkbenchError(f"The rule gave {own.text!r:.60} a score of NaN.")
        if not own.banned:
            kept.append(own)
    if not kept:
        raise WorkbenchError(
            f"No text is left after step {step}: the rule kept none, or "
            "each holds a banned phrase. Keep more, or ban less."
        )
    return kept
