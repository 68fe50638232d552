"""The cache explorer's second tab: chat turns sent through a prefix cache."""

import math
from functools import partial
from threading import Event

from workbench.caching.context import Context
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.errors import WorkbenchError, whole_number
from workbench.generation.api import stream
from workbench.models.model import Model
from workbench.sampling.sampler import Sampler
from workbench.views import theme
from workbench.views.caching.prefix_tree import prefix_parts
from workbench.views.theme import Html
from workbench.widgets.cache_explorer.panels import chat_html, panel
from workbench.widgets.cache_explorer.tab import Tab
from workbench.widgets.card import Card
from workbench.widgets.controls import PRIMARY, button, labelled, slider, toolbar, typed_integer


class ChatTab(Tab):
    """Its setting is the cache's budget, in bytes."""

    title = "Prefix cache"

    def __init__(self, card: Card, context: Context, cache: PrefixCache) -> None:
        self.model, self.policy, self.cache = context.model, context.policy, cache
        self.messages: list[dict[str, str]] = []
        self._unanswered: list[str] = []  # Sent, and not yet among the messages.
        self._decades = max(3, math.ceil(math.log10(max(cache.max_bytes, 1) / 1e6)))
        system, message = "Answer in one sentence.", "Why is the sky blue?"
        super().__init__(card, System=system, Message=message, Reply="16")

    def controls_html(self) -> Html:
        megabytes = (self.cache.max_bytes if self.wanted is None else self.wanted) / 1e6
        help = "The prefix cache's max_bytes. Lowering it evicts at once"
        steps = (-2, self._decades, 0.05)
        budget = slider("Budget, MB", help, ("budget",), megabytes, steps, log=True)
        settings = toolbar(
            self.text_box("System", "Shared by all chats; may be empty", "wb-wide"),
            labelled("Budget, MB", budget, "wb-budget"),
        )
        turn = toolbar(
            self.text_box("Message", "The next user turn", "wb-wide", enter=("send",)),
            self.text_box("Reply", "The most tokens in a reply", "wb-count"),
            button("Send", "Generate a reply through the prefix cache", ("send",), PRIMARY),
            button("Undo turn", "Take the last turn back, to edit it", ("queue", "undo")),
            button("New chat", "Start again, keeping the cache", ("queue", "restart")),
            self.stop_button(),
        )
        return theme.join([settings, turn])

    def draw_view(self) -> None:
        if self._unanswered and not self.worker.busy:  # It failed or was stopped: give it back.
            self.boxes["Message"] = self.boxes["Message"] or self._unanswered[0]
            self._unanswered, self.outcome.html = [], chat_html(self.messages)
        self.view.html = panel(*prefix_parts(self.cache.inspect()))

    def apply(self, value: int) -> None:
        if value == self.wanted:  # Skip what a drag has passed through meanwhile.
            self.cache.max_bytes = value

    def do_budget(self, megabytes: str) -> None:
        try:
            if (budget := round(float(megabytes) * 1e6)) >= 0:
                return self.do_choose(budget)
        except (OverflowError, ValueError):
            pass
        raise WorkbenchError(f"The budget must be megabytes, such as 8.4, not {megabytes!r:.60}.")

    def do_send(self) -> None:
        message = self.boxes["Message"]
        length = whole_number("Reply", typed_integer(self.boxes["Reply"]), minimum=1)
        if not message.strip():
            raise WorkbenchError("The message is empty. Type one to send.")
        self.boxes["Message"] = ""
        self._unanswered.append(message)
        self.worker.submit(partial(self._send, self.boxes["System"], message, length))

    def _send(self, system: str, message: str, length: int, stop: Event) -> None:
        asked = [*self.messages, {"role": "user", "content": message}]
        running = stream(
            self.model,
            [{"role": "system", "content": system}] * bool(system) + asked,
            _reply_sampler(self.model),
            prefix_cache=self.cache,
            max_tokens=length,
            seed=0,  # So that a turn sent again, warm or cold, gets the same reply.
            cache_policy=self.policy,
            record=False,
        )
        reply = {"role": "assistant", "content": ""}
        self.outcome.html = chat_html(asked)
        self.worker.streams = [running]
        if stop.is_set():
            running.cancel()
        for update in running:
            reply["content"] += update.text
            self.outcome.html = chat_html([*asked, reply])
        if running.trace.text:
            self.messages = [*asked, reply | {"content": running.trace.text}]
            self._unanswered = [other for other in self._unanswered if other != message]
            self.outcome.html = chat_html(self.messages, running.trace.reuse)
        elif not stop.is_set():
            raise WorkbenchError("The model's reply was empty, so the turn was not kept.")

    def undo(self, stop: Event) -> None:
        if self.messages:
            self.boxes["Message"], self.messages = self.messages[-2]["content"], self.messages[:-2]
        self.outcome.html = chat_html(self.messages)

    def restart(self, stop: Event) -> None:
        self.messages, self.outcome.html = [], ""


def _reply_sampler(model: Model) -> Sampler:
    """The model's defaults. A tiny model, whose tokens are random bytes, is kept to ASCII.

    Bytes that are not UTF-8 would come back as other tokens in the next turn's prompt.
    """
    pieces = model.vocabulary.pieces if model.vocabulary else ()
    if not pieces or any(len(piece) > 1 for piece in pieces):
        return Sampler.for_model(model)
    banned = [token for token, piece in enumerate(pieces) if not b" " <= piece <= b"~"]
    return Sampler.for_model(model, logit_bias=dict.fromkeys(banned, -math.inf))
