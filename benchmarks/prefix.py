"""Time to first token in a ten-turn chat, beside mlx-lm's LRUPromptCache.

The peer is filled as mlx-lm's server fills it: after the system prompt, the prompt and the reply.
Both sides use the same forward pass, so that only the caches differ. Replies are scripted.
"""

import copy
from collections.abc import Iterator
from functools import partial

from mlx_lm.models.cache import LRUPromptCache

import workbench as wb
from benchmarks.harness import SMALL, Row, main, race

TURNS = 10
Chat = list[dict[str, str]]


def chat_of(turns: int) -> Chat:
    """The messages up to the question of turn `turns`."""
    chat = [{"role": "system", "content": "You are a careful guide to the night sky. Be brief."}]
    for turn in range(1, turns + 1):
        question = f"Which planet can I see on night {turn}, and where should I look?"
        reply = f"On night {turn}, look east after dusk. Jupiter is the bright, steady light there."
        chat += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return chat[:-1]


class Ours:
    def __init__(self, model: wb.Model) -> None:
        self.model, self.cache = model, wb.PrefixCache()

    def ask(self, chat: Chat, reply: list[int] | None = None) -> None:
        """Reach the first token's logits. With a reply, go on to its end and store it all."""
        prompt = self.model.encode(chat)
        context, reuse = self.cache.resume(self.model, prompt.tokens)
        boundaries = prompt.boundaries_from(len(context)) if context.needs_checkpoints else ()
        list(context.prefill(prompt.tokens[reuse.reused :], boundaries))
        context.logits.argmax()
        if reply:
            context.extend(reply)
            self.cache.store(context)


class Peer:
    def __init__(self, model: wb.Model) -> None:
        self.model, self.cache = model, LRUPromptCache()

    def ask(self, chat: Chat, reply: list[int] | None = None) -> None:
        prompt = self.model.encode(chat)
        cache, rest = self.cache.fetch_nearest_cache("model", prompt.tokens)
        cache = cache or self.model.make_cache()
        if not reply:
            self.model.forward([rest], cache).argmax()
            return
        tokens, done = prompt.tokens + reply, len(prompt.tokens) - len(rest)
        ends = {
            "system": prompt.boundaries[1],
            "user": len(prompt.tokens),
            "assistant": len(tokens),
        }
        for kind, end in ends.items():
            if end > done:
                self.model.forward([tokens[done:end]], cache)
                self.cache.insert_cache(
                    "model", tokens[:end], copy.deepcopy(cache), cache_type=kind
                )
                done = end


def compare(name: str, model: wb.Model, trims: bool) -> Iterator[Row]:
    whole = chat_of(TURNS + 1)

    def edit(turn: int) -> Chat:
        return [*whole[: 2 * turn - 1], {"role": "user", "content": "Actually, what about Mars?"}]

    histories = {"sent whole": [TURNS], "grown turn by turn": range(1, TURNS + 1)}
    requests = {"follow-up": whole, "edit of turn 10": edit(TURNS), "edit of turn 4": edit(4)}
    for history, turns in histories.items():
        sides = {"ours": Ours(model), "peer": Peer(model)}
        for side in sides.values():
            for turn in turns:
                side.ask(whole[: 2 * turn], model.encode_text(whole[2 * turn]["content"]))
        for request, chat in requests.items():
            tokens = {}
            for label, side in sides.items():
                before = model.tokens_processed
                side.ask(chat)
                tokens[label] = model.tokens_processed - before
            asks = {label: partial(side.ask, chat) for label, side in sides.items()}
            times = race(asks, rounds=3, warm_up=False)
            ours, peer = (f"{times[side] * 1e3:.0f} ms, {tokens[side]:,} tokens" for side in sides)
            has_target = not trims and request == f"edit of turn {TURNS}"
            yield Row(
                f"First token, {name}, chat {history}, {request}",
                ours,
                f"LRUPromptCache {peer}",
                "5x fewer tokens" if has_target else "",
                tokens["peer"] >= 5 * tokens["ours"] if has_target else None,
            )


def run() -> Iterator[Row]:
    yield from compare("SmolLM2-135M", wb.load(SMALL), trims=True)
    yield from compare("tiny window", wb.tiny("llama_sliding", sliding_window=128), trims=False)
    yield from compare("tiny hybrid", wb.tiny("qwen3_5"), trims=False)


if __name__ == "__main__":
    main(run)
