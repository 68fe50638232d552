"""llama-server's own API, which gives token ids and takes an order of stages."""

import math

from workbench.files.presets.exports import llama_cpp_samplers
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.partial.served import SeenVocabulary
from workbench.sampling.sampler import Sampler
from workbench.servers.apis.base import TEMPLATE_OPTIONS, Api, Call, SentPrompt
from workbench.servers.chunks import Body, reported_sampler
from workbench.servers.connection import Connection


class LlamaCpp(Api):
    title = engine = "llama.cpp"
    top = 64  # Enough to settle every step under the usual top-k of 40.
    settings = ENGINES["llama.cpp"].settings
    options = ("stop", "json_schema", "gbnf", *TEMPLATE_OPTIONS)

    def __init__(self, http: Connection, model: str | None, props: Body, listed: Body) -> None:
        super().__init__(http, model or props.get("model_alias"))
        self.version = props.get("build_info", "")
        self.identity = [self.model, props.get("model_path"), listed.get("meta")]
        self._params = props["default_generation_settings"].get("params") or {}

    def defaults(self) -> Sampler:
        return reported_sampler(self._params) or super().defaults()

    def tokenize(self, call: Call) -> list[tuple[int, bytes]]:
        text = call.prompt
        if call.is_chat:
            text = self._post("/apply-template", **call.chat_fields)["prompt"]
        if not isinstance(text, str):
            return []
        found = self._post("/tokenize", content=text, add_special=True, with_pieces=True)
        pieces = ((token["id"], token["piece"]) for token in found["tokens"])
        return [(i, each.encode() if isinstance(each, str) else bytes(each)) for i, each in pieces]

    def continued(self, call: Call, tokens: list[int], text: str) -> SentPrompt:
        # Forced text has no id, and the server skips tokens that end inside a character.
        if max(tokens) >= SeenVocabulary.FIRST_SPARE or not (
            text.isascii() or self._post("/detokenize", tokens=tokens)["content"] == text
        ):
            tokens = self._post("/tokenize", content=text)["tokens"]
        return [*call.prompt, *tokens]

    def request(self, call: Call) -> tuple[str, Body]:
        body = {"model": self.model, "prompt": call.prompt, "n_predict": call.max_tokens}
        body |= {"n_probs": call.top, "stream": call.stream, **llama_cpp_fields(call)}
        body |= call.named(stop="stop", json_schema="json_schema", gbnf="grammar")
        return "/completion", body | ({} if call.seed is None else {"seed": call.seed})

    def _post(self, path: str, **fields: object) -> Body:
        return self.http.post(path, {"model": self.model, **fields})


def llama_cpp_fields(call: Call) -> Body:
    """Settings as llama.cpp takes them, which is by our names, on any of its endpoints."""
    fields = dict(call.settings)
    if "logit_bias" in fields:
        biases = fields["logit_bias"].items()
        fields["logit_bias"] = [[token, False if by == -math.inf else by] for token, by in biases]
    if call.order is not None:
        fields["samplers"] = llama_cpp_samplers(list(call.order))
    return fields | ({"cache_prompt": False} if call.cold else {})
