"""Lossy cache policies: what each one stores, what it keeps, and its name."""

import math
import re
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlx_lm.models.cache import KVCache

from workbench.caching.kinds import leaves, nested_like
from workbench.caching.lossy import rules
from workbench.caching.lossy.codecs import WIDTHS, Width
from workbench.caching.lossy.layer import LossyKVCache
from workbench.caching.lossy.rules import KeepRule
from workbench.caching.lossy.scored import ScoredKVCache
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.models.model import Model

OBSERVED = 32  # The last queries of a prompt whose attention a rule is given, as in SnapKV.

# The terms that give a count, and their fields. The first four are the built-in rules' budgets.
_BUDGETS = {"keynorm": "key_norm", "snapkv": "snapkv", "h2o": "h2o", "tova": "tova"}
_COUNTS = _BUDGETS | {"observe": "observe", "window": "window", "sinks": "sinks"}
_TERM = re.compile(
    r"(?:k(?P<keys>\d|fp8))?(?:v(?P<values>\d|fp8))?|(?P<chunked>chunked)|"
    + "|".join(rf"{term}(?P<{field}>\d{{1,9}})" for term, field in _COUNTS.items())
)
_EXAMPLES = "'q8', 'fp8', 'k8v4', 'window256+sinks4', 'snapkv128', 'h2o128' or 'q8+window256'"


@dataclass(frozen=True, kw_only=True, repr=False)
class CachePolicy:
    """What a lossy cache gives up. It applies to a model's full-attention layers.

    keys, values: bits per number (8, 6, 5, 4, 3 or 2), "fp8", or None to store them unchanged.
    window, sinks: keep the last `window` tokens and the first `sinks`.
    key_norm: keep this many tokens in each head, dropping the one with the longest key.
    snapkv, h2o, tova: keep this many in each head, chosen by attention as in those papers.
    keep: your own rule, from a `Held` to booleans that say which of its tokens stay.
        Beside any rule, `window` and `sinks` name tokens that are never dropped.
    after: gives `keep` the attention, and runs it after every "step" or once after the "prompt".
    observe: how many of the prompt's last queries count, for `snapkv` or after the "prompt".
    label: the identity of `keep` in prefix caches and saved contexts. Without one, the policy
        shares nothing with any other, since two functions cannot be compared.
    chunked: let a quantized cache read in chunks even where that rounds unlike single steps.
    """

    keys: Width = None
    values: Width = None
    window: int = 0
    sinks: int = 0
    key_norm: int | None = None
    snapkv: int | None = None
    h2o: int | None = None
    tova: int | None = None
    keep: KeepRule | None = None
    after: str | None = None
    observe: int | None = None
    label: str = ""
    chunked: bool = False

    def __post_init__(self) -> None:
        for what, width in (("keys", self.keys), ("values", self.values)):
            if width is not None and (type(width) not in (int, str) or width not in WIDTHS):
                raise WorkbenchError(f"Cannot store {what} at width {width!r}. Use {WIDTHS}.")
        whole_number("window", self.window), whole_number("sinks", self.sinks)
        self._check_rule()
        if self.sinks and not self.evicts:
            raise WorkbenchError(f"sinks={self.sinks} needs a window or a rule beside it.")
        if not (self.evicts or self.quantizes):
            raise WorkbenchError("This policy gives up nothing. For an exact cache, pass None.")
        if self.chunked and self.by_rule and not self.after_prompt:
            raise WorkbenchError("A rule decides after every token, so it cannot be chunked.")
        if self.label and not self.keep:
            raise WorkbenchError(f"label={self.label!r} names a rule. Pass the rule as keep=.")
        if self.keep and not self.label:
            rule = getattr(self.keep, "__name__", type(self.keep).__name__)
            object.__setattr__(self, "label", f"{rule}#{uuid.uuid4().hex[:8]}")

    def _check_rule(self) -> None:
        given = [name for name in (*_BUDGETS.values(), "keep") if getattr(self, name) is not None]
        if given[1:]:
            raise WorkbenchError(f"A policy has one rule, not {' and '.join(given)}. Choose one.")
        if self.keep is not None and not callable(self.keep):
            raise WorkbenchError(f"keep={self.keep!r} must be a function.")
        if self.after is not None:
            one_of("after", self.after, ("step", "prompt"))
            if not self.keep:
                raise WorkbenchError(f"after={self.after!r} needs a rule. Pass the rule as keep=.")
        if self.snapkv is not None or self.after == "prompt":
            observed = OBSERVED if self.observe is None else self.observe
            object.__setattr__(self, "observe", whole_number("observe", observed, 1))
        elif self.observe is not None:
            raise WorkbenchError(f"observe={self.observe} needs snapkv or after='prompt'.")
        for name in set(given) - {"keep"}:
            budget = whole_number(name, getattr(self, name), 1)
            recent = max(self.window, self.observe or 0, budget // 2 if self.h2o else 0)
            least = self.sinks + recent + (name == "key_norm")
            whole_number(f"{name}, which counts sinks and the last {recent} tokens,", budget, least)

    @property
    def quantizes(self) -> bool:
        return bool(self.keys or self.values)

    @property
    def by_rule(self) -> bool:
        """Whether what is kept can depend on the keys, and so differ between heads."""
        return bool(self.keep or self.budget)

    @property
    def budget(self) -> int | None:
        """The tokens that a built-in rule leaves in each head."""
        return self.key_norm or self.snapkv or self.h2o or self.tova

    @property
    def rule(self) -> KeepRule:
        """The built-in rule."""
        if self.snapkv:
            return partial(rules.snapkv, budget=self.snapkv, observed=self.observe or OBSERVED)
        rule = rules.h2o if self.h2o else rules.tova if self.tova else rules.key_norm
        return partial(rule, budget=self.budget or 0)

    @property
    def evicts_in_pass(self) -> bool:
        """Whether its rule runs before the newest token attends."""
        return bool(self.key_norm or (self.keep and not self.after))

    @property
    def after_step(self) -> bool:
        """Whether its rule is given the attention after every token."""
        return bool(self.h2o or self.tova or self.after == "step")

    @property
    def after_prompt(self) -> bool:
        """Whether its rule is given the attention once, at the end of the prompt."""
        return self.observe is not None

    @property
    def reading(self) -> "CachePolicy | None":
        """The policy under which a prompt is read. None is the exact cache."""
        if not self.after_prompt:
            return self
        if not self.quantizes:
            return None
        return CachePolicy(keys=self.keys, values=self.values, chunked=self.chunked)

    @property
    def evicts(self) -> bool:
        return bool(self.window or self.by_rule)

    @property
    def capacity(self) -> float:
        """The most tokens that a head holds: infinite without eviction, NaN where that varies."""
        if self.keep or self.after_prompt:
            return math.nan
        return self.budget or self.window + self.sinks or math.inf

    @property
    def name(self) -> str:
        """The policy's identity. Unless it has a rule of yours, `as_policy` reads it back."""
        if self.keys == self.values:
            widths = f"q{self.keys}" if isinstance(self.keys, int) else self.keys
        else:
            widths = "".join(f"{c}{w}" for c, w in (("k", self.keys), ("v", self.values)) if w)
        counts = {term: getattr(self, field) for term, field in _COUNTS.items()}
        if self.observe == OBSERVED:
            del counts["observe"]
        terms = [
            widths,
            self.label and f"keep({self.label})",
            self.after and f"after_{self.after}",
            *(f"{term}{count}" for term, count in counts.items() if count),
            "chunked" if self.chunked and self.quantizes else "",
        ]
        return "+".join(term for term in terms if term)

    def __hash__(self) -> int:
        return hash(self.name)  # A rule need not be hashable.

    def __repr__(self) -> str:
        return f"<CachePolicy {self.name}>"

    def make_cache(self, model: Model) -> list[Any]:
        """The model's cache, with each full-attention layer under this policy."""
        cache = model.make_cache()
        lossy = ScoredKVCache if self.after_step or self.after_prompt else LossyKVCache
        layers = [
            lossy(self, int(label.partition(".")[0])) if type(layer) is KVCache else layer
            for label, layer in leaves(cache)
        ]
        if not any(isinstance(layer, LossyKVCache) for layer in layers):
            raise WorkbenchError(
                f"The cache policy {self.name!r} applies to full-attention layers, and "
                f"{model.name} has none. Leave the policy out."
            )
        return nested_like(cache, layers)


class _OwnLayers(CachePolicy):
    """A user's object with a `name` and a `make_cache(model)`. It compares and hashes by name."""

    def __init__(self, given: Any) -> None:
        vars(self).update(label=str(given.name), given=given)

    @property
    def name(self) -> str:
        return self.label

    def make_cache(self, model: Model) -> list[Any]:
        return vars(self)["given"].make_cache(model)


PolicyLike = str | CachePolicy | KeepRule


def as_policy(policy: PolicyLike, *, own_layers: bool = True) -> CachePolicy:
    """A policy from itself, from a keep rule, or from terms joined by "+", as "q8+window256".

    `own_layers` also admits an object with a `name` and a `make_cache(model)`.
    """
    if hasattr(policy, "make_cache") and hasattr(policy, "name"):
        known = policy if isinstance(policy, CachePolicy) else _OwnLayers(policy)
        if type(known) is _OwnLayers and not own_layers:
            raise WorkbenchError(
                f"The cache policy {known.name!r} makes its own layers, so what it gives up cannot "
                "be described here. Use it in wb.Context or wb.generate, or pass a wb.CachePolicy."
            )
        return known
    if callable(policy):
        return CachePolicy(keep=policy)
    fields: dict[str, Any] = {}
    for term in str(policy).lower().split("+"):
        found = _read_term(term.strip())
        if not found or found.keys() & fields.keys():
            problem = "repeats a setting" if found else "is unknown"
            raise WorkbenchError(
                f"In the cache policy {policy!r}, {term!r} {problem}. Use a name such as "
                f"{_EXAMPLES}, or a wb.CachePolicy."
            )
        fields |= found
    return CachePolicy(**fields)


def reading_of(policy: CachePolicy | None) -> CachePolicy | None:
    """The policy under which prompts are read. Runs for which it is equal can share that work."""
    return policy and policy.reading


def _read_term(term: str) -> dict[str, Any]:
    """The fields that one term sets: none if it is unknown."""
    if both := re.fullmatch(r"q(\d)|fp8", term):
        term = "k{0}v{0}".format(both[1] or term)
    match = _TERM.fullmatch(term)
    groups = match.groupdict() if match else {}
    found = {key: int(text) if text.isdigit() else text for key, text in groups.items() if text}
    return {"chunked": True} if "chunked" in found else found
