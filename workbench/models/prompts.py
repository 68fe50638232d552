"""Strings and chat messages as tokens, with the places where a later prompt is likely to part."""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeGuard

from mlx_lm.tokenizer_utils import TokenizerWrapper

from workbench.errors import WorkbenchError
from workbench.models.tokens import Markers

Message = Mapping[str, Any]
PromptLike = str | Sequence[Message] | Sequence[int]

# Each boundary costs one rendering of the chat, so only the first and the latest are found.
_RECENT_BOUNDARIES = 64
_OTHER_TEXT = "\0"


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens. `in_thinking` is true if it ends inside an open thinking block."""

    tokens: list[int]
    in_thinking: bool = False
    # Finds at least the boundaries from a token count on. In a chat, each costs a rendering.
    find: Callable[[int], Sequence[int]] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def boundaries(self) -> tuple[int, ...]:
        """Ascending token counts that survive an edit of the following message, or a new turn."""
        return self.boundaries_from(0)

    def boundaries_from(self, start: int) -> tuple[int, ...]:
        """The boundaries that a context of `start` tokens has yet to pass."""
        return tuple(count for count in self.find(start) if count >= start) if self.find else ()


def opens_thinking(text: str, markers: Markers) -> bool:
    """Whether `text` ends with the marker that starts a thinking block."""
    return markers.think_start is not None and text.rstrip().endswith(markers.think_start)


def encode_text(tokenizer: TokenizerWrapper, text: str, add_special_tokens: bool) -> list[int]:
    """The ids of `text`, of any length: the model's limit is checked elsewhere."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(
            f"The text holds {text[error.start]!r} at {error.start}, which is half a character. "
            "Remove it, or read the text as UTF-8."
        ) from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def encode_chat(
    tokenizer: TokenizerWrapper,
    markers: Markers,
    messages: Sequence[Message],
    think: bool | None,
    tools: Sequence[Any] | None,
) -> Prompt:
    """Apply the chat template, refusing an option that it would ignore."""
    if not tokenizer.has_chat_template:
        raise WorkbenchError("This model has no chat template. Give the prompt as plain text.")
    chat = [_checked(message, index) for index, message in enumerate(messages)]
    options: dict[str, Any] = {"tools": list(tools)} if tools else {}
    if think is not None:
        options["enable_thinking"] = think

    def render(turns: list[dict[str, Any]], **changes: Any) -> str:
        try:
            return tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **options | changes
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise WorkbenchError(f"The chat template refused these messages: {error}") from error

    text = render(chat)
    in_thinking = opens_thinking(text, markers)
    if think and markers.think_start is None and text == render(chat, enable_thinking=False):
        raise WorkbenchError("think=True, but this model has no thinking mode. Leave think out.")
    if think is False and in_thinking:
        raise WorkbenchError("think=False, but this model always thinks. Use think_budget=0.")
    if tools and text == render(chat, tools=None):
        raise WorkbenchError(
            "This model's chat template ignores tools. Describe them in a system message."
        )
    tokens = encode_text(tokenizer, text, add_special_tokens=False)
    return Prompt(tokens, in_thinking, partial(_boundaries, tokenizer, chat, text, render))


def _checked(message: object, index: int) -> dict[str, Any]:
    if (
        not isinstance(message, Mapping)
        or not isinstance(message.get("role"), str)
        or (message.get("content") is None and not message.get("tool_calls"))
    ):
        raise WorkbenchError(
            f"Message {index} is {message!r:.80}. A message is a mapping such as "
            "{'role': 'user', 'content': 'Hello'}."
        )
    content = message.get("content")
    if isinstance(content, str | None) or (message["role"] == "tool" and not _is_text(content)):
        return dict(message)
    if not _is_text(content):  # Many templates would write its repr into the prompt.
        raise WorkbenchError(f"Message {index} holds {content!r:.80}. Give its content as text.")
    return {**message, "content": "".join(part["text"] for part in content)}


def _is_text(parts: Any) -> TypeGuard[list[Mapping[str, str]]]:
    """Whether a message's content is a list of OpenAI-style text parts."""
    return isinstance(parts, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts
    )


def _boundaries(
    tokenizer: TokenizerWrapper,
    chat: list[dict[str, Any]],
    text: str,
    render: Callable[[list[dict[str, Any]]], str],
    start: int,
) -> tuple[int, ...]:
    """Render likely futures of the chat, latest first, to see how much of its text each keeps."""
    if not tokenizer.is_fast:  # Only these report where each token lies in the text.
        return ()
    spans = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets

    def kept(future: list[dict[str, Any]]) -> int:
        try:
            length = len(os.path.commonprefix([text, render(future)]))  # noqa: RUF071
        except WorkbenchError:  # Templates may refuse a chat that ends on this role.
            return 0
        return bisect_right(spans, length, key=lambda span: span[1])

    counts = {kept([*chat, *({"role": r, "content": _OTHER_TEXT} for r in ("assistant", "user"))])}
    for k in reversed(range(len(chat))):
        if k < 2 or k >= len(chat) - _RECENT_BOUNDARIES:
            counts.add(count := kept([*chat[:k], chat[k] | {"content": _OTHER_TEXT}]))
            if 0 < count <= start:
                break
    return tuple(sorted(counts - {0}))
