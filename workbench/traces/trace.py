"""A run, kept so that any of its tokens can be explained later without the model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from workbench.atomic import PathLike
from workbench.display import Shown, show
from workbench.errors import WorkbenchError, whole_number
from workbench.sampling.constraints.grammar import grammar_broken, satisfies
from workbench.sampling.draw import Draw, State
from workbench.sampling.partial.served import SeenVocabulary, Served
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.sampler import Sampler
from workbench.traces import table
from workbench.traces.distance import total_variation
from workbench.traces.records import Mixed, Record, TakenBack, checksum_of
from workbench.traces.replay import Replay, step_index
from workbench.traces.step import Step
from workbench.traces.storage import logit_storage
from workbench.traces.summary import odds_of, surprise_of
from workbench.traces.trace_data import Player, TraceData
from workbench.traces.trace_file import write_trace
from workbench.traces.transcript import Event, Transcript

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Trace(TraceData, Shown):
    """The tokens of a run, and for each the logits, sampler and seed that chose it.

    `trace[i]` is a `Step`. `meta` holds the model, its revision, the request and `versions`.
    `finish_reason` is None while running, then "eos", "stop", "grammar", "max_tokens",
    "context_limit", "scored", "cancelled", "interrupted" or "error" (see `error`). One thread may
    read a trace while another adds to it.

    A `partial` trace has only leading tokens in place of logits, as from a server.
    Logits go to disk once the traces of this process hold `memory_budget` bytes of them.
    """

    def append(
        self,
        logits: np.ndarray,
        draw: Draw,
        token: int,
        seconds: float,
        origin: str = "sampled",
        mixed: tuple[Mixed, ...] = (),
        taken_back: tuple[TakenBack, ...] = (),
    ) -> None:
        """Add the step at which `sampler` made `draw` from `logits`, and `token` was written."""
        if origin == "forced" and grammar_broken(draw.accept(token).memories):
            raise WorkbenchError(
                f"The grammar forbids {self.label(token)!r} at step {len(self)}. "
                "Choose a token that it allows."
            )
        facts = self.sampler, self.seed, draw.token, len(draw.path[-1])
        record = Record(
            int(token), origin, float(seconds), *facts, mixed=mixed, taken_back=taken_back
        )
        if self.record:
            record.logits = logit_storage.keep(logits, self.memory_budget)
            record.checksum = checksum_of(draw)
            if record.checksum is not None:  # A user's stage may be gone or changed later.
                record.describe(draw)
            elif origin == "given":  # Scoring wants this, and it is cheapest while the row is hot.
                record.surprise = surprise_of(draw.path[0], token)
        else:
            record.odds = odds_of(draw, token)
        self.records.append(record)

    def append_served(
        self, served: Served, seconds: float, origin: str = "sampled", sampler_known: bool = True
    ) -> None:
        """Add a step that a server drew: by `sampler`'s settings, if `sampler_known`."""
        assert isinstance(self.vocabulary, SeenVocabulary)
        token, evidence = self.vocabulary.read(served)
        facts = token, origin, float(seconds), self.sampler, self.seed, token, None
        self.records.append(Record(*facts, evidence=evidence, sampler_known=sampler_known))

    def append_forced(self, parent: "Trace", token: int) -> None:
        """Add the next step of `parent`, a server's trace, with `token` in place of its own."""
        blank: dict[str, Any] = dict.fromkeys(["surprise", "odds", "summary"])
        record = parent.records[len(self)]
        self.records.append(replace(record, token=token, origin="forced", seconds=0.0, **blank))

    def finish(self, reason: str, transcript: Transcript, error: str | None = None) -> None:
        """End the run."""
        self.transcript, self.error, self.finish_reason = transcript, error, reason

    def head(self, steps: int, sampler: Sampler | None = None, seed: int | None = None) -> "Trace":
        """An unfinished trace that shares the first `steps` steps, to go on under `sampler`."""
        kept = self.records[: whole_number("step", steps, 0, len(self))]
        sampler, seed = sampler or self.sampler, self.seed if seed is None else seed
        options = self.vocabulary, self.meta, self.record, self.memory_budget
        head = Trace(self.prompt_tokens, sampler, seed, *options)
        head.records.extend(kept)
        return head

    def state(self) -> State:
        """The sampler's exact state after the last token."""
        state = Player(self, self.sampler).state(len(self))
        if any(isinstance(memory, Unknown) for memory in state.memories):
            raise WorkbenchError(
                f"The state of {self.sampler!r} depends on logits that this trace did not keep. "
                "Go on from a trace saved without top=, or with a sampler that has no memory."
            )
        if grammar_broken(state.memories):
            raise WorkbenchError(
                f"The text so far, ending {self.text[-40:]!r}, does not fit the grammar. "
                "Go on from an earlier step, or without the grammar."
            )
        return state

    @property
    def text(self) -> str:
        """All that was generated, up to a stop string or final EOS. Empty without a tokenizer."""
        if self.transcript:
            return self.transcript.text
        if self.vocabulary is None:
            return ""
        tokens = self.tokens
        ended = tokens and tokens[-1] in self.vocabulary.eos
        return self.vocabulary.decode(tokens[:-1] if ended else tokens)

    @property
    def events(self) -> tuple[Event, ...]:
        """The text in order as answer, thinking and tool calls. Empty until the run ends."""
        return self.transcript.events if self.transcript else ()

    @property
    def answer(self) -> str:
        """The text outside thinking and tool calls, once the run has ended."""
        return "".join(event.text for event in self.events if event.kind == "text")

    @property
    def thinking(self) -> str:
        """The text inside thinking blocks, once the run has ended."""
        return "".join(event.text for event in self.events if event.kind == "thinking")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each call's `name` and `arguments`, once the run has ended."""
        return [event.call for event in self.events if event.call]

    @property
    def cut_short(self) -> bool:
        """Whether the run was ended in its thinking or a tool call, or short of its grammar."""
        if self.transcript and self.finish_reason not in ("eos", "grammar", "scored"):
            thought = self.meta.get("in_thinking") or "thinking" in self.transcript.segments
            in_call = bool(self.events and self.events[-1].error)
            if in_call or (thought and not self.answer.strip() and not self.tool_calls):
                return True
        return self.finish_reason is not None and not satisfies(self.sampler.stages, self.text)

    @property
    def impossible(self) -> list[int]:
        """The steps whose forced, given or served token the sampler could never produce."""
        others = (step for step in self if step.served or step.token != step.drawn)
        return [step.index for step in others if step.final_prob == 0]

    @property
    def taken_back(self) -> list[TakenBack]:
        """Each attempt that ran into a banned phrase, by the step from which it was withdrawn."""
        return [attempt for record in self.records for attempt in record.taken_back]

    @property
    def partial(self) -> bool:
        """Whether any step holds only its leading tokens."""
        return any(record.evidence for record in self.records)

    @property
    def sampler_known(self) -> bool:
        """False if a server did not say how it sampled, so that `sampler` means nothing."""
        return all(record.sampler_known for record in self.records[-1:])

    def logits(self, step: int) -> np.ndarray:
        """A copy of the float32 logits that the sampler saw: the model's own, unless steered."""
        return self[step].logits.copy()

    def column(self, name: str) -> np.ndarray:
        """One column of `to_frame`, without pandas."""
        return table.column(self[:], name)

    def to_frame(self) -> "pd.DataFrame":
        """A row per token, with each stage's survivors and mass removed."""
        return table.frame(self[:])

    def replay(self, sampler: Sampler, *, constraints: bool = True) -> "Replay[Trace]":
        """What `sampler` would do here, under the run's grammar unless `constraints` is False."""
        return Replay(self, sampler, constraints)

    def distance(self, first: Sampler, second: Sampler) -> np.ndarray:
        """The total variation between two samplers' distributions at each step of this text.

        It is NaN where partial evidence does not settle it.
        """
        pairs = zip(self.replay(first), self.replay(second), strict=False)
        return np.array([total_variation(a.draw, b.draw) for a, b in pairs])

    def save(self, path: PathLike, top: int | None = None) -> None:
        """Write one file for `wb.load_trace`. With `top`, each step keeps only that many leading
        tokens and the mass of the rest, and the file is hundreds of times smaller."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            raise WorkbenchError(
                f"save writes a trace file, not a web page, so {path} would not open in a browser. "
                "Use trace.to_html(path) for a page, or save as .safetensors."
            )
        write_trace(self, path, None if top is None else whole_number("top", top, 1))

    def plot(self) -> "Figure":
        """Entropy, surprise and survivors by step."""
        return show(self, "plot")

    @overload
    def __getitem__(self, index: int) -> "Step[Trace]": ...
    @overload
    def __getitem__(self, index: slice) -> "list[Step[Trace]]": ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        if isinstance(index, slice):
            return [Step(self, step) for step in range(len(self))[index]]
        return Step(self, step_index(index, len(self)))

    def __iter__(self) -> Iterator[Step]:
        return iter(self[:])

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 200 else f"{self.text[:200]}…"
        status = f"{self.finish_reason or 'running'}{', cut short' if self.cut_short else ''}"
        status += f", {self.error}" if self.error else ""
        return f"<Trace of {len(self):,} tokens ({status}): {text!r}>"
