"""The cache explorer's first tab: a Context, extended, rewound and forked by button."""

from threading import Event

from workbench.caching.context import Context
from workbench.caching.inspection.diff import diff_caches
from workbench.errors import WorkbenchError, whole_number
from workbench.views import theme
from workbench.views.caching.norms import diff_parts
from workbench.views.theme import Html
from workbench.widgets.cache_explorer.panels import context_html, loss_note, outcome_html
from workbench.widgets.cache_explorer.tab import Tab
from workbench.widgets.card import Card
from workbench.widgets.controls import PRIMARY, button, labelled, menu, toolbar, typed_integer


class ContextTab(Tab):
    """Its setting is the number of the fork on show."""

    title = "Context"

    def __init__(self, card: Card, context: Context) -> None:
        self.contexts, self.context = [context], context
        self._has_tokenizer = context.model.tokenizer is not None
        text = " the quick fox" if self._has_tokenizer else "1 2 3"
        super().__init__(card, Text=text, Tokens="3")

    def controls_html(self) -> Html:
        hint = "Text to append" if self._has_tokenizer else "Token ids, with spaces between"
        shown = self.wanted or [c is self.context for c in self.contexts].index(True) + 1
        forks = [(str(number), number) for number in range(1, len(self.contexts) + 1)]
        extend, rewind = ("queue", "extend", "Text"), ("queue", "rewind", "Tokens")
        growing = toolbar(
            self.text_box("Text", hint, "wb-wide", enter=extend),
            button("Extend", "Append the text in one pass", extend, PRIMARY),
            button("Type it", "Append it a token at a time", ("queue", "type_out", "Text")),
            button("Predict", "Append the model's most likely next token", ("queue", "predict")),
        )
        others = toolbar(
            self.text_box("Tokens", "How many tokens to rewind", "wb-count", enter=rewind),
            button("Rewind", "Drop the last tokens", rewind),
            button("Checkpoint", "Make a rewind to this point free", ("queue", "checkpoint")),
            button("Fork", "Go on in an independent copy", ("queue", "fork")),
            labelled("Fork no.", menu("Fork no.", "The fork on show", ("choose",), forks, shown)),
            button("Check against a fresh pass", "Compare every layer", ("queue", "check")),
            self.stop_button(),
        )
        return theme.join([growing, others])

    def draw_view(self) -> None:
        self.view.html = context_html(self.context)

    def apply(self, value: int) -> None:
        self.context, self.outcome.html = self.contexts[value - 1], ""

    def _ids(self, text: str) -> list[int]:
        if self._has_tokenizer:
            return self.context.model.encode_text(text)
        if not all(word.isdecimal() for word in text.split()):
            raise WorkbenchError(f"This model has no tokenizer to read {text!r}. Give token ids.")
        return [int(word) for word in text.split()]

    def extend(self, text: str, stop: Event) -> None:
        before, ids = len(self.context), self._ids(text)
        chunks = self.context.prefill(ids)
        while not stop.is_set() and (done := len(self.context) - before) < len(ids):
            progress = theme.bar(done / len(ids), f"{done:,} of {len(ids):,} tokens")
            self.outcome.html = outcome_html("context.prefill(ids)", progress)
            next(chunks)
        added = len(self.context) - before
        of = f" of {len(ids):,}" if added < len(ids) else ""
        self._say("context.prefill(ids)", f"Added {added:,}{of} tokens.")

    def type_out(self, text: str, stop: Event) -> None:
        for count, token in enumerate(self._ids(text), 1):
            self.context.extend([token])
            self._say("context.extend([token])", f"Added {count:,} tokens, one at a time.")
            self.draw_view()
            if stop.is_set():
                break

    def predict(self, stop: Event) -> None:
        self.context.extend([int(self.context.logits.argmax())])
        self._say("context.extend([context.logits.argmax()])", "Added the most likely token.")

    def rewind(self, typed: str, stop: Event) -> None:
        count = whole_number("Tokens", typed_integer(typed))
        self._say(f"context.rewind({count})", str(self.context.rewind(count)))

    def checkpoint(self, stop: Event) -> None:
        self.context.checkpoint(pin=True)
        kept = any(c.position == len(self.context) for c in self.context.checkpoints)
        said = "Kept a checkpoint." if kept else "None was kept: none is needed, or none fits."
        self._say("context.checkpoint(pin=True)", said)

    def fork(self, stop: Event) -> None:
        self.contexts.append(self.context.fork())
        self.context = self.contexts[-1]
        said = f"Now in fork {len(self.contexts)}. The others stay as they are."
        self._say("context.fork()", said)

    def check(self, stop: Event) -> None:
        context = self.context
        self._say("wb.diff_caches(context)", "Running a fresh pass…")
        parts = diff_parts(diff_caches(context))
        if context.policy and len(context):
            exact = Context(context.model).extend(context.tokens)
            parts.append(loss_note(context.fork().logits, exact))
        self.outcome.html = outcome_html("wb.diff_caches(context)", *parts)

    def _say(self, call: str, sentence: str) -> None:
        self.outcome.html = outcome_html(call, theme.note(sentence))
