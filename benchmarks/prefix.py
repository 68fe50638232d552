"""Time to first token in a chat beside mlx-lm's LRUPromptCache, and a large tree's lookups.

Ours is `wb.stream`, as a user calls it. The peer is used as mlx-lm's server uses it, which keeps a
copy after the system prompt, the prompt and the reply. Both run the same forward pass and apply the
chat template, so that only the caches differ. Earlier replies are scripted.
"""

import copy
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np
from mlx_lm.models.cache import LRUPromptCache

import workbench as wb
from benchmarks.harness import SMALL, Row, main, race, seconds

TURNS, ROUNDS = 10, 5
GREEDY = wb.Sampler(temperature=0)
SCALING = "10x the size in at most 2x the time"
Chat = list[dict[str, str]]


def chat_of(turns: int) -> Chat:
    """A system prompt, and that many questions with their replies."""
    chat = [{"role": "system", "content": "You are a careful guide to the night sky. Be brief."}]
    for turn in range(1, turns + 1):
        question = f"Which planet can I see on night {turn}, and where should I look?"
        reply = f"On night {turn}, look east after dusk. Jupiter is the bright, steady light there."
        chat += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return chat


class Ours:
    def __init__(self, model: wb.Model) -> None:
        self.model, self.cache, self.stored = model, wb.PrefixCache(), list[wb.Context]()

    def learn(self, chat: Chat, reply: list[int]) -> None:
        prompt = self.model.encode(chat)
        context, _ = self.cache.resume(self.model, prompt.tokens)
        list(context.prefill(prompt.tokens[len(context) :], prompt.boundaries_from(len(context))))
        context.extend(reply)
        self.cache.store(context)
        self.stored.append(context)

    def reset(self) -> None:
        """Forget what was asked since `learn`."""
        self.cache.clear()
        for context in self.stored:
            self.cache.store(context)

    def ask(self, chat: Chat) -> None:
        self.running = wb.stream(self.model, chat, GREEDY, max_tokens=2, prefix_cache=self.cache)
        next(self.running)


class Peer:
    def __init__(self, model: wb.Model) -> None:
        self.model, self.cache, self.stored = model, LRUPromptCache(), list[tuple]()
        self.system_end = model.encode(chat_of(1)[:2]).boundaries[1]

    def learn(self, chat: Chat, reply: list[int]) -> None:
        self.stored += self.ask(chat, reply)

    def reset(self) -> None:
        self.cache = LRUPromptCache()
        for tokens, cache, kind in self.stored:
            self.cache.insert_cache("model", tokens, cache, cache_type=kind)

    def ask(self, chat: Chat, reply: list[int] | None = None) -> list[tuple]:
        prompt = self.model.encode(chat).tokens
        cache, rest = self.cache.fetch_nearest_cache("model", prompt)
        cache, entries = cache or self.model.make_cache(), []
        tokens, done = prompt + (reply or []), len(prompt) - len(rest)
        ends = {"system": self.system_end, "user": len(prompt), "assistant": len(tokens)}
        for kind, end in ends.items():
            for start in range(done, end, 256):
                self.model.forward([tokens[start : min(end, start + 256)]], cache).argmax()
            if end > done:
                entries.append((tokens[:end], copy.deepcopy(cache), kind))
                self.cache.insert_cache("model", *entries[-1][:2], cache_type=kind)
                done = end
        return entries


def compare(name: str, model: wb.Model, turns: int, grown: bool, edits: list[int]) -> Iterator[Row]:
    """A chat that is `grown` was sent turn by turn. Otherwise it came whole, as when reopened."""
    whole, sides = chat_of(turns + 1), (Ours(model), Peer(model))
    for side in sides:
        for turn in range(1 if grown else turns, turns + 1):
            side.learn(whole[: 2 * turn], model.encode_text(whole[2 * turn]["content"]))
    other = {"role": "user", "content": "Actually, what about Mars?"}
    requests = {f"edit of turn {turn}": [*whole[: 2 * turn - 1], other] for turn in edits}
    for request, chat in {"follow-up": whole[:-1], **requests}.items():
        laps, tokens = {side: [] for side in sides}, {}
        for side in sides * (ROUNDS + 1):
            side.reset()
            before = model.tokens_processed
            laps[side].append(seconds(partial(side.ask, chat)))
            tokens[side] = model.tokens_processed - before
        ours, peer = (
            f"{statistics.median(laps[side][1:]) * 1e3:,.0f} ms, {tokens[side]:,} tokens"
            for side in sides
        )
        reuse = sides[0].running.trace.reuse
        new = reuse.prompt_length - reuse.matched  # No cache can process fewer.
        history = "grown turn by turn" if grown else "sent whole"
        has_target = request == f"edit of turn {TURNS}" and wb.Context(model).needs_checkpoints
        yield Row(
            f"First token, {name}, {turns} turns {history}, {request} ({new} new tokens)",
            ours,
            f"LRUPromptCache {peer}",
            "5x fewer tokens" if has_target else "",
            tokens[sides[1]] >= 5 * tokens[sides[0]] if has_target else None,
        )


def chats() -> Iterator[Row]:
    yield from compare("SmolLM2-135M", wb.load(SMALL), TURNS, grown=True, edits=[TURNS, 4])
    limit = {"max_position_embeddings": 32_768}
    window = wb.tiny("llama_sliding", sliding_window=128, **limit)
    for name, model in (("tiny window", window), ("tiny hybrid", wb.tiny("qwen3_5", **limit))):
        for grown in (False, True):
            yield from compare(name, model, TURNS, grown, edits=[TURNS, 4])
    yield from compare("tiny window", window, 10 * TURNS, grown=False, edits=[])


def serve(model: wb.Model, random: np.random.Generator, cache: wb.PrefixCache, count: int) -> None:
    """Send short random prompts, which share a few tokens, through the cache."""
    for prompt in random.integers(0, 16, (count, 12)).tolist():
        context, reuse = cache.resume(model, prompt)
        context.extend(prompt[reuse.reused :])
        cache.store(context)


def trees() -> Iterator[Row]:
    send = partial(serve, wb.tiny("llama"), np.random.default_rng(0))
    caches = {200: wb.PrefixCache(), 2000: wb.PrefixCache()}
    for size, cache in caches.items():
        send(cache, size)
        cache.max_bytes = cache.nbytes
    short, long = race({str(size): partial(send, c, 50) for size, c in caches.items()}).values()
    work = "A request that evicts, tiny Llama, tree of 200 / 2,000 prompts"
    yield Row(work, f"{short * 20:.1f} ms / {long * 20:.1f} ms", "", SCALING, long <= 2 * short)


def rewinds() -> Iterator[Row]:
    model = wb.tiny("qwen3_5", max_position_embeddings=8192)
    contexts = {"400": wb.Context(model), "4000": wb.Context(model)}
    for length, context in contexts.items():
        context.extend([1] * int(length))
    short, long = (context.fork().rewind(10).replayed for context in contexts.values())
    work = "Tokens replayed by a rewind of 10, tiny hybrid, context of 400 / 4,000"
    yield Row(work, f"{short} / {long}", "", "never from the start", short < 390 and long < 3990)


def run() -> Iterator[Row]:
    yield from chats()
    yield from trees()
    yield from rewinds()


if __name__ == "__main__":
    main(run)
