"""A stage that closes the thinking block once it has used its budget."""

from typing import Any, NamedTuple

from workbench.errors import whole_number
from workbench.sampling.constraints.constraint import (
    Constraint,
    checked_marker,
    first_token,
    vocabulary_for,
    watch,
)
from workbench.sampling.stage import Candidates, History, Stage
from workbench.sampling.vocabulary import Vocabulary


class _BudgetState(NamedTuple):
    vocabulary: Vocabulary
    inside: bool
    partial: bytes | None  # The start of the next marker. None once no block can open.
    spent: int


def thinking_budget(
    tokens: int,
    start: str = "<think>",
    end: str = "</think>",
    in_thinking: bool = False,
    leading: bool = True,
) -> Stage:
    """A stage that writes `end` after `tokens` tokens of thinking, counted over all blocks.

    `in_thinking` says that the prompt has opened the block already. With `leading`, `start` opens
    a block only before the answer has begun.
    """
    return THINKING_BUDGET.variant(
        tokens=whole_number("think_budget", tokens),
        start=checked_marker("start", start),
        end=checked_marker("end", end),
        in_thinking=bool(in_thinking),
        leading=bool(leading),
    )


def _begin(history: History, in_thinking: bool, **options: Any) -> _BudgetState:
    state = _BudgetState(vocabulary_for("A thinking budget", history), in_thinking, b"", 0)
    for token in history.generated.tolist():
        state = _accept(state, token, **options)
    return state


def _accept(
    state: _BudgetState, token: int, *_: Any, start: str, end: str, leading: bool = False, **__: Any
) -> _BudgetState:
    if state.partial is None:
        return state
    inside, text = state.inside, state.partial + state.vocabulary.pieces[token]
    while True:
        marker = (end if inside else start).encode()
        if leading and not inside and not marker.startswith(text.lstrip()[: len(marker)]):
            return state._replace(inside=False, partial=None)
        found, text = watch(text, marker)
        if not found:
            return _BudgetState(state.vocabulary, inside, text, state.spent + state.inside)
        inside = not inside


def _close(
    c: Candidates, history: History, *, state: _BudgetState, tokens: int, end: str, **_: Any
) -> Candidates:
    if not state.inside or state.spent < tokens:
        return c
    rest = end.encode().removeprefix(state.partial or b"")
    return c.keep(c.ids == first_token(state.vocabulary, rest))


THINKING_BUDGET = Constraint(
    "thinking_budget",
    _close,
    {},
    help="Write the end marker once thinking has used its budget.",
    init=_begin,
    accept=_accept,
)
