"""A sweep's prompts: their tokens, their ids, and the columns that came with them."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.experiments.analysis.selection import distinct_positions
from workbench.experiments.analysis.tables import tidy
from workbench.experiments.sweeps.plan import digest
from workbench.generation.options import PROMPT_OPTIONS
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt


class SweepPrompt(NamedTuple):
    id: str  # A hash of the tokens, so two spellings of the same tokens are one prompt.
    given: Any  # A copy in plain values, which later changes to the original cannot reach.
    encoded: Prompt
    columns: Mapping[str, Any]
    positions: float = math.nan  # Its tokens, less its part of what prompts share.

    @property
    def run_fields(self) -> dict[str, Any]:
        """What each `SweepRun` records of its prompt."""
        return {"prompt": self.given, "columns": self.columns, "prompt_positions": self.positions}


def read_prompts(
    model: Model | Remote, given: Sequence[Any], options: Mapping[str, Any]
) -> list[SweepPrompt]:
    """Each prompt in turn, with any repeats."""
    prompts, first = [], dict[str, SweepPrompt]()
    for index, each in enumerate(given):
        try:
            prompts.append(prompt := read_prompt(model, each, options))
            if (earlier := first.setdefault(prompt.id, prompt)).columns != prompt.columns:
                raise WorkbenchError(
                    f"It repeats an earlier prompt, but with {prompt.columns!r:.80} in place of "
                    f"{earlier.columns!r:.80}. Remove one of them."
                )
        except WorkbenchError as error:
            raise WorkbenchError(f"Prompt {index}: {error}") from None
    if isinstance(model, Remote):  # What a server computes is unknown.
        return prompts
    texts = [tuple(prompt.encoded.tokens) for prompt in first.values()]
    unshared = distinct_positions(texts, len(texts)) / sum(map(len, texts))
    return [each._replace(positions=len(each.encoded.tokens) * unshared) for each in prompts]


def read_prompt(model: Model | Remote, given: Any, options: Mapping[str, Any]) -> SweepPrompt:
    """A string, messages or token ids, alone or in a record."""
    columns = getattr(given, "columns", {})
    if isinstance(given, Mapping) and "prompt" in given:
        columns = dict(given)
        given = columns.pop("prompt")
    if isinstance(model, Remote):  # It has the tokenizer, so the prompt is known only as given.
        sent = model.prompt_of(Request(given, chat=options["chat"]))
        encoded = Prompt([token for token in sent if isinstance(token, int)])
    else:
        encoded = model.encode(given, **{name: options.get(name) for name in PROMPT_OPTIONS})
        sent = encoded.tokens
    if isinstance(given, Sequence) and not isinstance(given, str) and isinstance(given[0], Mapping):
        given = deepcopy([dict(message) for message in given])
    else:
        given = str(given) if isinstance(given, str) else encoded.tokens
    cells = {str(name): _cell(name, value) for name, value in columns.items()}
    return SweepPrompt(digest(repr(sent)), given, replace(encoded, find=None), cells)


def _cell(name: str, value: Any) -> Any:
    """A column's value in a form that JSON keeps and a table can group by."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "expected" and isinstance(value, list | tuple):
        return [_cell("each right answer", each) for each in value] or None
    if not isinstance(value, str | int | float | None):
        raise WorkbenchError(f"{name} must be text or a number, not {value!r:.60}.")
    return None if value != value else tidy(value)  # NaN is a table's empty cell.
