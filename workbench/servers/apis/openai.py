"""The OpenAI API, with the fields that known engines add to it."""

from collections.abc import Generator
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.files.presets.exports import OPENAI_FIELDS, openai_bias
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.stages.catalogue import SETTINGS
from workbench.servers.apis.base import TEMPLATE_OPTIONS, Api, Call
from workbench.servers.apis.llama_cpp import llama_cpp_fields
from workbench.servers.chunks import Body, tokenizer_piece
from workbench.servers.connection import Connection

_EXTENDED = ("llama.cpp", "vllm", "mlx-lm")  # Engines that take all their settings here.
_BEFORE_LOGPROBS = ("logit_bias", "repeat_penalty", "presence_penalty", "frequency_penalty")


class OpenAi(Api):
    title = "OpenAI API"
    top = 20  # Its limit.

    def __init__(self, http: Connection, model: str | None, root: str, engine: str | None) -> None:
        super().__init__(http, model)
        self.engine, self._root, self.exact = engine, root, engine in _EXTENDED
        self.settings = ENGINES[str(engine)].settings if self.exact else OPENAI_FIELDS
        self.options = ("stop", "json_schema", *(TEMPLATE_OPTIONS if self.exact else ()))

    def request(self, call: Call) -> tuple[str, Body]:
        body = {"max_tokens": call.max_tokens, "stream": call.stream, **self.fields(call)}
        body |= {k: v for k, v in [("model", self.model), ("seed", call.seed)] if v is not None}
        body |= call.named(stop="stop")
        if "json_schema" in call.options:
            described = {"name": "answer", "schema": call.options["json_schema"]}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        if call.is_chat:
            body |= {"logprobs": True, "top_logprobs": call.top} if call.top else {}
            return f"{self._root}/chat/completions", body | call.chat_fields
        body |= {"logprobs": call.top} if call.top else {}
        return f"{self._root}/completions", body | {"prompt": call.prompt}

    def fields(self, call: Call) -> Body:
        """The settings by the server's names."""
        if self.engine == "llama.cpp":
            return llama_cpp_fields(call)
        fields = dict(call.settings)
        if bias := fields.pop("logit_bias", None):
            fields["logit_bias"] = openai_bias(bias)
        if "repeat_penalty" in fields:  # An unknown server may go by either name.
            name = "repeat_penalty"
            fields["repetition_penalty"] = fields.pop(name) if self.exact else fields[name]
        return fields


class MlxLm(OpenAi):
    """`mlx_lm.server`. It gives logprobs only in a whole answer, and those follow the penalties."""

    title = "mlx_lm.server"
    top = 11  # Its limit.

    def __init__(self, http: Connection, model: str | None, root: str) -> None:
        super().__init__(http, model, root, "mlx-lm")
        self.settings = {*self.settings} - {"min_keep", "xtc_special_tokens"}
        self.options = ("stop", *TEMPLATE_OPTIONS)
        self._spellings: dict[int, str] = {}

    def raw(self, call: Call) -> bool:
        given = {name: call.settings.get(name) for name in _BEFORE_LOGPROBS}
        return all(value in (None, SETTINGS[name].default) for name, value in given.items())

    def fields(self, call: Call) -> Body:
        fields = super().fields(call)
        if (window := fields.pop("repeat_last_n", None)) is not None:
            fields |= {f"{k}_context_size": window for k in ("repetition", "presence", "frequency")}
        return fields

    def answers(self, call: Call) -> Generator[Body, None, None]:
        if isinstance(call.prompt[0], int):
            raise WorkbenchError(f"{self.title} takes no token ids. Give text or messages.")
        if call.top and call.seed is None and call.settings.get("temperature") != 0:
            call = replace(call, seed=0)
        answer = self._whole(call, call.top)
        if call.top:
            answer, drawn = self._with_draws(call, answer)
            choice = answer["choices"][0]
            for step, token in zip(steps := _steps(answer), drawn, strict=True):
                self._learn(step)
                step |= {"id": token["id"], "logprob": token["logprob"]}
            self._spell({step["id"] for step in steps})
            for step in steps:
                for each in (step, *step["top_logprobs"]):
                    each["bytes"] = list(tokenizer_piece(self._spellings[each["id"]]))
            # It strips a first space, which text that is continued needs.
            if steps and "text" in choice and steps[0]["bytes"][:1] == [32]:
                choice["text"] = " " * (choice["text"][:1] != " ") + choice["text"]
        yield answer

    def _with_draws(self, call: Call, answer: Body) -> tuple[Body, list[Body]]:
        """An answer with alternatives, and the tokens that it drew.

        Such an answer names an arbitrary alternative in place of the drawn token. One without
        alternatives has the right id, so the run is made again from the same seed.
        """
        if call.settings.get("temperature") == 0:
            leaders = (step["top_logprobs"] for step in _steps(answer))
            return answer, [min(each, key=lambda t: (-t["logprob"], t["id"])) for each in leaders]
        again = self._whole(call, 0)
        if _written(again) != _written(answer):  # Only the second had a warm cache.
            answer = self._whole(call, call.top)
        if _written(again) != _written(answer):
            raise self.http.error("wrote two texts from one seed, so its draws cannot be told.")
        return answer, _steps(again)

    def _whole(self, call: Call, top: int) -> Body:
        path, body = self.request(replace(call, top=0, stream=False))
        asked = {"logprobs": call.top > 0} | ({"top_logprobs": top} if top else {})
        return self.http.post(path, body | asked)

    def _learn(self, step: Body) -> None:
        self._spellings |= {each["id"]: each["token"] for each in step["top_logprobs"]}

    def _spell(self, tokens: set[int]) -> None:
        """Learn how tokens are spelt, by raising them into the list of alternatives."""
        missing = sorted(tokens - self._spellings.keys())
        for start in range(0, len(missing), MlxLm.top):
            raised = dict.fromkeys(missing[start : start + MlxLm.top], 100.0)
            answer = self._whole(Call("A", {"logit_bias": raised}, 1, 0, MlxLm.top), MlxLm.top)
            self._learn(_steps(answer)[0])


def _steps(answer: Body) -> list[Body]:
    return answer["choices"][0].get("logprobs", {}).get("content", [])


def _written(answer: Body) -> tuple[Body, int]:
    return answer["choices"][0] | {"logprobs": None}, len(_steps(answer))
