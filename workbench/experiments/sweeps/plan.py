"""What a sweep runs: its prompts, its variants, and the axes along which those differ."""

import hashlib
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from workbench.caching.lossy.policy import CachePolicy, as_policy
from workbench.errors import WorkbenchError
from workbench.experiments.analysis.scoring import is_built_in
from workbench.experiments.analysis.tables import listed, tidy
from workbench.experiments.arguments import several
from workbench.generation.options import PROMPT_OPTIONS
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import built_in

Effects = Mapping[str, Sequence[float]]  # By text, what the stages did at each step.

EXACT = "exact"
_COLUMNS = {"row", "prompt", "prompt_index", "seed", "text", "answer", "tokens", "finish_reason"}
_COLUMNS |= {"error", "runs", "failed", "sampler", "final_answer"}


@dataclass(frozen=True, eq=False)
class Variant:
    """A sampler under a cache policy.

    `id` joins a half for each with a hyphen. A half is a hash of its description, or random if it
    has the user's code. A store knows that code by its behaviour: see `own_code.py`.
    """

    id: str
    sampler: Sampler
    policy: CachePolicy | None
    name: str | None = None
    probe: Effects = field(default_factory=dict)
    model: str | None = None  # Its label where there are several, which also lengthen the id.

    @property
    def halves(self) -> list[str]:
        return self.id.split("-")[:2]

    @cached_property
    def description(self) -> tuple[str, str]:
        """All that decides a run but the user's code, for the sampler and for the policy."""
        saved = self.sampler.to_json()
        decisive = {name: saved[name] for name in saved.keys() - {"sources", "left_out"}}
        return json.dumps(decisive, sort_keys=True), self.policy_name

    @cached_property
    def own_stages(self) -> list[Stage]:
        stages = [entry for entry in self.sampler.order or () if isinstance(entry, Stage)]
        return [s for s in stages if not built_in(s)]

    @property
    def own_code(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The addresses of the user's functions and options, in the sampler and in the policy."""
        used = [each for s in self.own_stages for each in (*_code(s), *s.options.values())]
        rule = [self.policy.keep] if self.policy and self.policy.keep else []
        return tuple(map(id, used)), tuple(map(id, rule))

    @property
    def has_own_code(self) -> list[bool]:
        return list(map(bool, self.own_code))

    @property
    def own_code_names(self) -> str:
        rule = [self.policy_name] * self.has_own_code[1]
        return listed([*(stage.name for stage in self.own_stages), *rule])

    @property
    def policy_name(self) -> str:
        """Without the random tag of a rule that has no label."""
        return re.sub(r"#[0-9a-f]{8}\b", "", self.policy.name) if self.policy else EXACT

    @property
    def runnable(self) -> bool:
        """False if it came from a store and had code of the user's, which a store never holds."""
        return self.sampler.runnable and not (self.policy and self.policy.keep is _unsaved_rule)

    def to_json(self) -> dict[str, Any]:
        """A description in plain values, without the id."""
        policy = self.policy and vars(self.policy) | {"keep": self.policy.keep is not None}
        saved = {"name": self.name, "sampler": self.sampler.to_json(), "cache_policy": policy}
        return saved | ({"probe": self.probe} if self.probe else {})

    @classmethod
    def from_json(cls, variant_id: str, saved: Mapping[str, Any]) -> "Variant":
        """The inverse of `to_json`."""
        if variant_id.count("-") != 1:
            raise KeyError(variant_id)
        if policy := saved["cache_policy"]:
            policy = CachePolicy(**policy | {"keep": _unsaved_rule if policy["keep"] else None})
        sampler, probe = Sampler.from_json(saved["sampler"]), dict(saved.get("probe", {}))
        return cls(variant_id, sampler, policy, saved["name"], probe)


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a sweep but its runs. `prompts` are keyed by a hash of their tokens."""

    model: Mapping[str, Any]  # Name, revision and fingerprint.
    options: Mapping[str, Any]  # The arguments of `Request` that all runs share.
    prompts: Mapping[str, Any]
    variants: Sequence[Variant]
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By prompt id.

    @cached_property
    def prompt_index(self) -> dict[str, int]:
        return {prompt_id: index for index, prompt_id in enumerate(self.prompts)}

    @cached_property
    def values(self) -> dict[Variant, dict[str, Any]]:
        """Each variant's place on the axes: what differs between variants, and tells them apart."""
        samplers, policies = zip(*(variant.halves for variant in self.variants), strict=True)
        policy_names = {p: v.policy_name for p, v in zip(policies, self.variants, strict=True)}
        lossy = [policy_names[policy] for policy in policies]
        models = [variant.model for variant in self.variants]
        settings = [
            {"model": variant.model} | _settings(variant) | {"cache_policy": name + mark}
            for variant, name, mark in zip(
                self.variants, lossy, _marks(lossy, policies, models), strict=True
            )
        ]
        names = dict.fromkeys(name for each in settings for name in each)
        varied = [name for name in names if len({each.get(name) for each in settings}) > 1]
        # The slowest to change comes first, as in the grid that made them.
        varied.sort(
            key=lambda name: [s.get(name) == settings[0].get(name) for s in settings], reverse=True
        )
        rows = [{name: each.get(name) for name in varied} for each in settings]
        places = [tuple(v for k, v in row.items() if k != "cache_policy") for row in rows]
        if any(variant.name for variant in self.variants) or any(_marks(places, samplers, models)):
            labels = _labels(self.variants)
            marks = _marks(list(zip(labels, places, strict=True)), samplers, models)
            rows = [
                {"sampler": label + mark} | row
                for label, mark, row in zip(labels, marks, rows, strict=True)
            ]
        return dict(zip(self.variants, rows, strict=True))

    @property
    def axes(self) -> list[str]:
        return list(self.values[self.variants[0]])

    @cached_property
    def prompt_axes(self) -> dict[str, str]:
        """The prompts' own columns, by their name in tables: `prompt_length` for `length`."""
        own = {name: None for each in self.columns.values() for name in each if name != "expected"}
        taken = {*self.axes, "accuracy", "unanswered", "cache_bytes"}
        return {f"prompt_{n}" if is_reserved(n) or n in taken else n: n for n in own}

    def request(self, prompt: Any, variant: Variant, seed: int, record: bool) -> Request:
        """The call to `wb.generate` that one run stands for."""
        return Request(
            prompt,
            variant.sampler,
            seed=seed,
            cache_policy=variant.policy,
            record=record,
            **self.options,
        )


def digest(value: object) -> str:
    """Sixteen hex digits of a plain value. Stores name their prompts by these."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def is_reserved(name: str) -> bool:
    """Whether frames and tables already use this name."""
    return name in _COLUMNS or is_built_in(name)


def identity_of(model: Model | Remote) -> dict[str, Any]:
    """What a store records of its model."""
    return {
        "name": model.name,
        "revision": model.revision,
        "fingerprint": model.fingerprint,
        "eos_ids": list(model.eos_ids),
        "max_positions": model.max_positions,
    }


def encode(model: Model | Remote, prompt: Any, options: Mapping[str, Any]) -> tuple[str, Prompt]:
    """A prompt's id and tokens. Two spellings of the same tokens are one prompt."""
    if isinstance(model, Remote):  # It has the tokenizer, so the prompt is known only as given.
        sent = model.prompt_of(Request(prompt, chat=options["chat"]))
        return digest(repr(sent)), Prompt([token for token in sent if isinstance(token, int)])
    encoded = model.encode(prompt, **{name: options.get(name) for name in PROMPT_OPTIONS})
    return digest(repr(encoded.tokens)), encoded


def plain_prompt(prompt: Any, encoded: Prompt) -> Any:
    """A copy of the prompt in plain values, which later changes to the original cannot reach."""
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
        return deepcopy([dict(message) for message in prompt])
    return encoded.tokens


def variants_of(
    samplers: Any, policies: Any, fit: Callable[[Sampler], Sampler] | None = None
) -> list[Variant]:
    """Each of a list of samplers, or of a mapping from names to samplers, under each policy."""
    if isinstance(samplers, Mapping):
        named = [(str(name), sampler) for name, sampler in samplers.items()]
    else:
        named = [(None, sampler) for sampler in several("samplers", samplers)]  # type: ignore[misc]
    for name, sampler in named or [("", samplers)]:
        if not isinstance(sampler, Sampler):
            raise WorkbenchError(
                f"samplers holds {sampler!r:.60}{f' under {name!r}' if name else ''}, which is no "
                "wb.Sampler. For lists of values use wb.grid(temperature=[0.7, 1.0])."
            )
    if fit:  # A server's variants are the samplers that it will run.
        named = [(name, fit(sampler)) for name, sampler in named]
    lossy = [
        None if p in (None, EXACT) else as_policy(p, own_layers=False)
        for p in several("cache_policy", policies)
    ]
    call = uuid.uuid4().hex  # The same function may behave differently by the next call.

    def identified(variant: Variant) -> Variant:
        parts = zip(variant.description, variant.own_code, strict=True)
        halves = (digest((said, code, call) if code else said) for said, code in parts)
        return replace(variant, id="-".join(halves))

    return [identified(Variant("", sampler, p, name)) for name, sampler in named for p in lossy]


def _code(stage: Stage) -> tuple[object, ...]:
    return stage.function, stage.init, stage.accept


def _unsaved_rule(_: object) -> Any:
    raise WorkbenchError("This cache policy had a rule of your own, and a store holds no code.")


def _settings(variant: Variant) -> dict[str, Any]:
    taken = ("engine", "cache_policy", variant.model and "model")
    settings = {
        f"{name}_setting" if is_reserved(name) or name in taken else name: (
            tidy(value) if isinstance(value, int | float | str) else repr(value)
        )
        for name, value in variant.sampler.settings.items()
    }
    return {"engine": variant.sampler.engine, **settings}


def _marks(
    words: Sequence[Hashable], ids: Sequence[str], models: Sequence[str | None]
) -> list[str]:
    """A number for each entry whose words also describe something else, such as other code."""
    rivals: dict[Hashable, dict[str, int]] = defaultdict(dict)
    entries = list(zip(zip(models, words, strict=True), ids, strict=True))
    for said, meant in entries:
        rivals[said].setdefault(meant, len(rivals[said]) + 1)
    return [f" #{rivals[said][meant]}" * (len(rivals[said]) > 1) for said, meant in entries]


def _labels(variants: Sequence[Variant]) -> list[str]:
    chains = (" → ".join(stage.name for stage in v.sampler.stages) or "no stages" for v in variants)
    return [variant.name or chain for variant, chain in zip(variants, chains, strict=True)]
