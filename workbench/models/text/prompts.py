"""Strings and chat messages as tokens, with the places where a later prompt is likely to differ."""

import inspect
import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from itertools import count
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from workbench.errors import WorkbenchError, truth, whole_text
from workbench.files.chats import Chat
from workbench.models.text.chat_format import ChatFormat
from workbench.models.text.messages import Message, checked_message, with_calls

PromptLike = str | Sequence[Message] | Sequence[int]

# Each boundary costs one rendering of the chat, so only the first and the latest are found.
_RECENT_BOUNDARIES = 64
_SENTINEL = "\0"  # Text that no template writes or trims.
CLOCK = "strftime_now"  # How a template reads the time. As an option, it is a fixed ISO date.


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, and where in the reply they end.

    `in_thinking` is true inside an open thinking block, and `in_answer` past any thinking.
    """

    tokens: list[int]
    in_thinking: bool = False
    in_answer: bool = False
    # Finds at least the boundaries from a token count on. In a chat, each costs a rendering.
    find: Callable[[int], Sequence[int]] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def boundaries(self) -> tuple[int, ...]:
        """Ascending token counts that survive an edit of the following message, or a new turn."""
        return self.boundaries_from(0)

    def boundaries_from(self, start: int) -> tuple[int, ...]:
        """The boundaries that a context of `start` tokens has yet to pass."""
        return tuple(length for length in self.find(start) if length >= start) if self.find else ()


def encode_text(tokenizer: TokenizerWrapper, text: str, add_special_tokens: bool) -> list[int]:
    """The ids of `text`, of any length: the model's limit is checked elsewhere."""
    text = whole_text("The text", text)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def encode_chat(
    tokenizer: TokenizerWrapper,
    chat_format: ChatFormat,
    messages: Sequence[Message],
    think: bool | None,
    tools: Sequence[Any] | None,
    template_options: Mapping[str, Any] | None,
) -> Prompt:
    """Apply the chat template, refusing an option or a message that it would ignore.

    If the last message is the assistant's, the prompt ends inside it.
    """
    if not tokenizer.has_chat_template:
        raise WorkbenchError("This model has no chat template. Give the prompt as plain text.")
    render = _renderer(tokenizer, think, tools, template_options or {})
    chat = _accepted_form([checked_message(m, index) for index, m in enumerate(messages)], render)
    last = chat[-1]
    continues = last["role"] == "assistant" and "tool_calls" not in last
    earlier = chat[:-1] if continues and len(chat) > 1 else chat
    text = render(earlier)
    if tools and text == render(earlier, tools=None):
        raise WorkbenchError(
            "This model's chat template ignores tools. Describe them in a system message."
        )
    if think and not chat_format.thinks and text == render(earlier, enable_thinking=False):
        raise WorkbenchError("think=True, but this model has no thinking mode. Leave think out.")
    in_thinking, in_answer = chat_format.section_after(text)
    if continues and (last["content"] or last.get("reasoning_content")):
        text, in_thinking = _continued(chat, chat_format, think, render)
        in_answer = not in_thinking
    elif think is False and (in_thinking or (chat_format.channels and tools)):
        raise WorkbenchError("think=False, but this model always thinks. Use think_budget=0.")
    elif think is False and chat_format.channels:
        text, in_answer = text + chat_format.answer_header, True
    tokens = encode_text(tokenizer, text, add_special_tokens=False)
    find = partial(_boundaries, tokenizer, chat, text, render)
    return Prompt(tokens, in_thinking, in_answer, find)


def reads_clock(tokenizer: TokenizerWrapper | None) -> bool:
    """Whether the chat template writes the current date, as gpt-oss's and Llama 3.2's do."""
    return tokenizer is not None and CLOCK in str(tokenizer.chat_template)


def _renderer(
    tokenizer: TokenizerWrapper,
    think: bool | None,
    tools: Sequence[Any] | None,
    template_options: Mapping[str, Any],
) -> Callable[..., str]:
    """A function from messages, and any changes to these options, to the template's text."""
    source = str(tokenizer.chat_template or "")  # Empty where the template is Python code.
    arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    for name in template_options:
        if name == "messages" or (name in arguments and name != "documents"):
            raise WorkbenchError(f"template_options cannot set {name!r}. Leave it out.")
        if source and not re.search(rf"\b{re.escape(name)}\b", source):
            raise WorkbenchError(
                f"This model's chat template has no option {name!r}. Leave it out, or see the "
                "names in model.tokenizer.chat_template."
            )
    options: dict[str, Any] = {"add_generation_prompt": True}
    if tools:
        options["tools"] = list(tools)
    if think is not None:
        options["enable_thinking"] = truth("think", think)
    options |= template_options
    if CLOCK in options:
        template = tokenizer.get_chat_template(tools=options.get("tools"))
        options["chat_template"] = _at_date(template, options.pop(CLOCK))

    def render(chat: Chat, **changes: Any) -> str:
        given = options | changes
        # mlx-lm's wrapper would turn thinking on, whatever the template's own default.
        direct = source and tokenizer._chat_template is None and "enable_thinking" not in given
        owner = tokenizer._tokenizer if direct else tokenizer
        try:
            return owner.apply_chat_template(chat, tokenize=False, **given)
        except Exception as error:  # A template is a program, and can raise anything.
            raise WorkbenchError(f"The chat template refused these messages: {error}") from error

    return render


def _at_date(template: str, iso_date: Any) -> str:
    """`template` with each reading of the clock written out. Its variables cannot be functions."""
    try:
        date = datetime.fromisoformat(iso_date)
    except (TypeError, ValueError):
        raise WorkbenchError(
            f"{CLOCK} must be a date, such as '2025-01-31', not {iso_date!r:.60}."
        ) from None
    call = rf"""{CLOCK}\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(date.strftime(match[2])), template)


def _accepted_form(chat: Chat, render: Callable[..., str]) -> Chat:
    """`chat`, with the arguments of its calls as JSON text if the template needs that."""
    if all(m["role"] in ("user", "assistant") and "tool_calls" not in m for m in chat):
        return chat
    errors = []
    for form in (chat, with_calls(chat, "arguments", partial(json.dumps, ensure_ascii=False))):
        try:
            _check_nothing_dropped(form, render)
            return form
        except WorkbenchError as error:
            errors.append(error)
    raise errors[0]


def _check_nothing_dropped(chat: Chat, render: Callable[..., str]) -> None:
    """Render `chat` with a number after each call's name and each system or tool message."""
    numbers, marks = count(), {}

    def marked(text: str, what: str) -> str:
        marks[mark := f"_{next(numbers)}_kept_"] = what
        return text + mark

    probe = [
        m | {"content": marked(m["content"], f"message {index}, whose role is {m['role']!r}")}
        if m["role"] not in ("user", "assistant") and isinstance(m["content"], str)
        else m
        for index, m in enumerate(chat)
    ]
    text = render(with_calls(probe, "name", lambda name: marked(name, f"the call to {name!r}")))
    written = set(re.findall(r"_\d+_kept_", text))
    if dropped := [what for mark, what in marks.items() if mark not in written]:
        raise WorkbenchError(
            f"This model's chat template would leave out {dropped[0]}. Put its text in a message "
            "of the user's or the assistant's."
        )


def _continued(
    chat: Chat, chat_format: ChatFormat, think: bool | None, render: Callable[..., str]
) -> tuple[str, bool]:
    """The text up to the end of the assistant's last message, and whether that is in thinking."""
    *earlier, last = chat
    start, end = chat_format.think_start, chat_format.think_end
    content, reasoning = last["content"], last.get("reasoning_content", "")
    if not content and not chat_format.thinks:
        raise WorkbenchError("This model has no thinking to continue. Give the text as 'content'.")

    def through(**marked: str) -> str:
        """The template's text up to the sentinel, or "" if it leaves that out."""
        closed = render([*earlier, last | marked], add_generation_prompt=False)
        return closed.rpartition(_SENTINEL)[0]

    if not content:  # The template knows what comes between the marker and the thinking.
        thought = reasoning + _SENTINEL
        if text := through(reasoning_content=thought, thinking=thought):
            return text, end not in reasoning
    begun = content.lstrip() if content else start + reasoning
    if start and begun.startswith(start):  # Templates drop such a block, or close it.
        text = render(earlier, enable_thinking=True)
        if chat_format.section_after(text)[0]:
            begun = begun.removeprefix(start).removeprefix("\n" * text.endswith("\n"))
        return text + begun, end not in begun
    if think and start and not reasoning:
        raise WorkbenchError(
            "think=True, but the assistant's last message has begun the answer. Leave think out, "
            "or give its text as 'reasoning_content', with an empty 'content'."
        )
    if not (text := through(content=content + _SENTINEL)):
        raise WorkbenchError(
            "This model's chat template leaves out the assistant's last message, so it cannot be "
            "continued. Write the whole prompt as text, with chat=False."
        )
    return text, False


def _boundaries(
    tokenizer: TokenizerWrapper, chat: Chat, text: str, render: Callable[..., str], start: int
) -> tuple[int, ...]:
    """Render likely edits of the chat, latest first, to see how much of its text each keeps."""
    if not tokenizer.is_fast:  # Only these report where each token lies in the text.
        return ()
    spans = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets

    def kept(edited: Chat) -> int:
        try:
            length = len(os.path.commonprefix([text, render(edited)]))  # noqa: RUF071
        except WorkbenchError:  # Templates may refuse a chat that ends on this role.
            return 0
        return bisect_right(spans, length, key=lambda span: span[1])

    next_roles = ("user",) if chat[-1]["role"] == "assistant" else ("assistant", "user")
    lengths = {kept([*chat, *({"role": role, "content": _SENTINEL} for role in next_roles)])}
    for k in reversed(range(len(chat))):
        if k < 2 or k >= len(chat) - _RECENT_BOUNDARIES:
            lengths.add(length := kept([*chat[:k], chat[k] | {"content": _SENTINEL}]))
            if 0 < length <= start:
                break
    return tuple(sorted(lengths - {0}))
