"""What to generate, and how."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import zip_longest
from typing import Any, Literal

from workbench.caching.lossy.policy import CachePolicy, KeepRule, as_policy
from workbench.errors import WorkbenchError, suggestion, truth, whole_number
from workbench.generation.options import (
    INHERITED,
    PROMPT_OPTIONS,
    banned_phrases,
    negative_values,
    saved_form,
    saved_options,
    schema_of,
    stop_ids,
    stop_strings,
    template_values,
)
from workbench.generation.steering.mix import Mix, contrastive, guidance
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt, PromptLike
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.constraints.grammar import RULES, grammar, with_preambles
from workbench.sampling.constraints.length import min_tokens
from workbench.sampling.constraints.schemas import plain_schema
from workbench.sampling.constraints.thinking import thinking_budget
from workbench.sampling.sampler import Sampler
from workbench.sampling.setting import Setting
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import SETTINGS
from workbench.sampling.token_settings import bias_by_id, check_ids
from workbench.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class Request:
    """One run of a batch. Arguments that are wrong for every model are refused here.

    prompt: a string, a list of messages or a list of token ids. `chat=False` keeps a string plain.
    sampler, seed: without them, the model's own defaults and a fresh seed (also -1), both recorded.
    stop, stop_token_ids: strings in the answer, or tokens, that end the run and are left out of it.
    stop_in_thinking: seek stop strings in thinking and tool calls too.
    min_tokens: no EOS, stop token or stop string ends the run within this many tokens.
    ignore_eos: go on after an EOS token.
    think, think_budget: switch the chat template's thinking, and close it after so many tokens.
    tools: descriptions for the chat template and the parser of tool calls.
    template_options: other variables of the chat template, such as `reasoning_effort`.
    json_schema, regex, choices, gbnf: a grammar for the answer, which starts once thinking ends.
    response_format: OpenAI's way to give a `json_schema`, which it becomes.
    negative_prompt, guidance_scale: steer away from another prompt, by 1.5 unless given.
    amateur, contrast: steer away from a weaker model, by 0.5 unless given.
    mix: your own function of several contexts, from `wb.mix`.
    ban: phrases that the text must not hold. The run goes back to where one began.
    draft: a smaller model with the same tokenizer, or "lookup". It never changes the text.
    cache_policy: a lossy cache, such as "q4".
    record: False keeps no logits, so the trace cannot be explained or replayed.
    """

    prompt: PromptLike
    sampler: Sampler | None = None
    _: KW_ONLY
    max_tokens: int = 256
    min_tokens: int = 0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    stop_in_thinking: bool = False
    ignore_eos: bool = False
    chat: bool | None = None
    think: bool | None = None
    think_budget: int | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    template_options: Mapping[str, Any] | None = None
    json_schema: Any = None
    response_format: Any = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    gbnf: str | None = None
    negative_prompt: PromptLike | None = None
    guidance_scale: float | None = None
    amateur: Model | None = None
    contrast: float | None = None
    mix: Mix | None = None
    ban: str | Sequence[str] = ()
    draft: Model | Literal["lookup"] | None = None
    cache_policy: str | CachePolicy | KeepRule | None = None
    record: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.sampler, Sampler | None):
            raise WorkbenchError(
                f"sampler must be a wb.Sampler, not {self.sampler!r:.60}. Make one with "
                "wb.Sampler(temperature=0.8), or take a preset's .sampler."
            )
        if not (isinstance(self.draft, Model | None) or self.draft == "lookup"):
            raise WorkbenchError(
                f"draft must be a model from wb.load, or 'lookup', not {self.draft!r:.60}."
            )
        self._set("record", truth("record", self.record))
        if self.seed is not None:
            seed = whole_number("seed", self.seed, -1, 2**64 - 1)
            self._set("seed", None if seed < 0 else seed)
        if self.cache_policy is not None:
            self._set("cache_policy", as_policy(self.cache_policy))
        self._check_ending()
        self._check_chat()
        self._check_grammar()
        self._check_steering()

    def _check_ending(self) -> None:
        for name in ("max_tokens", "min_tokens"):
            self._set(name, whole_number(name, getattr(self, name)))
        if self.min_tokens > self.max_tokens:
            raise WorkbenchError(
                f"min_tokens={self.min_tokens} is past max_tokens={self.max_tokens}. "
                "Raise max_tokens."
            )
        for name in ("stop_in_thinking", "ignore_eos"):
            self._set(name, truth(name, getattr(self, name)))
        self._set("stop", stop_strings(self.stop))
        self._set("stop_token_ids", stop_ids(self.stop_token_ids))

    def _check_chat(self) -> None:
        for name in ("chat", "think"):
            if (value := getattr(self, name)) is not None:
                self._set(name, truth(name, value))
        if self.tools is not None and not isinstance(self.tools, list | tuple):
            raise WorkbenchError(f"tools must be a list of descriptions, not {self.tools!r:.60}.")
        if self.think_budget is not None:
            self._set("think_budget", whole_number("think_budget", self.think_budget))
        if self.template_options is not None:
            values = template_values(self.template_options)
            if "enable_thinking" in values:  # The grammar and the default sampler follow `think`.
                think = truth("enable_thinking", values.pop("enable_thinking"))
                if self.think not in (None, think):
                    raise WorkbenchError("think and enable_thinking disagree. Give only think.")
                self._set("think", think)
            self._set("template_options", values or None)

    def _check_grammar(self) -> None:
        if self.response_format is not None:
            if self.json_schema is not None:
                raise WorkbenchError("Give json_schema or response_format, not both.")
            self._set("json_schema", schema_of(self.response_format))
            self._set("response_format", None)
        if isinstance(self.json_schema, type):  # A trace or a store keeps its schema.
            self._set("json_schema", plain_schema(self.json_schema))
        if isinstance(self.choices, Iterable) and not isinstance(self.choices, str):
            self._set("choices", list(self.choices))
        if self._grammar:
            grammar(**self._grammar)
            if self.ignore_eos:
                raise WorkbenchError("Nothing can follow a grammar's EOS. Leave ignore_eos out.")

    def _check_steering(self) -> None:
        self._set("ban", banned_phrases(self.ban))
        for name, kind, maker in (("amateur", Model, "wb.load"), ("mix", Mix, "@wb.mix")):
            if not isinstance(given := getattr(self, name), kind | None):
                raise WorkbenchError(
                    f"{name} must come from {maker}, not {given!r:.60}. A saved trace or store "
                    f"holds only its name, so pass {name}= again."
                )
        if self.negative_prompt is not None:
            self._set("negative_prompt", negative_values(self.negative_prompt))
        for name, of, usual in (
            ("guidance_scale", "negative_prompt", 1.5),
            ("contrast", "amateur", 0.5),
        ):
            if (value := getattr(self, name)) is not None:
                self._set(name, Setting(usual, -1e6, 1e6, name=name).check(value))
            elif getattr(self, of) is not None:
                self._set(name, usual)
        if self.amateur is None and self.contrast is not None:
            raise WorkbenchError("contrast needs a weaker model to contrast with. Pass amateur=.")
        if sum(each is not None for each in (self.guidance_scale, self.amateur, self.mix)) > 1:
            raise WorkbenchError(
                "Give one of guidance, amateur and mix. To combine them, write one wb.mix."
            )

    @classmethod
    def of(cls, trace: Trace, **changes: Any) -> Request:
        """The request that makes `trace` again from its prompt's ids, but for `changes`."""
        meta = trace.meta
        options = saved_options(meta) | trace.unsaved
        options |= {"prompt": trace.prompt_tokens, "sampler": trace.sampler, "seed": trace.seed}
        options |= {"record": trace.record}
        options |= {"draft": "lookup" if meta.get("draft") == "lookup" else None}
        if "cache_policy" not in changes and (name := meta.get("policy")):
            try:
                options["cache_policy"] = trace.policy or as_policy(name)
            except WorkbenchError:
                raise WorkbenchError(
                    f"This trace ran under your own cache rule, {name}, and a saved trace holds "
                    "no code. Pass that policy as cache_policy=."
                ) from None
        return cls(**options | changes)

    def described(self, model: Model, prompt: Prompt) -> dict[str, Any]:
        """What a trace's `meta` needs, beside its sampler and seed, for `of` and for branching."""
        draft, policy = self.draft, self.policy
        return {
            "model": model.name,
            "revision": model.revision,
            "fingerprint": model.fingerprint,
            **saved_form({name: getattr(self, name) for name in INHERITED}),
            "ban": list(self.ban),
            "stop": list(self.stop),
            "stop_token_ids": list(self.stop_token_ids),
            "in_thinking": prompt.in_thinking,
            "in_answer": prompt.in_answer,
            "draft": draft.name if isinstance(draft, Model) else draft,
            "policy": policy and policy.name,
        }

    @property
    def options(self) -> dict[str, Any]:
        """Everything but the prompt and the sampler, as keywords of `generate`."""
        return {field.name: getattr(self, field.name) for field in fields(self)[2:]}

    @property
    def prompt_options(self) -> dict[str, Any]:
        """The keywords of `Model.encode`."""
        return {name: getattr(self, name) for name in PROMPT_OPTIONS}

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def _grammar(self) -> dict[str, Any]:
        return {name: given for name in RULES if (given := getattr(self, name)) is not None}

    @property
    def policy(self) -> CachePolicy | None:
        """The lossy cache asked for, if any."""
        return None if self.cache_policy is None else as_policy(self.cache_policy)

    def mix_for(self, prompt: Prompt) -> Mix | None:
        """The mix that will run. As in transformers, the last token stands for no prompt."""
        if self.amateur is not None and self.contrast is not None:
            return contrastive(self.amateur, self.contrast)
        if self.guidance_scale is not None and self.guidance_scale != 1:
            return guidance(self.negative_prompt or prompt.tokens[-1:], self.guidance_scale)
        return self.mix

    def other_prompts(
        self, model: Model, prompt: Prompt
    ) -> tuple[tuple[Model, Sequence[int]], ...]:
        """The model and the prompt's tokens of each further context that the mix reads."""
        mix, others = self.mix_for(prompt), []
        for name, source in mix.sources.items() if mix else ():
            check_same_tokens(model, other := source.model or model, name)
            given = prompt.tokens if source.prompt is None else source.prompt
            try:
                others.append((other, tuple(other.encode(given, **self.prompt_options).tokens)))
            except WorkbenchError as error:
                raise WorkbenchError(f"The context {name!r}: {error}") from None
        return tuple(others)

    def sampler_for(self, model: Model, prompt: Prompt, inherited: bool = False) -> Sampler:
        """The chain that will run: the thinking budget, the grammar, `min_tokens`, the sampler.

        If the sampler is `inherited` from a trace, its budget and grammar stay as they were.
        """
        sampler = self.sampler or Sampler.for_model(model, think=self.think)
        sampler = self._with_min_tokens(_with_bias_split(sampler, model), model)
        kept = {s.name for s in sampler.stages if inherited and isinstance(s, Constraint)}
        for stage in self._rules(model, prompt):
            if stage not in sampler.stages and stage.name not in kept:
                sampler = sampler.with_stage(stage)
        return sampler

    def _with_min_tokens(self, sampler: Sampler, model: Model) -> Sampler:
        check_ids("stop_token_ids", self.stop_token_ids, model.vocab_size)
        stage = min_tokens(self.min_tokens, [*model.eos_ids, *self.stop_token_ids])
        wanted = [stage] if self.min_tokens else []
        rules = [s for s in sampler.stages if isinstance(s, Constraint)]
        if [s for s in rules if s.name == stage.name] == wanted:
            return sampler
        if not rules:
            return sampler.with_stage(stage)
        # It goes after a grammar, which may leave nothing but EOS.
        others = [s for s in sampler.stages if not isinstance(s, Constraint)]
        return sampler.with_stages([*(s for s in rules if s.name != stage.name), *wanted, *others])

    def _rules(self, model: Model, prompt: Prompt) -> Iterable[Stage]:
        chat, may_think = model.chat_format, not prompt.in_answer
        if self._grammar:
            if model.vocabulary is None:
                raise WorkbenchError("A grammar needs text. Pass a tokenizer to wb.Model.")
            preambles = chat.preambles(prompt.in_thinking, self.think) if may_think else []
            may_think = bool(preambles)
            yield with_preambles(grammar(**self._grammar), preambles)
        if self.think_budget is not None:
            if not chat.think_start:
                raise WorkbenchError(f"{model.name} does not think. Leave think_budget out.")
            if may_think:
                markers = chat.think_start, chat.think_end
                yield thinking_budget(
                    self.think_budget, *markers, prompt.in_thinking, leading=not chat.channels
                )


def _with_bias_split(sampler: Sampler, model: Model) -> Sampler:
    """`sampler` with ids for biased texts of several tokens: a saved trace has no tokenizer."""
    for control in sampler.controls:
        if control.setting.name == "logit_bias" and (vocabulary := model.vocabulary):
            bias = control.value
            if any(isinstance(key, str) and not vocabulary.ids_of(key) for key in bias):
                sampler = sampler.replace(**{control.key: bias_by_id(bias, vocabulary)})
    return sampler


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, if each is one of a `Request`."""
    names = [field.name for field in fields(Request)[1:]]
    for name in options:
        if name in SETTINGS:
            raise WorkbenchError(f"{name} is a sampler's setting. Pass wb.Sampler({name}=...).")
        if name not in names:
            raise WorkbenchError(f"Unknown option {name!r}. {suggestion(name, names)}")
    return options


def token_difference(first: Model, second: Model) -> str | None:
    """How two models' token ids differ in meaning, if they do. Padding means nothing."""
    ours, theirs = first.vocabulary, second.vocabulary
    if ours is None or theirs is None:
        sizes = first.vocab_size, second.vocab_size
        return None if sizes[0] == sizes[1] else "they have {:,} and {:,} tokens".format(*sizes)
    if ours.pieces != theirs.pieces:
        for token, (a, b) in enumerate(zip_longest(ours.pieces, theirs.pieces, fillvalue=b"")):
            if a != b:
                return f"token {token} is {a!r} in one and {b!r} in the other"
    return None


def check_same_tokens(model: Model, other: Model, role: str) -> None:
    """Refuse a draft or a second model whose token ids mean something else."""
    if not (difference := token_difference(other, model)):
        return
    or_lookup = ", or draft='lookup'" if role == "draft" else ""
    raise WorkbenchError(
        f"The {role} {other.name} and {model.name} have different tokenizers: {difference}. "
        f"Use a smaller model of the same family{or_lookup}."
    )
