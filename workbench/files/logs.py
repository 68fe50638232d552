"""Request logs, as the chains of prefix blocks that a cache would see."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, whole_number
from workbench.files.chats import CHAT_FIELDS, Chat, chat_of, without_reply
from workbench.files.text import fields_of, parse_records, read_text, scalar

MOONCAKE_BLOCK = 512
_WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class LoggedRequest:
    """A block's id names its content together with everything before it."""

    blocks: Sequence[int]
    sizes: Sequence[int]  # Tokens in each block.
    prompt_blocks: int  # The rest is the logged reply: stored, but never asked for.

    @property
    def prompt_size(self) -> int:
        return sum(self.sizes[: self.prompt_blocks])


@dataclass(frozen=True)
class RequestLog:
    """Requests in order of arrival, and the unit that their sizes are counted in."""

    requests: list[LoggedRequest]
    unit: str


def load_log(path: PathLike, encode: Callable[[str], Sequence[int]] | None = None) -> RequestLog:
    """Read Mooncake's format, or one conversation to a record with a block for each message.

    Messages are measured with `encode`; without it, in words and punctuation marks.
    """
    records = [
        (place, fields_of(value) if isinstance(value, dict) else {"messages": value})
        for place, value in parse_records(read_text(path), path)
    ]
    if not records:
        raise WorkbenchError(f"{path} holds no requests. Check that it is the right file.")
    if all(isinstance(scalar(fields.get("timestamp")), int | float) for _, fields in records):
        records.sort(key=lambda record: scalar(record[1]["timestamp"]))
    ids: dict[tuple[int, Hashable], int] = {}

    def chain(contents: Iterable[Hashable]) -> list[int]:
        blocks = [-1]
        for content in contents:
            blocks.append(ids.setdefault((blocks[-1], content), len(ids)))
        return blocks[1:]

    requests = []
    if "hash_ids" in records[0][1]:
        for place, fields in records:
            sizes = _block_sizes(fields, place)
            requests.append(LoggedRequest(chain(fields["hash_ids"]), sizes, len(sizes)))
        return RequestLog(requests, "tokens")

    split = encode or _WORD_OR_MARK.findall
    size_of: dict[int, int] = {}
    for place, fields in records:
        chat = _chat(fields, place)
        blocks = chain(json.dumps(message, sort_keys=True) for message in chat)
        for block, message in zip(blocks, chat, strict=True):
            if block not in size_of:
                size_of[block] = len(split(message["content"])) + 1  # One for the role.
        sizes = [size_of[block] for block in blocks]
        requests.append(LoggedRequest(blocks, sizes, len(without_reply(chat))))
    return RequestLog(requests, "tokens" if encode else "words and marks")


def _block_sizes(fields: dict[str, Any], place: str) -> list[int]:
    hashes = fields.get("hash_ids")
    if not isinstance(hashes, list) or not all(isinstance(h, int | float | str) for h in hashes):
        raise WorkbenchError(f"{place}: hash_ids must be a list of ids, not {hashes!r:.60}.")
    length = scalar(fields.get("input_length"))
    full, rest = divmod(whole_number(f"{place}: input_length", length), MOONCAKE_BLOCK)
    if len(hashes) != full + bool(rest):
        raise WorkbenchError(
            f"{place}: {length} tokens make {full + bool(rest)} blocks of {MOONCAKE_BLOCK}, but "
            f"hash_ids has {len(hashes)}. Give one id for each block, the partial one too."
        )
    return [MOONCAKE_BLOCK] * full + [rest] * bool(rest)


def _chat(fields: dict[str, Any], place: str) -> Chat:
    for name in CHAT_FIELDS:
        if name in fields:
            return chat_of(fields[name], place)
    raise WorkbenchError(
        f"{place} is no request: it has {', '.join(fields) or 'no fields'}. "
        "Give every record `messages`, or every record `hash_ids` and `input_length`."
    )
