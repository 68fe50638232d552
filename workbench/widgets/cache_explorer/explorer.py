"""The cache explorer: a Context and a PrefixCache, driven by buttons."""

from typing import Any

from IPython import get_ipython

from workbench.caching.context import Context
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.models.tiny import tiny
from workbench.views import theme
from workbench.views.caching.layers import CSS
from workbench.views.theme import tag
from workbench.widgets.cache_explorer.chat_tab import ChatTab
from workbench.widgets.cache_explorer.context_tab import ContextTab
from workbench.widgets.card import Card, close_on_rerun
from workbench.widgets.controls import calling

_CSS = CSS + theme.stylesheet("widgets/cache_explorer/explorer.css")


class CacheExplorer(Card):
    """The widget that `explore_cache` returns. Its values are live, so `wait` before using them."""

    def __init__(self, context: Context, prefix_cache: PrefixCache) -> None:
        super().__init__("cache-explorer", _CSS)
        tabs = ContextTab(self, context), ChatTab(self, context, prefix_cache)
        self._open: dict[str, Any] = dict(zip(("context", "chat"), tabs, strict=True))
        self._front, self._bar = "context", self.pane("tabs")
        for tab in tabs:
            tab.draw_view()
        self.lay_out(self._bar, *(tab.widget for tab in tabs))
        self._shell = get_ipython()
        if self._shell:  # A cell may have changed the budget.
            self._shell.events.register("post_run_cell", self._after_cell)

    @property
    def context(self) -> Context:
        """The fork on show."""
        return self._tabs["context"].context

    @property
    def contexts(self) -> list[Context]:
        """Every fork, oldest first."""
        return list(self._tabs["context"].contexts)

    @property
    def prefix_cache(self) -> PrefixCache:
        return self._tabs["chat"].cache

    @property
    def messages(self) -> list[dict[str, str]]:
        """The chat so far, without the system prompt."""
        return list(self._tabs["chat"].messages)

    def wait(self) -> None:
        """Block until the work that buttons asked for is done."""
        for tab in self._open.values():
            tab.worker.wait()

    def close(self) -> None:
        """Stop, remove the widget, and let go of the model and its caches."""
        for tab in self._open.values():
            tab.do_stop()
        self.wait()
        if self._open and self._shell:
            self._shell.events.unregister("post_run_cell", self._after_cell)
        super().close()
        self.children, self._open = [], {}

    def draw(self) -> None:
        buttons = []
        for name, tab in self._open.items():
            front = name == self._front
            tab.widget.layout.display = None if front else "none"
            tab.controls.html = tab.controls_html()
            tab.notes.html = theme.join([self.failure_note()] * front)
            does = calling(("front", name), f"Explore a {tab.title.lower()}")
            does |= {"role": "tab", "aria_selected": str(front).lower()}
            buttons.append(tag("button", tab.title, cls="wb-plain", **does))
        self._bar.html = tag("div", *buttons, role="tablist")

    def do_front(self, name: str) -> None:
        self._front = name

    def _after_cell(self, result: object) -> None:
        self.refresh()

    @property
    def _tabs(self) -> dict[str, Any]:
        if not self._open:
            raise WorkbenchError("This explorer was closed. Call wb.explore_cache for a new one.")
        return self._open


def explore_cache(
    source: Model | Context | None = None,
    *,
    policy: Any = None,
    prefix_cache: PrefixCache | None = None,
) -> CacheExplorer:
    """Extend, rewind and fork a cache by button, and send chat turns through a prefix cache.

    Start from a model (with a lossy `policy`, if you like) or from a Context, which is forked and
    so left alone. With neither, a tiny sliding-window model is used.
    """
    if not isinstance(prefix_cache, PrefixCache | None):
        raise WorkbenchError(f"prefix_cache must be a wb.PrefixCache, not {prefix_cache!r:.60}.")
    if isinstance(source, Context):
        if policy is not None:
            raise WorkbenchError("A Context has its policy already. Pass its model, or no policy.")
        context = source.fork()
    else:
        context = Context(tiny("gemma3_text") if source is None else source, policy=policy)
    explorer = CacheExplorer(context, PrefixCache(10**8) if prefix_cache is None else prefix_cache)
    close_on_rerun(explorer.close)
    return explorer
