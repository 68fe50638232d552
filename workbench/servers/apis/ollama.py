"""Ollama's own API. It gives no token ids, and does not say which runner samples."""

import re
from functools import cached_property

from workbench.errors import WorkbenchError, one_of
from workbench.files.presets.loading import parse_preset
from workbench.files.presets.preset import Preset
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.sampler import Sampler
from workbench.servers.apis.base import Api, Call, SentPrompt
from workbench.servers.chunks import Body, read_chunk
from workbench.servers.connection import Connection


class Ollama(Api):
    title = "Ollama"
    top = 20  # Its limit.
    settings = ENGINES["ollama"].settings  # Every runner takes these.
    options = ("stop", "think", "json_schema")

    def __init__(self, http: Connection, model: str | None, version: str) -> None:
        digests = {each["name"]: each.get("digest") for each in http.look("/api/tags")[0]["models"]}
        if not digests:
            raise http.error("has no model. Get one with `ollama pull`.")
        if model is None and len(digests) > 1:
            raise http.error(f"has several models. Pass model= as one of {', '.join(digests)}.")
        name = model or next(iter(digests))
        full = {known.lower(): known for known in digests}.get(
            name.lower() if ":" in name else f"{name.lower()}:latest", name
        )
        super().__init__(http, one_of("model", full, digests))
        self.version, self.identity = version, digests[full]
        self._shown = http.post("/api/show", {"model": full})

    @cached_property
    def engine(self) -> str:  # type: ignore[override]
        """Of the two runners of a GGUF, only the Go engine draws alike under opposite penalties."""
        if self._shown.get("details", {}).get("format") == "safetensors":
            return "ollama-mlx"
        settings = ({"temperature": 0.0, "presence_penalty": p} for p in (100.0, -100.0))
        calls = (Call("one two", each | {"repeat_last_n": 64}, 1) for each in settings)
        drawn = {read_chunk(self.http.post(*self.request(call))).text for call in calls}
        return "ollama-go" if len(drawn) == 1 else "ollama"

    def defaults(self) -> Sampler:
        return self._modelfile(self.engine).sampler

    def _modelfile(self, engine: str | None = None) -> Preset:
        lines = ["FROM model"]
        if [int(number) for number in re.findall(r"\d+", self.version)[:2]] <= [0, 24]:
            lines.append("PARAMETER repeat_penalty 1.1")
        lines += [f"PARAMETER {line}" for line in self._shown.get("parameters", "").splitlines()]
        return parse_preset("\n".join(lines), "Modelfile", engine)

    def continued(self, call: Call, tokens: list[int], text: str) -> SentPrompt:
        if call.is_chat:
            path, body = self.request(Call(call.prompt, {}, 1, options=call.options))
            debug = self.http.post(path, body | {"_debug_render_only": True}).get("_debug_info", {})
            if "rendered_template" in debug:
                return debug["rendered_template"] + text
        return super().continued(call, tokens, text)

    def request(self, call: Call) -> tuple[str, Body]:
        options = {**call.settings, "num_predict": call.max_tokens}
        options |= {} if call.seed is None else {"seed": call.seed}
        if "stop" in call.options:  # They would replace the model's own, which may end its turn.
            options["stop"] = [*call.options["stop"], *self._modelfile().options.get("stop", ())]
        # Unless told not to, it drops the start of a long prompt or text in silence.
        body: Body = {"truncate": False, "shift": False, "model": self.model, "stream": call.stream}
        body |= {"logprobs": call.top > 0, "top_logprobs": call.top, "options": options}
        body |= call.named(think="think", json_schema="format")
        if call.is_chat:
            return "/api/chat", body | {"messages": call.prompt}
        if not isinstance(call.prompt, str):
            raise WorkbenchError("Ollama takes no token ids. Give the prompt as text or messages.")
        return "/api/generate", body | {"prompt": call.prompt, "raw": True}
