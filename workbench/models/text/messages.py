"""Chat messages, checked and put in the forms that chat templates take."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files.chats import Chat, joined_parts

Message = Mapping[str, Any]

# A template reads earlier thinking from one of the first two.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def with_calls(chat: Chat, key: str, change: Callable[[Any], Any]) -> Chat:
    """`chat` with `change` applied to the "name" or the "arguments" of every tool call."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {key: change(call["function"][key])}}

    return [
        m | {"tool_calls": [*map(changed, m["tool_calls"])]} if "tool_calls" in m else m
        for m in chat
    ]


def checked_message(given: object, index: int) -> dict[str, Any]:
    """A copy of a message, with its content as text and each call's arguments as an object."""
    if (
        not isinstance(given, Mapping)
        or not isinstance(given.get("role"), str)
        or (given.get("content") is None and not given.get("tool_calls"))
    ):
        raise WorkbenchError(
            f"Message {index} is {given!r:.80}. A message is a mapping such as "
            "{'role': 'user', 'content': 'Hello'}."
        )
    # APIs write null for what is absent, and templates test whether the key is there.
    message = {"content": ""} | {key: value for key, value in given.items() if value is not None}
    content = message["content"] = joined_parts(message["content"])
    if not isinstance(content, str) and message["role"] != "tool":
        # Many templates would write its repr into the prompt.
        raise WorkbenchError(f"Message {index} holds {content!r:.80}. Give its content as text.")
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        message["reasoning_content"] = message["thinking"] = reasoning
    if calls := message.pop("tool_calls", None):
        listed = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_checked_call(call, index) for call in listed]
    return message


def _checked_call(call: Any, index: int) -> dict[str, Any]:
    """A call in OpenAI's form, from that form or from an entry of `trace.tool_calls`."""
    try:
        function = dict(call.get("function", call))
        arguments = function.get("arguments") or {}
        function["arguments"] = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(function["name"], str) and isinstance(function["arguments"], Mapping):
            return {"type": "function", **call, "function": function}
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        pass
    raise WorkbenchError(
        f"Message {index} has the tool call {call!r:.120}. A call needs a name, and arguments that "
        "are an object or its JSON text."
    )
