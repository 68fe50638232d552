"""A stage that keeps only the tokens that continue a JSON schema, a regex, choices or GBNF."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.constraints import grammar_source
from workbench.sampling.constraints.constraint import (
    Constraint,
    checked_marker,
    first_token,
    vocabulary_for,
)
from workbench.sampling.constraints.matcher import NO_TOKENS, Position, compiled
from workbench.sampling.constraints.preamble import Preamble
from workbench.sampling.constraints.schemas import plain_schema
from workbench.sampling.stage import Candidates, History, Stage
from workbench.sampling.vocabulary import Vocabulary

RULES = ("json_schema", "regex", "choices", "gbnf")


def grammar(
    *,
    json_schema: Mapping[str, Any] | str | type | None = None,
    regex: str | None = None,
    choices: Iterable[str] | None = None,
    gbnf: str | None = None,
    after: str | None = None,
) -> Stage:
    """A stage under which finished output matches a schema, a regex, a choice or a GBNF grammar.

    With `after`, such as "</think>", text is free up to that marker and may not end before it.
    """
    given = zip(RULES, (json_schema, regex, choices, gbnf), strict=True)
    options: dict[str, Any] = {kind: rule for kind, rule in given if rule is not None}
    if len(options) != 1:
        raise WorkbenchError(
            "A grammar takes exactly one of json_schema, regex, choices and gbnf, "
            f"not {' and '.join(options) or 'none'}."
        )
    (kind,) = options
    if json_schema is not None:
        options[kind] = json.dumps(plain_schema(json_schema))
    if choices is not None:
        options[kind] = grammar_source.choice_list(choices)
    if not isinstance(gbnf, str | None):
        raise WorkbenchError(f"gbnf must be the text of a grammar, not {gbnf!r:.60}.")
    if after is not None:
        options["after"] = checked_marker("after", after)
    source = _source(options)
    try:
        compiled(source, NO_TOKENS)
    except WorkbenchError as error:
        raise WorkbenchError(
            f"This {kind} cannot be enforced: {error}. Correct that part, or leave it out."
        ) from None
    return GRAMMAR.variant(**options)


def with_preambles(stage: Stage, preambles: Iterable[tuple[str, str, str]]) -> Stage:
    """A grammar that starts after any one of `preambles`, each an (opening, marker, header)."""
    listed = [list(preamble) for preamble in preambles]
    if len(listed) == 1 and listed[0][::2] == ["", ""]:
        return stage.variant(after=listed[0][1])
    return stage.variant(preambles=listed) if listed else stage


def is_grammar(stage: Stage) -> bool:
    """Whether `wb.grammar` made this stage."""
    return stage.function is _constrain


def preambles_of(options: Mapping[str, Any]) -> tuple[Preamble, ...]:
    """What may come before the text that a grammar with these options constrains."""
    listed = [("", options["after"])] if "after" in options else options.get("preambles", ())
    return tuple(Preamble(*(part.encode() for part in parts)) for parts in listed)


@dataclass(frozen=True, slots=True)
class GrammarState:
    """Where the text stands in a grammar.

    `position` is None once the text has left the grammar, which only a token from outside the
    sampler can cause, as in a replay over other text. The stage then keeps every token.
    """

    vocabulary: Vocabulary
    position: Position | None
    preambles: tuple[Preamble, ...] = ()  # Those that the text still fits. Empty once one is over.

    @classmethod
    def start(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> "GrammarState":
        """The state before any text."""
        return cls(vocabulary, Position.start(_source(options), vocabulary), preambles_of(options))

    def after(self, tokens: list[int]) -> "GrammarState":
        """The state after `tokens`."""
        state = self
        rest = (token for token in tokens if token not in self.vocabulary.eos)
        while state.preambles and (token := next(rest, None)) is not None:
            state = state.after_text(self.vocabulary.pieces[token])
        position = state.position and state.position.after([*rest])
        return GrammarState(self.vocabulary, position, state.preambles)

    def after_text(self, text: bytes) -> "GrammarState":
        """As `after`, for bytes that need not be tokens."""
        outcomes = [preamble.after(text) for preamble in self.preambles] or [text]
        for outcome in outcomes:
            if isinstance(outcome, bytes):
                position = self.position and self.position.after_text(outcome)
                return GrammarState(self.vocabulary, position)
        fitting = tuple(outcome for outcome in outcomes if isinstance(outcome, Preamble))
        return GrammarState(self.vocabulary, self.position if fitting else None, fitting)

    def allowed(self) -> np.ndarray | None:
        """A mask over the vocabulary, or None where the grammar no longer applies."""
        if self.position is None or self.ended:
            return None
        if not self.preambles:
            mask = self.position.allowed()
        elif (preamble := self.preambles[0]).dictated:
            mask = np.zeros(len(self.vocabulary), bool)
            mask[[first_token(self.vocabulary, each.dictated) for each in self.preambles]] = True
        else:
            mask = np.ones(len(self.vocabulary), bool)
            for token in _overshooting(self.vocabulary, preamble.marker, preamble.partial):
                mask[token] = self.after([token]).position is not None
        mask[list(self.vocabulary.eos)] = self.complete
        return mask

    @property
    def complete(self) -> bool:
        """Whether the text may end here."""
        return not self.preambles and self.position is not None and self.position.is_complete()

    @property
    def ended(self) -> bool:
        """Whether the text is complete and cannot go on, and there is no EOS to say so."""
        if self.vocabulary.eos or self.position is None:
            return False
        return self.complete and not self.position.allowed().any()

    def dictates(self, token: int) -> bool:
        """Whether the grammar left no choice about the text of `token`."""
        piece = self.vocabulary.pieces[token]
        if self.position is None or not piece:
            return False
        fixed = [each.dictated for each in self.preambles] or [self.position.fixed_text()]
        return all(text.startswith(piece) for text in fixed)


def grammar_ended(memories: Iterable[object]) -> bool:
    """Whether a run with no EOS token must end here, because its grammar has."""
    return any(isinstance(memory, GrammarState) and memory.ended for memory in memories)


def grammar_broken(memories: Iterable[object]) -> bool:
    """Whether the tokens so far have left a grammar."""
    return any(isinstance(m, GrammarState) and m.position is None for m in memories)


def satisfies(stages: Iterable[Stage], text: str) -> bool:
    """Whether `text` is complete under every grammar among `stages`."""
    return all(
        GrammarState.start(stage.options, NO_TOKENS).after_text(text.encode()).complete
        for stage in filter(is_grammar, stages)
    )


def _source(options: Mapping[str, Any]) -> str:
    if "json_schema" in options:
        after_thinking = any(each.marker and not each.header for each in preambles_of(options))
        return grammar_source.from_schema(options["json_schema"], after_thinking)
    if "choices" in options:
        return grammar_source.from_choices(options["choices"])
    if "gbnf" in options:
        return grammar_source.from_gbnf(options["gbnf"])
    return grammar_source.from_regex(options["regex"])


@lru_cache(maxsize=64)
def _overshooting(vocabulary: Vocabulary, marker: bytes, partial: bytes) -> list[int]:
    """The tokens that would finish `marker` and go on past it."""
    pieces = enumerate(vocabulary.pieces)
    return [token for token, piece in pieces if (partial + piece).partition(marker)[2]]


def _begin(history: History, **options: Any) -> GrammarState:
    start = GrammarState.start(options, vocabulary_for("A grammar", history))
    return start.after(history.generated.tolist())


def _accept(state: GrammarState, token: int, *_: Any, **__: Any) -> GrammarState:
    return state.after([token])


def _constrain(c: Candidates, history: History, *, state: GrammarState, **_: Any) -> Candidates:
    if c.vocab_size != len(state.vocabulary):
        raise WorkbenchError(
            f"There are {c.vocab_size:,} logits for a vocabulary of {len(state.vocabulary):,}. "
            "Use both from the same model."
        )
    mask = state.allowed()
    return c if mask is None else c.keep(mask if len(c) == len(mask) else mask[c.ids])


GRAMMAR = Constraint(
    "grammar",
    _constrain,
    {},
    help="Keep the tokens that continue the grammar, and EOS only where the text is complete.",
    init=_begin,
    accept=_accept,
)
