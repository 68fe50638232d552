"""One request in our terms, and what every API must do with it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from workbench.errors import WorkbenchError
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.sampler import Sampler
from workbench.servers.chunks import Body
from workbench.servers.connection import Connection

SentPrompt = str | list[Body] | list[int]  # Plain text with no template to come, messages, or ids.
TEMPLATE_OPTIONS = ("think", "template_options")
# The settings that turn a stage on.
SWITCHES = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "xtc_probability"),
    *("dynatemp_range", "mirostat", "logit_bias"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
)


@dataclass(frozen=True)
class Call:
    """A request. Only what is stated is sent, so the server fills in the rest."""

    prompt: SentPrompt
    settings: Mapping[str, Any]  # By our names.
    max_tokens: int
    seed: int | None = None
    top: int = 0  # Alternatives to list at each step; 0 asks for text alone.
    order: Sequence[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Of `Request`, by our names.
    stream: bool = False
    cold: bool = False  # Ask that the prompt cache be left unused, where that can be said.

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], Mapping)

    @property
    def chat_fields(self) -> Body:
        """The messages and their template's variables, as OpenAI-style servers take them."""
        given = {**self.options.get("template_options", {}), **self.named(think="enable_thinking")}
        return {"messages": self.prompt} | ({"chat_template_kwargs": given} if given else {})

    def named(self, **names: str) -> Body:
        """Those of these options that are set, under the names given for them."""
        return {name: self.options[ours] for ours, name in names.items() if ours in self.options}


class Api(ABC):
    """A server's API, for one of its models."""

    title: ClassVar[str]
    version = ""
    engine: str | None  # The dialect that samples, if that can be known.
    top: int  # How many alternatives to ask for unless told.
    settings: Collection[str]  # What a request can state: settings of a sampler,
    options: Collection[str]  # and options of `Request`.
    exact = True  # Whether `settings` is all that the dialect has, so nothing is left to guess.

    def __init__(self, http: Connection, model: str | None) -> None:
        self.http, self.model = http, model
        self.identity: Any = model  # All that the server tells of which weights these are.

    def raw(self, call: Call) -> bool:
        """Whether the logprobs of this call are the model's own."""
        return True

    def defaults(self) -> Sampler:
        """What the server says that it does with a request that sets nothing."""
        return Sampler(self.engine, **ENGINES[str(self.engine)].defaults if self.exact else {})

    def tokenize(self, call: Call) -> list[tuple[int, bytes]]:
        """Each id and piece of the prompt as the model sees it; none if the server won't say."""
        return []

    def continued(self, call: Call, tokens: list[int], text: str) -> SentPrompt:
        """A prompt that goes on after the answer so far, which is `tokens`, spelling `text`."""
        if not isinstance(call.prompt, str):
            raise WorkbenchError(
                "This server has no way to go on from the middle of a chat answer. To branch, "
                "write the template out in the prompt and generate with chat=False."
            )
        return call.prompt + text

    @abstractmethod
    def request(self, call: Call) -> tuple[str, Body]:
        """The path and body that make `call`."""

    def answers(self, call: Call) -> Generator[Body, None, None]:
        """The server's answer, whole or chunk by chunk."""
        path, body = self.request(call)
        yield from self.http.stream(path, body) if call.stream else [self.http.post(path, body)]
