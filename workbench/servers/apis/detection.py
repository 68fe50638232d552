"""Which API is at an address."""

from urllib.parse import urlsplit

from workbench.servers.apis.base import Api
from workbench.servers.apis.llama_cpp import LlamaCpp
from workbench.servers.apis.ollama import Ollama
from workbench.servers.apis.openai import MlxLm, OpenAi
from workbench.servers.connection import Connection

_ENGINE_OF_OWNER = {"llamacpp": "llama.cpp", "vllm": "vllm"}
_BAD_KEY = (401, 403)
_FATAL = (401, 301, 302, 303, 307, 308, 502, 503)


def detect(http: Connection, model: str | None, engine: str | None) -> Api:
    """The server's own API if it has one. An address that ends in /v1 gets OpenAI's."""
    root = "" if http.url.endswith("/v1") else "/v1"
    page, headers = http.look(f"{root}/models", _FATAL)
    if not page and root and urlsplit(http.url).path:
        page, headers = http.look("/models", _FATAL)
        root = "" if page else root
    listed = {each["id"]: each for each in page.get("data") or ()}
    entry: dict = listed.get(model) or next(iter(listed.values()), {})
    owner = _ENGINE_OF_OWNER.get(entry.get("owned_by", ""))
    if root:
        props = http.look("/props", _BAD_KEY if owner == "llama.cpp" else ())[0]
        if "default_generation_settings" in props and engine in (None, "llama.cpp"):
            return LlamaCpp(http, model, props, entry)
        if version := http.look("/api/version")[0].get("version"):
            ollama = Ollama(http, model, str(version))
            if engine:
                ollama.engine = engine
            return ollama
    # mlx_lm.server does not name itself. These two headers are its own.
    plain = headers.get("server", "").startswith("BaseHTTP")
    if engine == "mlx-lm" or (plain and headers.get("access-control-allow-methods") == "*"):
        return MlxLm(http, model, root)
    if model is None and len(listed) > 1:
        raise http.error(f"has several models. Pass model= as one of {', '.join(listed):.300}.")
    if model is None and not page:
        raise http.error("lists no models. Check the address, or pass model=.")
    return OpenAi(http, model or entry.get("id"), root, engine or owner)
