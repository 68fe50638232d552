"""A preset: the sampler that a file asks for, and an account of each of its fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from workbench.display import Shown
from workbench.errors import WorkbenchError, truth, whole_number
from workbench.sampling.engines.defaults import LAYERED, in_terms_of
from workbench.sampling.engines.dialects import ENGINES, Engine, engine_named
from workbench.sampling.engines.ordering import unplaced
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Setting, Stage
from workbench.sampling.stages.catalogue import SETTINGS, STAGES, turns_on
from workbench.sampling.token_settings import parse_ids

if TYPE_CHECKING:
    import pandas as pd

OUR_NAMES = {name: name for name in SETTINGS} | {"repetition_penalty": "repeat_penalty"}
OPTION_OF_FIELD = {
    **dict.fromkeys(("max_tokens", "max_new_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict", "genamt"), "max_tokens"),
    **dict.fromkeys(("stop", "stop_strings", "stopping_strings"), "stop"),
    **dict.fromkeys(("min_tokens", "min_new_tokens"), "min_tokens"),
    **{name: name for name in ("seed", "stop_token_ids", "ignore_eos")},
}
_OFF_WHEN_EMPTY = ("min_tokens", "stop_token_ids", "ignore_eos")
# Fields that never change which token is drawn.
_NOT_SAMPLING = frozenset(
    """from model prompt inputs messages message template license adapter requires stream user
    bos_token_id pad_token_id transformers_version _from_model_config use_cache cache_prompt
    logprobs top_logprobs n_probs post_sampling_probs num_ctx ctx_size n_gpu_layers num_gpu threads
    num_thread host port jinja skip_special_tokens spaces_between_special_tokens stream_options
    keep_alive num_batch b batch_size ub ubatch_size fa flash_attn no_mmap mlock alias np parallel
    color i interactive cnv conversation renderer parser draft n_threads cpu_threads n_keep
    memory_f16 multiline_input context_overflow_policy load_on_startup stop_timeout api_key metrics
    no_webui log_level trust_remote_code verbose""".split()  # noqa: SIM905
)
# Samplers that the workbench lacks are off at 0 or when empty, except these, which are off at 1.
_OFF_AT_ONE = frozenset(
    """num_beams length_penalty encoder_repetition_penalty encoder_rep_pen guidance_scale n
    smoothing_curve rep_pen_slope add_bos_token tfs_z""".split()  # noqa: SIM905
)


class Field(NamedTuple):
    """What became of a field. `matters` marks an unsupported one that could change the text."""

    name: str
    value: Any
    status: Literal["applied", "defaulted", "unsupported"]
    note: str = ""
    matters: bool = False


@dataclass(frozen=True)
class Preset(Shown):
    """`sampler` draws as the file asks. `options` holds its max_tokens, seed and stop."""

    name: str
    format: str
    sampler: Sampler
    fields: tuple[Field, ...] = field(repr=False)
    options: dict[str, Any]
    system: str | None = field(repr=False)

    @property
    def lost(self) -> dict[str, str]:
        """The unsupported fields that could change the text, each with the reason."""
        return {entry.name: entry.note for entry in self.fields if entry.matters}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each field of the file, and for each default that it implies."""
        import pandas as pd

        return pd.DataFrame(self.fields, columns=Field._fields)


class PresetBuilder:
    """A preset under construction. Each field is taken, set or skipped, and so leaves `unread`."""

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self.name = name
        self.stated = dict(fields)
        self.unread = {key: value for key, value in fields.items() if value is not None}
        self.settings: dict[str, Any] = {}
        self.order: list[str | Stage] | None = None
        self._origin: dict[str, str] = {}  # The field that gave each setting.
        self._sources: dict[str, str] = {}
        self._report: dict[str, Field] = {}

    def take(self, key: str, note: str, default: Any = None) -> Any:
        """The value of a field that the caller applies."""
        if key not in self.unread:
            return default
        self._report[key] = Field(key, self.stated[key], "applied", note)
        return self.unread.pop(key)

    def skip(self, key: str, note: str, matters: bool = False) -> None:
        """Report a field, if it is there, as having no effect here."""
        if key in self.stated:
            self.unread.pop(key, None)
            self._report[key] = Field(key, self.stated[key], "unsupported", note, matters)

    def set(self, key: str, setting: str, value: Any, note: str = "") -> None:
        """Give a setting a value that the field `key` stands for."""
        if setting == "top_k" and isinstance(value, int | float):
            value = max(value, 0)  # Engines write -1 for off.
        elif setting == "logit_bias":
            value = _bias(value)
        if setting in self._origin and value != self.settings[setting]:
            raise WorkbenchError(f"{self._origin[setting]} and {key} disagree. Keep one of them.")
        self.settings[setting] = value = SETTINGS[setting].check(value)
        self._origin[setting] = key
        same = (key, self.stated.get(key)) == (setting, value)
        self.take(key, note or ("" if same else f"as {setting}={value!r:.60}"))

    def apply(self, names: Mapping[str, str] = OUR_NAMES) -> None:
        """Set whichever of these fields are there, each to the setting that it maps to."""
        for key in [key for key in self.unread if key in names]:
            self.set(key, names[key], self.unread[key])

    def imply(self, defaults: Mapping[str, Any], source: str) -> None:
        """Fill in what the file leaves unsaid."""
        for setting, value in defaults.items():
            if setting not in self.settings:
                self.settings[setting], self._sources[setting] = value, source
                self._report[setting] = Field(setting, value, "defaulted", source)

    def imply_engine(self, engine: str) -> None:
        """Fill in what the file leaves to this engine."""
        self.imply(ENGINES[engine].defaults, f"{engine} default")

    def active(self) -> list[str]:
        """The stages that the settings so far turn on."""
        return [name for name in STAGES if turns_on(self.settings, name)]

    def finish(self, format: str, engine: str | None) -> Preset:
        """Fit the settings to the engine, and account for every field that is left."""
        dialect = engine_named(engine)
        options, system = self._options(engine), self.take("system", "as preset.system")
        for key, value in list(self.unread.items()):
            self.skip(key, *_why_unread(key, value))
        for key in self.stated.keys() - self._report.keys():
            self._report[key] = Field(key, None, "defaulted", "null is taken as left out")
        sampler = Sampler(engine, order=self.order, **self._fitted(dialect))
        for setting, reason in sampler.ignored.items():
            self.skip(self._origin.get(setting, ""), reason)
        sources = dict.fromkeys(sampler.settings, "preset") | self._sources
        in_file_order = {key: self._report[key] for key in self.stated} | self._report
        fields = tuple(in_file_order.values())
        return Preset(self.name, format, sampler.with_sources(sources), fields, options, system)

    def _fitted(self, dialect: Engine) -> dict[str, Any]:
        """The settings that run. Those of a stage that is off stay only to overrule a default."""
        running = {k for name in self.active() for k in STAGES[name].settings}
        fitted, spelt = {}, in_terms_of(dialect, self.settings)
        if spelt.get("temperature") == 0 != self.settings.get("temperature", 0):
            self.skip(self._origin.get("temperature", ""), "without do_sample, decoding is greedy")
        for name, value in spelt.items():
            left_out = self.order and unplaced(dialect, self.order, {name: value})
            if name in dialect.settings and not left_out:
                overrules = name in LAYERED or name in dialect.defaults
                if name in running or (overrules and not dialect.refusal(name, value)):
                    fitted[name] = value
            elif name in running and value != SETTINGS[name].default:
                reason = (
                    "the order leaves its stage out" if left_out else f"{dialect.name} lacks it"
                )
                key = self._origin.get(name, name)
                shown = self.stated.get(key, value)
                self._report[key] = Field(key, shown, "unsupported", reason, not left_out)
        return fitted

    def _options(self, engine: str | None) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for key in [key for key in self.unread if key in OPTION_OF_FIELD]:
            option = OPTION_OF_FIELD[key]
            if option in _OFF_WHEN_EMPTY and not self.unread[key]:
                continue
            if option == "ignore_eos" and engine not in (None, "vllm"):
                self.skip(key, "this engine bans EOS by it; bias model.eos_ids instead", True)
                continue
            value = self.take(key, f"as preset.options[{option!r}]")
            if option == "stop":
                stops = value if isinstance(value, list) else [value]
                if not all(isinstance(stop, str) for stop in stops):
                    raise WorkbenchError(
                        f"{key} must be text, not {value!r:.60}. Put it in quotes."
                    )
                options[option] = [stop for stop in stops if stop]
            elif option == "stop_token_ids":
                options[option] = list(Setting((), parse=parse_ids, name=key).check(value))
            elif option == "ignore_eos":
                options[option] = truth(key, value)
            elif whole_number(key, value, -2) >= 0:  # Negative is unlimited, or a fresh seed.
                options[option] = value
        return options


def _bias(entries: Any) -> dict[int | str, Any]:
    """A mapping or a list of pairs, by token id or text, in which `false` bans a token."""
    try:
        bias = {token: -math.inf if v is False else v for token, v in dict(entries).items()}
    except (TypeError, ValueError):
        raise WorkbenchError(
            f"logit_bias cannot be {entries!r:.60}. Give token ids or texts, each with an offset."
        ) from None
    # In a list a string is always text, and a sampler would take this one for an id.
    digits = [key for key in bias if isinstance(key, str) and key.isdecimal()]
    if digits and isinstance(entries, list):
        raise WorkbenchError(f"logit_bias names the text {digits[0]!r}. Give its token ids.")
    return bias


def _why_unread(key: str, value: Any) -> tuple[str, bool]:
    if key in _NOT_SAMPLING:
        return "not a sampling setting", False
    if key == "eos_token_id":
        return "the loaded model's own end tokens are used", False
    if value == 1 if key in _OFF_AT_ONE else not value and key not in SETTINGS:
        return "off, so nothing is lost", False
    if key not in SETTINGS and (close := get_close_matches(key, SETTINGS, n=1, cutoff=0.88)):
        return f"unknown. Did you mean {close[0]!r}?", True
    return "not honoured in this format", True
