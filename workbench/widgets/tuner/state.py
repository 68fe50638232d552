"""The tuner as a plain object, with no widget code. Each control calls one of its methods."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.files.presets.loading import load_preset
from workbench.files.presets.preset import Preset
from workbench.generation.api import stream, stream_branch
from workbench.generation.options import INHERITED
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.generation.streams import Stream
from workbench.models.model import Model
from workbench.sampling.explanation import Fate
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage
from workbench.traces.replay import Replay, step_index
from workbench.traces.trace import Trace
from workbench.views.traces.replay import earliest
from workbench.widgets.tuner.branches import Branch, Pinned, comparable, was_stopped
from workbench.widgets.tuner.first_change import FirstChange
from workbench.widgets.tuner.form import OPTIONS, Form, conversation, has_only_ids, special_tokens
from workbench.widgets.tuner.sampler_editor import SamplerEditor
from workbench.widgets.worker import Worker

NO_TOKENIZER = "This model has no tokenizer. For a new prompt, call tuner.generate(token_ids)."
_SPELLINGS = {"·": " ", "↵": "\n", "\\n": "\n", "⇥": "\t", "\\t": "\t"}  # Of white space.
_Start = tuple[Stream, int | None, int]  # A run, with its `Branch`'s parent and step.


class TunerState(SamplerEditor):
    """A trace, the sampler being tried on it, and every branch so far.

    `step` is the selected step, and `pinned` is setting A with its text, or None. Calls that
    generate return the new trace; with `wait=False` at once, while it grows in the background.
    """

    def __init__(
        self, trace: Trace | None, model: Model | Remote | None, stages: Iterable[Stage]
    ) -> None:
        if trace is not None:
            for step in trace.unrecorded()[:1]:
                trace.logits(step)  # Refuses, with the remedy.
            sampler = trace.sampler
        else:
            sampler = model.sampler if isinstance(model, Remote) else Sampler.for_model(model)
        super().__init__(sampler, stages)
        self.model = model
        self.branches = [] if trace is None else [Branch(trace)]
        self._current = 0
        self.step = 0
        self.pinned: Pinned | None = None
        self.error: str | None = None  # Of the last background run.
        self.on_token: Callable[[], object] = lambda: None
        self._edits: dict[str, Any] = {}  # Fields of the form that no run has used yet.
        self._worker = Worker(self._failed, on_idle=lambda: self.on_change())

    @property
    def trace(self) -> Trace | None:
        """The text on show: one of `branches`."""
        return self.branches[self._current].trace if self.branches else None

    @property
    def replay(self) -> Replay:
        """The sampler over the trace. `replay[step].explanation` is what the widget shows."""
        return self._text().replay(self.sampler)

    @property
    def diverges_at(self) -> int | None:
        """The first step whose token the sampler would change, as in `Replay.diverges_at`."""
        if self.sampler == self._text().sampler and not self.sampler.runnable:
            return None
        return FirstChange(self.replay).step

    @property
    def form(self) -> Form:
        """What `generate()` would ask for: what the text on show asked for, with any edits."""
        return self._form_with({})

    def edit(self, **changes: Any) -> None:
        """Change fields of the `form`. They stay, whichever branch is shown, until a run."""
        for name in changes:
            one_of("field", name, [field.name for field in fields(Form)])
        self._edits |= changes
        self.on_change()

    def reply(self, prompt: str = "") -> None:
        """Make the text on show and its prompt earlier turns, ready for the next prompt."""
        asked = Form.of(trace := self._text())
        said = {"user": asked.prompt, "assistant": asked.answer + trace.text}
        turns = [*asked.turns, *({"role": k, "content": text} for k, text in said.items())]
        self.edit(turns=turns, prompt=prompt, answer="")

    def load_preset(self, preset: PathLike | Preset, engine: str | None = None) -> Preset:
        """Take a preset's sampler, and into the form its system prompt and its options.

        The result says what the file asked for that was `lost`.
        """
        loaded = preset if isinstance(preset, Preset) else load_preset(preset, engine)
        self.sampler = loaded.sampler
        self.edit(**loaded.options, **({"system": loaded.system} if loaded.system else {}))
        return loaded

    def select(self, step: int) -> None:
        """Look at a step."""
        self.step = step_index(step, len(self._text()))
        self.on_change()

    def find(self, text: str) -> list[int]:
        """The tokens that contain `text`, closest first. `"#12"` also finds the token 12."""
        trace = self._text()
        found = []
        if words := trace.vocabulary:
            meant = text
            for spelling, character in _SPELLINGS.items():
                meant = meant.replace(spelling, character)
            found = words.find(meant)
            if meant != text:
                found = list(dict.fromkeys(found + words.find(text)))
        if text[:1] == "#" and text[1:].isdecimal() and int(text[1:]) < _vocab_size(trace):
            found.insert(0, int(text[1:]))
        return found

    def fate(self, token: int | str) -> Fate:
        """What the sampler does to a token at the selected step."""
        return self.replay[self.step].explanation.fate(token)

    def pin(self, *, wait: bool = True) -> None:
        """Keep this setting as A, with the text that it writes. From here on the sliders are B."""
        trace = self._text() if self.model is None else self.regenerate(wait=wait)
        self.pinned = Pinned(self.sampler, trace)
        self.on_change()

    def unpin(self) -> None:
        """Stop comparing."""
        self.pinned = None
        self.on_change()

    def show(self, branch: int) -> None:
        """Go to one of `branches`, and to the sampler that wrote it."""
        self._current = whole_number("branch", branch, 0, len(self.branches) - 1)
        trace, _, self.step = self.branches[self._current]
        self.sampler = trace.sampler

    def generate(self, prompt: Any = None, *, wait: bool = True, **options: Any) -> Trace:
        """Write a new text from the `form`. Other options of `wb.generate` default to the trace's.

        A string replaces the form's prompt. Messages or token ids replace its whole conversation.
        """
        model = self._model()
        prompt, options = self._request(prompt, options)
        runs = [stream(model, prompt, self.sampler, **options)]
        self._end_run()
        if self.pinned is not None and (
            was_stopped(self.pinned.trace) or not comparable(self.pinned.trace, runs[0].trace)
        ):
            options["seed"] = runs[0].trace.seed
            runs.append(stream(model, prompt, self.pinned.sampler, **options))
            self.pinned = self.pinned._replace(trace=runs[1].trace)
        self._edits = {}
        return self._start([(run, None, 0) for run in runs], wait)

    def obstacle(self, prompt: Any = None) -> str | None:
        """Why `generate(prompt)` cannot write: it lacks a model, a tokenizer or a cache rule."""
        try:
            self._request(prompt, {})
        except WorkbenchError as error:
            return str(error)
        return None

    def branch(
        self, token: int | str | None = None, step: int | None = None, *, wait: bool = True
    ) -> Trace:
        """Go on from a step, by default the selected one, with `token` or a fresh draw.

        It ends at the form's limit. From a step past that, it writes as many tokens again.
        """
        step = self.step if step is None else step
        runs = [(self._stream_from(self._text(), step, token, self.sampler), self._current, step)]
        return self._start(runs + self._resumed_a(), wait)

    def resume(self, *, wait: bool = True) -> Trace:
        """Go on with the texts that Stop cut short: the one on show, and A."""
        trace = self._text()
        if was_stopped(trace):
            return self.branch(step=len(trace), wait=wait)
        if not self.busy and (runs := self._resumed_a()):
            self._start(runs, wait, show=False)
        return trace

    def regenerate(self, *, wait: bool = True) -> Trace:
        """Rewrite the text from the first token that the sampler would change."""
        step = earliest(self.diverges_at)
        return self._text() if step is None else self.branch(step=step, wait=wait)

    @property
    def takes_text(self) -> bool:
        """Whether there is a model, and it can read a typed prompt."""
        return isinstance(self.model, Remote) or bool(
            self.model and self.model.tokenizer is not None
        )

    @property
    def busy(self) -> bool:
        """Whether a text is being written in the background."""
        return self._worker.busy

    def stop(self) -> None:
        """End the run within a token or a prefill chunk, keeping its text."""
        self._worker.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the run ends. False if `timeout` seconds passed first."""
        return self._worker.wait(timeout)

    def close(self) -> None:
        """Stop, and let go of the model and the other branches."""
        self._end_run()
        self.model = self.pinned = None
        self.branches, self._current = [] if self.trace is None else [Branch(self.trace)], 0

    def _form_with(self, changes: Mapping[str, Any]) -> Form:
        trace, edits = self.trace, {**self._edits, **changes}
        if trace is None:
            return Form(**edits)
        form = replace(Form.of(trace), **edits)
        special = special_tokens(trace)
        if special and "chat" not in edits and not any(text in form.prompt for text in special):
            return replace(form, chat=None)  # The template that was written out has been deleted.
        return form

    def _request(self, prompt: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The prompt and options of a new run: those given, over the form's, over the trace's."""
        model, trace = self._model(), self.trace
        given = conversation(prompt) if _is_messages(prompt) else {}
        form = self._form_with({"prompt": prompt} if isinstance(prompt, str) else given)
        inherited = {}
        if trace is not None:
            policy = {name: options[name] for name in options.keys() & {"cache_policy"}}
            before = Request.of(trace, **policy).options
            inherited = {name: before[name] for name in (*INHERITED, "cache_policy")}
        inherited |= {name: getattr(form, name) for name in OPTIONS}
        if prompt is None or isinstance(prompt, str):
            prompt = form.to_prompt()
            if trace is not None and _needs_ids(trace, model, prompt):
                return trace.prompt_tokens, inherited | options
            if not self.takes_text:
                raise WorkbenchError(NO_TOKENIZER)
        return prompt, inherited | options

    def _stream_from(
        self, trace: Trace, step: int, token: int | str | None, sampler: Sampler
    ) -> Stream:
        form, model = self.form, self._model()
        options: dict[str, Any] = {"stop": form.stop}
        if limit := whole_number("max_tokens", form.max_tokens):
            step = whole_number("step", step, 0, len(trace))
            options["max_tokens"] = limit - step if step < limit else limit
        return stream_branch(model, trace, step, token, sampler=sampler, **options)

    def _end_run(self) -> None:
        self.stop()
        self.wait()

    def _resumed_a(self) -> list[_Start]:
        """The rest of A's text, if it was stopped."""
        self._end_run()  # It may be the one that is writing A.
        if self.pinned is None or not was_stopped(self.pinned.trace):
            return []
        sampler, trace = self.pinned
        run = self._stream_from(trace, len(trace), None, sampler)
        self.pinned = Pinned(sampler, run.trace)
        parent = next(n for n, branch in enumerate(self.branches) if branch.trace is trace)
        return [(run, parent, len(trace))]

    def _start(self, starts: list[_Start], wait: bool, show: bool = True) -> Trace:
        runs = [run for run, _, _ in starts]
        self.branches += [Branch(run.trace, parent, step) for run, parent, step in starts]
        if show:
            self._current = len(self.branches) - len(runs)
            self.step = self.branches[self._current].step
            self._edits = {k: v for k, v in self._edits.items() if k not in ("max_tokens", "stop")}
        self.error, self._worker.streams = None, runs

        def read(stop: object = None) -> None:
            for _ in zip_longest(*runs):  # A and B grow together, so Stop leaves both some text.
                self.on_token()

        if wait:
            try:
                read()
            finally:
                self.stop()  # After an interrupt or a failure, no run is left half alive.
                self.on_change()
        else:
            self._worker.submit(read)
            self.on_change()
        return runs[0].trace

    def _failed(self, message: str) -> None:
        self.error = message
        self.stop()

    def _text(self) -> Trace:
        if self.trace is None:
            raise WorkbenchError("There is no text yet. Generate one first.")
        return self.trace

    def _model(self) -> Model | Remote:
        if self.model is None:
            raise WorkbenchError("Writing new text needs a model. Open wb.tune(trace, model).")
        return self.model


def _vocab_size(trace: Trace) -> int:
    if evidence := trace[0].evidence:
        return evidence.vocab_size or len(trace.vocabulary or ())
    return len(trace.logits(0))


def _needs_ids(trace: Trace, model: Model | Remote, prompt: Any) -> bool:
    """Whether `prompt` only spells out the trace's ids, which it may not encode to again."""
    if not has_only_ids(trace) or prompt != Form.of(trace).prompt:
        return False
    return model.mismatch(trace.meta.get("fingerprint")) is None


def _is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
