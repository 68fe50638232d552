"""The sweep explorer: a heat map whose cells open into their texts, and those into the tuner."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from threading import Event
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError
from workbench.experiments.analysis.tables import level
from workbench.experiments.sweeps.results import SweepResults
from workbench.experiments.sweeps.sweep import load_sweep
from workbench.models.model import Model
from workbench.views import theme
from workbench.views.experiments import sweep
from workbench.views.rows import short_labels
from workbench.views.theme import Html, tag
from workbench.widgets.card import Card, close_on_rerun
from workbench.widgets.controls import PaneCall, button, calling, labelled, menu, toolbar
from workbench.widgets.tuner.tuner import Tuner
from workbench.widgets.worker import Worker

PAGE = 8
_CSS = sweep.CSS + theme.stylesheet("widgets/sweep_explorer.css")


def explore_sweep(results: SweepResults | PathLike, model: Model | None = None) -> "SweepExplorer":
    """Explore results, or a store's folder. A store needs its `model` only to open the tuner."""
    if not isinstance(results, SweepResults):
        results = load_sweep(results, model)
    elif model not in (None, results.model):
        raise WorkbenchError("Results bring their own model. Use wb.load_sweep(store, model).")
    explorer = SweepExplorer(results)
    close_on_rerun(explorer.close)
    return explorer


class SweepExplorer(Card):
    """`selection` is the chosen cell as results of its own, or None if no run is in it.

    `tuner` holds the run last opened.
    """

    def __init__(self, results: SweepResults) -> None:
        super().__init__("sweep-explorer", _CSS)
        self.results = results
        self.selection: SweepResults | None = None
        self.tuner: Tuner | None = None
        self.worker = Worker(self.fail, on_idle=self.refresh)
        self._metric = results.metric_names[0]
        self._axes = results.axes | results.prompt_axes
        self._x, self._y = [*self._axes, None, None][:2]
        self._baselines, self._baseline = results.groups(), 0
        self._divergences = results.divergences(dict(self._baselines[0].values))
        self._prompts = list(map(_prompt_text, results.plan.prompts.values()))
        self._titles = short_labels(self._prompts, 200)
        self._choices = self._filter_choices()
        self._filters: dict[str, int] = {}  # By column: a place among its choices.
        self._setting: dict[str, Any] = {}  # The chosen value of each axis that has been shown.
        self._page = 0
        self._measure()
        self._menus, self._notes, self._panel = map(self.pane, ("sweep-menus", "notes", "sweep"))
        self.lay_out(self._menus, self._panel, self._notes)
        self._parts = self.children

    def select(self, row: int, column: int) -> None:
        """Show the texts of the heat map's cell at this position."""
        if self._pivot is not None:
            sides = (self._pivot.columns, column), (self._pivot.index, row)
            self._setting |= {axis.name: axis[at % len(axis)] for axis, at in sides if axis.name}
        self._page = 0
        self.refresh()

    def open_run(self, row: int) -> None:
        """Start opening a row of `results.to_frame()` in a tuner, where it leaves the baseline."""

        def reopen(stop: Event) -> None:
            trace = self.results.trace(row)
            if not stop.is_set():
                model = self.results.model_of(row)
                previous, self.tuner = self.tuner, Tuner(trace, model, stages=())
                _, parts_at = self._divergences.get(row, (None, None))
                self.tuner.step = parts_at or 0
                self.children = [*self._parts, self.tuner.widget]
                if previous is not None:
                    previous.close()

        self.worker.submit(reopen, replace=True)
        self.refresh()

    def close(self) -> None:
        """Remove the widget and its tuner, and let go of the results and their model."""
        if self.comm is not None:
            self.worker.cancel()
            self.worker.wait()
            if self.tuner is not None:
                self.tuner.close()
            super().close()
            del self.results, self.selection, self._shown

    def draw(self) -> None:
        waiting = theme.note("Generating the run again, in full…") if self.worker.busy else None
        self._menus.html = self._menus_html()
        self._notes.html = theme.join([self.failure_note(), waiting])
        self._panel.html = self._panel_html()

    def do_metric(self, name: str) -> None:
        self._metric = name
        self._measure()

    def do_across(self, axis: str) -> None:
        self._x, self._y = axis, self._x if axis == self._y else self._y
        self._measure()

    def do_down(self, axis: str | None) -> None:
        if axis == self._x:
            self._x = self._y or next(other for other in self._axes if other != axis)
        self._y = axis
        self._measure()

    def do_filter(self, column: str, place: int | None) -> None:
        self._filters.pop(column, None)
        if place is not None:
            self._filters[column] = place
            self._setting[column] = self._choices[column][place][1]  # Should it become an axis.
        self._measure()

    def do_baseline(self, place: int) -> None:
        self._divergences = self.results.divergences(dict(self._baselines[place].values))
        self._baseline = place

    def do_page(self, by: int) -> None:
        self._page += by

    do_select, do_open = select, open_run

    def _filter_choices(self) -> dict[str, list[tuple[str, Any]]]:
        """By column that `where` takes: the label and the value of each choice."""
        results = self.results
        used = {results.plan.prompt_index[run.key.prompt_id] for _, run in results.rows.values()}
        labels = short_labels(self._prompts, 60)
        choices = {axis: [(level(v)[:60], v) for v in each] for axis, each in self._axes.items()}
        return choices | {"prompt_index": [(labels[index], index) for index in sorted(used)]}

    def _measure(self) -> None:
        """Work out the heat map. If that fails there is none, so no old number stays on show."""
        self._pivot, self._page = None, 0
        # A lone axis runs down the page, where long names fit.
        axes = (None, self._x) if len(self._axes) < 2 else (self._x, self._y)
        fixed = {c: [self._choices[c][at][1]] for c, at in self._filters.items() if c not in axes}
        try:
            self._shown = self.results.where(**fixed)
        except WorkbenchError:
            return
        self._pivot = self._shown.pivot(self._metric, *axes)

    def _menus_html(self) -> Html:
        results, axes = self.results, [(axis, axis) for axis in self._axes]

        def named(label: str, help: str, call: PaneCall, options: Any, chosen: object) -> Html:
            return labelled(label, menu(label, help, call, options, chosen))

        metrics = [(name, name) for name in results.metric_names]
        menus = [named("Metric", "What the cells show", ("metric",), metrics, self._metric)]
        if len(axes) > 1:
            menus += [
                named("Across", "The setting in the columns", ("across",), axes, self._x),
                named("Down", "The setting in the rows", ("down",), [("–", None), *axes], self._y),
            ]
        for column, choices in self._choices.items():
            if len(choices) > 1 and column not in (self._x, self._y):
                options = [("all", None), *((label, at) for at, (label, _) in enumerate(choices))]
                label, help = column.replace("prompt_index", "Prompt"), "Pool all, or keep only one"
                chosen = self._filters.get(column)
                menus.append(named(label, help, ("filter", column), options, chosen))
        baselines = [(group.label, place) for place, group in enumerate(self._baselines)]
        help = "Texts are marked where they part from this"
        menus.append(named("Baseline", help, ("baseline",), baselines, self._baseline))
        head = theme.head("Sweep explorer", [*sweep.facts(results), f"{len(results):,} runs"])
        return theme.join([head, toolbar(*menus)])

    def _panel_html(self) -> Html:
        pivot, self.selection = self._pivot, None
        if pivot is None:
            return theme.warning("No run matches these menus.")
        metric, values, chosen = self.results.metric(self._metric), {}, []
        for axis in (pivot.columns, pivot.index):
            levels, wanted = list(axis), self._setting.get(axis.name, axis[-1])
            chosen.append(levels.index(wanted) if wanted in levels else len(levels) - 1)
            if axis.name:
                values[axis.name] = levels[chosen[-1]]
        self._setting |= values

        def cell(row: int, column: int) -> dict[str, Any]:
            pressed = {"aria_pressed": str([column, row] == chosen).lower()}
            return calling(("select", row, column), "Read these texts") | pressed

        pooled = [axis for axis in self._shown.axes | self._shown.prompt_axes if axis not in values]
        caption = f"{metric.help}." + f" Pooled over {', '.join(pooled)}." * bool(pooled)
        caption += " In the texts, a bar marks where each parts from the baseline's under its seed."
        heatmap = sweep.heatmap_html(self._shown, pivot, cell)
        try:
            self.selection = self._shown.where(**values)
            texts = self._texts(self.selection, _title(values))
        except WorkbenchError:  # Grids that were added together leave holes.
            texts = theme.note("No run has this combination.")
        left = tag("div", theme.heading(metric.name), heatmap, theme.muted(caption))
        return theme.join([left, tag("div", texts)])

    def _texts(self, selection: SweepResults, title: str) -> Html:
        count = len(selection)
        self._page = max(0, min(self._page, (count - 1) // PAGE))
        first, last = self._page * PAGE, min((self._page + 1) * PAGE, count)
        pager = [
            theme.muted(f"{first + 1:,}–{last:,} of {count:,}"),
            button("‹", "Earlier runs", ("page", -1), enabled=first > 0),
            button("›", "Later runs", ("page", 1), enabled=last < count),
        ]
        head = tag("div", theme.heading(title), *pager, cls="wb-row wb-pager")
        runs = self._runs(selection, islice(selection.rows, first, last))
        return theme.join([head, tag("div", *runs, cls="wb-scroll")])

    def _runs(self, results: SweepResults, indices: Iterable[int]) -> Iterator[Html]:
        rows = results.rows
        for prompt_id, same_prompt in groupby(indices, lambda index: rows[index].run.key.prompt_id):
            title = self._titles[results.plan.prompt_index[prompt_id]]
            yield tag("div", title, cls="wb-prompt wb-prose", dir="auto")
            for index in same_prompt:
                variant, run = rows[index]
                own = {axis: results.plan.values[variant][axis] for axis in results.axes}
                live = results.model_of(index) is not None
                hint = "wb.tune(results.trace(row), model)" if live else "This needs the model"
                yield sweep.run_html(
                    run,
                    self._divergences.get(index),
                    sweep.answer_badge(results, run),
                    theme.muted(_title(own)) if own else None,
                    button("Open in tuner", hint, ("open", index), enabled=live),
                )


def _title(values: dict[str, Any]) -> str:
    """A setting with every axis named, as the heat map labels them."""
    return ", ".join(f"{axis}={level(value)}" for axis, value in values.items()) or "all runs"


def _prompt_text(prompt: Any) -> str:
    """A prompt as text: a chat by its last message."""
    if not isinstance(prompt, str) and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return str(prompt)
