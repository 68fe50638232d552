"""What a sweep runs: its prompts, its variants, and the axes along which those differ."""

import hashlib
import json
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from workbench.caching.lossy.policy import CachePolicy, as_policy
from workbench.errors import WorkbenchError
from workbench.experiments.analysis.scoring import is_built_in
from workbench.experiments.analysis.tables import listed, tidy
from workbench.generation.request import Request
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

    `id` is the sampler's id and the policy's, joined by a hyphen. Each is a hash of a description,
    or random where there is code of the user's, which a store knows by behaviour (`own_code.py`).
    """

    id: str
    sampler: Sampler
    policy: CachePolicy | None
    name: str | None = None
    probe: Effects = field(default_factory=dict)
    model: str | None = None  # The model's label in a sweep of several. It adds a part to the id.

    @property
    def halves(self) -> list[str]:
        """The sampler's id and the policy's."""
        return self.id.split("-")[:2]

    @cached_property
    def description(self) -> tuple[str, str]:
        """All that decides a run but the user's code, for the sampler and for the policy."""
        saved = self.sampler.to_json()
        decisive = {name: saved[name] for name in saved.keys() - {"sources", "left_out"}}
        return json.dumps(decisive, sort_keys=True), self.policy_name

    @cached_property
    def own_stages(self) -> list[Stage]:
        return [s for s in self.sampler.order or () if isinstance(s, Stage) and not built_in(s)]

    @property
    def own_code(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The addresses of the user's functions and options, in the sampler and in the policy."""
        used = [(s.function, s.init, s.accept, *s.options.values()) for s in self.own_stages]
        rule = [self.policy.keep] if self.policy and self.policy.keep else []
        return tuple(id(each) for stage in used for each in stage), tuple(map(id, rule))

    @property
    def own_code_names(self) -> str:
        rule = [self.policy_name] if self.own_code[1] else []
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
        marks = numbers([(v.model, v.policy_name) for v in self.variants], policies)
        settings = [
            {"model": v.model} | _settings(v) | {"cache_policy": v.policy_name + mark}
            for v, mark in zip(self.variants, marks, strict=True)
        ]
        names = dict.fromkeys(name for each in settings for name in each)
        varied = [name for name in names if len({each.get(name) for each in settings}) > 1]
        # The slowest to change comes first, as in the grid that made them.
        varied.sort(
            key=lambda name: [s.get(name) == settings[0].get(name) for s in settings], reverse=True
        )
        rows = [{name: each.get(name) for name in varied} for each in settings]
        places = [tuple(v for k, v in row.items() if k != "cache_policy") for row in rows]
        if any(variant.name for variant in self.variants) or any(numbers(places, samplers)):
            labels = [variant.name or _chain(variant.sampler) for variant in self.variants]
            marks = numbers(list(zip(labels, places, strict=True)), samplers)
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

    def request(self, prompt: Any, variant: Variant, seed: int, **changes: Any) -> Request:
        """The call to `wb.generate` that one run stands for."""
        options = {"seed": seed, "cache_policy": variant.policy, "record": False, **self.options}
        return Request(prompt, variant.sampler, **options | changes)


def digest(value: object) -> str:
    """Sixteen hex digits of a plain value. Stores name their prompts by these."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def is_reserved(name: str) -> bool:
    """Whether frames and tables already use this name."""
    return name in _COLUMNS or is_built_in(name)


def numbers(labels: Sequence[Hashable], ids: Sequence[Hashable]) -> list[str]:
    """A suffix for each label: " #1", " #2" and so on where different ids share it, else none."""
    rivals: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    entries = list(zip(labels, ids, strict=True))
    for label, key in entries:
        rivals[label].setdefault(key, len(rivals[label]) + 1)
    return [f" #{rivals[label][key]}" * (len(rivals[label]) > 1) for label, key in entries]


def variants_of(
    samplers: Sequence[Any] | Mapping[str, Any],
    policies: Sequence[Any],
    fit: Callable[[Sampler], Sampler] = lambda sampler: sampler,
) -> list[Variant]:
    """Each sampler under each policy. `fit` gives the sampler that a server will really run."""
    named: list[tuple[str | None, Any]] = [(None, sampler) for sampler in samplers]
    if isinstance(samplers, Mapping):
        named = [(str(name), sampler) for name, sampler in samplers.items()]
    lossy = [None if p in (None, EXACT) else as_policy(p, own_layers=False) for p in policies]
    call = uuid.uuid4().hex  # The same function may behave differently by the next call.
    variants = []
    for name, sampler in named:
        if not isinstance(sampler, Sampler):
            raise WorkbenchError(
                f"samplers holds {sampler!r:.60}{f' under {name!r}' if name else ''}, which is no "
                "wb.Sampler. For lists of values use wb.grid(temperature=[0.7, 1.0])."
            )
        fitted = fit(sampler)
        for variant in (Variant("", fitted, policy, name) for policy in lossy):
            parts = zip(variant.description, variant.own_code, strict=True)
            halves = (digest((said, code, call) if code else said) for said, code in parts)
            variants.append(replace(variant, id="-".join(halves)))
    return variants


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


def _chain(sampler: Sampler) -> str:
    return " → ".join(stage.name for stage in sampler.stages) or "no stages"
