"""Request logs, as the chains of prefix blocks that a cache would see."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from os.path import commonprefix
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, whole_number
from workbench.files.chats import CHAT_FIELDS, chat_in, without_reply
from workbench.files.records import FileRecord, items_of, read_records, unpacked
from workbench.files.text import scalar

Split = Callable[[str], Sequence[Any]]

MOONCAKE_BLOCK = 512
_USUAL_BLOCKS = [MOONCAKE_BLOCK >> halvings for halvings in range(10)]
_WORD_OR_MARK = re.compile(r"\w+|[^\w\s]")
_TIME_FIELDS = ("timestamp", "t", "ts", "arrival_time", "created", "created_at")
_LENGTH_FIELDS = ("input_length", "in", "input_tokens", "prompt_tokens")
_PROMPT_FIELDS = ("prompt", "input", "text_input")
_REPLY_FIELDS = ("output", "response", "completion")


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


def load_log(
    path: PathLike, encode: Split | None = None, block_size: int | None = None
) -> RequestLog:
    """Read a log whose records hold the hashes of blocks, a conversation, or a prompt's text.

    Text is measured with `encode`; without it, in words and punctuation marks.
    """
    wanted = {"hash_ids", *CHAT_FIELDS, *_PROMPT_FIELDS}
    records = read_records(path, wanted.intersection)
    if len(records) == 1 and isinstance(wrapper := records[0][1], dict):
        block_size = block_size or wrapper.get("block_size")
        if isinstance(wrapper.get("requests"), list):
            records = items_of(wrapper["requests"], path)
    if not records:
        raise WorkbenchError(f"{path} holds no requests. Check that it is the right file.")
    records = _in_order([(at, v if isinstance(v, dict) else {"messages": v}) for at, v in records])
    first = records[0][1]
    if "hash_ids" in first:
        return RequestLog(_hashed(records, block_size or first.get("block_size")), "tokens")
    read = _chats if first.keys() & CHAT_FIELDS else _texts
    requests = read(records, encode or _WORD_OR_MARK.findall)
    return RequestLog(requests, "tokens" if encode else "words and marks")


def _in_order(records: list[FileRecord]) -> list[FileRecord]:
    """Sorted by time, which is in a usual field, or is an ISO date in any."""
    first = records[0][1]
    dated = (name for name, value in first.items() if _date(value) and ":" in str(value))
    usual = (name for name in _TIME_FIELDS if any(name in fields for _, fields in records))
    name = next(usual, None) or next(dated, None)
    timed = [record for record in records if record[1].get(name) not in (None, "")]
    times: list[Any] = []
    for place, fields in timed:
        time = scalar(fields[name])
        times.append(time if isinstance(time, int | float) else _date(time))
        if times[-1] is None or isinstance(times[-1], datetime) != isinstance(times[0], datetime):
            raise WorkbenchError(
                f"{place}: cannot order by the {name} {time!r:.40}. Write every one as a number, "
                "or every one in ISO form, as 2025-01-31T14:00:00Z."
            )
    if times == sorted(times):
        return records
    if untimed := [place for place, fields in records if fields.get(name) in (None, "")]:
        raise WorkbenchError(f"{untimed[0]} has no {name}, and the log is out of order. Add it.")
    return [records[index] for index in sorted(range(len(records)), key=times.__getitem__)]


def _date(value: Any) -> datetime | None:
    """An ISO date and time, taken as UTC if it names no zone."""
    with suppress(ValueError):
        if isinstance(value, str | datetime):
            date = datetime.fromisoformat(str(value).strip())
            return date if date.tzinfo else date.replace(tzinfo=UTC)
    return None


def _name_of(names: Sequence[str], fields: dict[str, Any], place: str) -> str:
    """The first of `names` that a record has."""
    for name in names:
        if name in fields:
            return name
    raise WorkbenchError(
        f"{place} has {', '.join(fields) or 'no fields':.200}, so nothing says which prefixes "
        "requests share. Give every record `messages`, a `prompt`, or `hash_ids` and "
        "`input_length`."
    )


def _chain(contents: Iterable[Hashable], ids: dict[tuple[int, Hashable], int]) -> list[int]:
    """An id for each content together with all before it. `ids` holds those given so far."""
    blocks = [-1]
    for content in contents:
        blocks.append(ids.setdefault((blocks[-1], content), len(ids)))
    return blocks[1:]


def _hashed(records: list[FileRecord], stated: Any) -> list[LoggedRequest]:
    """Blocks of one size: the stated one, or the power of two that fits the lengths."""
    parsed = []
    for place, fields in records:
        hashes = unpacked(fields.get("hash_ids"), place)
        if not isinstance(hashes, list) or not set(map(type, hashes)) <= {int, float, str}:
            raise WorkbenchError(f"{place}: hash_ids must be a list of ids, not {hashes!r:.60}.")
        name = _name_of(_LENGTH_FIELDS, fields, place)
        parsed.append((place, hashes, whole_number(f"{place}: {name}", scalar(fields[name]))))
    if stated is None:
        size = max(_USUAL_BLOCKS, key=lambda b: sum(len(h) == -(-n // b) for _, h, n in parsed))
    else:
        size = whole_number("block_size", scalar(stated), 1)
    ids: dict[tuple[int, Hashable], int] = {}
    requests = []
    for place, hashes, length in parsed:
        full, rest = divmod(length, size)
        if stated is not None and rest and len(hashes) == full:
            hashes = [*hashes, object()]  # Only full blocks were hashed, so the rest never hits.
        if len(hashes) != full + bool(rest):
            raise WorkbenchError(
                f"{place}: {length} tokens make {full + bool(rest)} blocks of {size}, but hash_ids "
                f"has {len(hashes)}. Give one id for each block, or pass block_size=."
            )
        sizes = [size] * full + [rest] * bool(rest)
        requests.append(LoggedRequest(_chain(hashes, ids), sizes, len(sizes)))
    return requests


def _chats(records: list[FileRecord], split: Split) -> list[LoggedRequest]:
    """A block for each message."""
    ids: dict[tuple[int, Hashable], int] = {}
    size_of: dict[int, int] = {}
    requests = []
    for place, fields in records:
        name = _name_of(CHAT_FIELDS, fields, place)
        chat = chat_in(fields, name, place)
        blocks = _chain((json.dumps(turn, sort_keys=True, default=str) for turn in chat), ids)
        for block, message in zip(blocks, chat, strict=True):
            if block not in size_of:
                size_of[block] = len(split(message["content"])) + 1  # One for the role.
        sizes = [size_of[block] for block in blocks]
        requests.append(LoggedRequest(blocks, sizes, len(without_reply(chat))))
    return requests


def _texts(records: list[FileRecord], split: Split) -> list[LoggedRequest]:
    """A block for each stretch of tokens in which no two requests part and no prompt ends."""
    texts, prompt_ends, only_counts = [], [], True
    for place, fields in records:
        prompt = fields[name := _name_of(_PROMPT_FIELDS, fields, place)]
        if not isinstance(prompt, str):
            raise WorkbenchError(f"{place}: {name} must be the prompt's text, not {prompt!r:.60}.")
        only_counts &= prompt.isdecimal()
        reply = next((fields[n] for n in _REPLY_FIELDS if isinstance(fields.get(n), str)), "")
        tokens = list(split(prompt))
        prompt_ends.append(len(tokens))
        texts.append([*tokens, *split(reply)])
    if only_counts:
        raise WorkbenchError(f"{place}: {name} must be the prompt's text, not its length.")
    blocks: list[list[tuple[int, int, int]]] = [[] for _ in texts]  # (id, start, end)
    pending, count = [(list(range(len(texts))), 0)], 0  # Requests that agree up to a position.
    while pending:
        members, start = pending.pop()
        branches = defaultdict(list)
        for index in members:
            if len(texts[index]) > start:
                branches[texts[index][start]].append(index)
        for branch in branches.values():
            ends = (prompt_ends[i] if prompt_ends[i] > start else len(texts[i]) for i in branch)
            limit = min(ends)
            stretches = [texts[index][start:limit] for index in branch]
            end = start + len(commonprefix(stretches))  # noqa: RUF071
            for index in branch:
                blocks[index].append((count, start, end))
            pending.append((branch, end))
            count += 1
    return [
        LoggedRequest(
            [name for name, _, _ in own],
            [end - start for _, start, end in own],
            sum(end <= prompt_end for _, _, end in own),
        )
        for own, prompt_end in zip(blocks, prompt_ends, strict=True)
    ]
