"""The tuner's widget: controls that call a `TunerState`, and panes that a `Painter` fills."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from workbench.bundled import bundled_folder
from workbench.errors import WorkbenchError
from workbench.files.presets.loading import preset_from_bytes
from workbench.files.presets.preset import Preset
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.sampler import Sampler
from workbench.views import shading, text, theme
from workbench.views.sampling.sampler import setting_notes
from workbench.views.theme import Html
from workbench.widgets.card import Card, box
from workbench.widgets.controls import (
    MAX_UPLOAD,
    button,
    file_button,
    menu,
    text_box,
    typed_integer,
)
from workbench.widgets.tuner.chain import chain_html, typed_value
from workbench.widgets.tuner.form_controls import form_html, stop_strings
from workbench.widgets.tuner.inside import InsidePanels
from workbench.widgets.tuner.painter import Painter
from workbench.widgets.tuner.sampler_editor import EXPORTS
from workbench.widgets.tuner.state import TunerState

CSS = text.CSS + shading.CSS + theme.stylesheet("widgets/tuner/tuner.css")
_WRITING = {"branch", "regenerate", "resume", "pin"}  # They go on in the background.


class TunerWidget(Card):
    """One screen: the prompt on top, the chain on the left, the text and its step on the right."""

    def __init__(self, tuner: TunerState) -> None:
        super().__init__("tuner", CSS)
        self._tuner = tuner
        self._presets = {
            p.name: p for p in sorted((bundled_folder("data") / "presets").glob("[!.]*"))
        }
        self._unfolded: set[str] = set()  # The stages that show all their settings.
        self._chat_unfolded = False
        self._remarks: list[Html] = []  # On the preset just loaded, until its sampler is changed.
        self._loaded: Sampler | None = None
        self.painter = painter = Painter(tuner, self)
        self.inside = inside = InsidePanels(tuner, self)
        self.form, self.notes, self.chain = map(self.pane, ("form", "notes", "chain"))
        self.sources, self.tools = self.pane("sources"), self.pane("tools")
        self.search, self.format, key = map(self.pane, ("search", "format", "key"))
        key.html = text.key()
        a, b = box("a", painter.side_a, painter.text_a), box("b", painter.side, painter.text)
        step_head = box("step-head", painter.title, self.search, inside.tabs)
        body = box(
            "body",
            box("setting", self.sources, self.chain, self.tools),
            box("written", box("texts", a, b), box("under", painter.verdict, key)),
            box("step", step_head, box("detail", painter.account, painter.tree), inside.pane),
            box("take", self.format, painter.exported),
        )
        tuner.on_change, tuner.on_token = self.refresh, painter.refresh
        self.lay_out(self.form, self.notes, body)

    def draw(self) -> None:
        tuner = self._tuner
        self.painter.refresh()
        self.inside.refresh()
        self.chain.html = chain_html(tuner.sampler, self._unfolded)
        self.form.html = form_html(tuner, self._chat_unfolded)
        self.notes.html = self._notes()
        self._draw_menus()
        modes = {"comparing": tuner.pinned, "looking-inside": self.inside.panel != "Sampler"}
        for mode, on in modes.items():
            (self.add_class if on else self.remove_class)(f"wb-{mode}")

    def close(self) -> None:
        """Stop painting, and free every part."""
        if self.comm is not None:
            self._tuner.on_change = self._tuner.on_token = lambda: None
            for worker in (self.painter.worker, self.inside.worker):
                worker.cancel()
                worker.wait()
            super().close()

    def _draw_menus(self) -> None:
        tuner = self._tuner
        engines = [("no engine", None), *((name, name) for name in ENGINES)]
        presets = [("Preset…", None), *((name, name) for name in self._presets)]
        stages = [("Add stage…", None), *((name, name) for name in tuner.addable)]
        formats = [(name.replace("python", "Python"), name) for name in EXPORTS]
        help = "Run these settings in an engine's order, with its formulas"
        engine = menu("Engine", help, ("set_engine",), engines, tuner.sampler.engine)
        preset = menu("Preset", "Take the settings of a bundled preset", ("preset",), presets)
        upload = file_button("File…", "Load a preset file of your own", ("upload",))
        self.sources.html = theme.join([engine, preset, upload])
        label, action = ("Pin as A", "pin") if tuner.pinned is None else ("Unpin A", "unpin")
        help, has_text = "Keep this setting and its text beside the next", tuner.trace is not None
        add = menu("Add stage", "Add a stage to the chain", ("add_stage",), stages)
        self.tools.html = theme.join([add, button(label, help, (action,), enabled=has_text)])
        help = "Show the setting as Python or as an engine's preset"
        self.format.html = menu("Format", help, ("format",), formats, self.painter.format)
        label = "Find any token"
        help = "Type part of a token, \\n or #id, to learn its fate at this step"
        query = self.painter.query
        self.search.html = text_box(label, help, ("find",), query, enabled=has_text, hint=label)

    def _notes(self) -> Html:
        tuner = self._tuner
        remarks = self._remarks if tuner.sampler is self._loaded else []
        notes = [self.failure_note(), *remarks, *setting_notes(tuner.sampler.ignored, "ignored")]
        if tuner.error:
            notes.insert(0, theme.note(tuner.error, kind="error"))
        if policy := tuner.trace is not None and tuner.trace.meta.get("policy"):
            notes.append(theme.note(f"These logits come from the lossy cache {policy}."))
        if obstacle := tuner.model and tuner.obstacle():  # With no model, it is expected.
            notes.append(theme.warning(obstacle))
        return theme.join(notes)

    def action(self, owner: object, name: str) -> Callable[..., object]:
        """A `do_` method, or else the tuner's own method of that name."""
        if name in _WRITING:
            return partial(getattr(self._tuner, name), wait=False)
        return getattr(owner, f"do_{name}", None) or getattr(self._tuner, name)

    # The form.

    def do_edit(self, field: str, value: object) -> None:
        self._tuner.edit(**{field: value})

    def do_number(self, field: str, typed: str) -> None:
        self.do_edit(field, typed_integer(typed) if typed else None)

    def do_stop_ids(self, typed: str) -> None:
        self._tuner.edit(stop_token_ids=[*map(typed_integer, typed.replace(",", " ").split())])

    def do_stops(self, typed: str) -> None:
        self._tuner.edit(stop=stop_strings(typed))

    def do_chat(self) -> None:
        self._chat_unfolded = not self._chat_unfolded

    def do_turn(self, index: int, content: str) -> None:
        turns = list(self._tuner.form.turns)
        turns[index] = {**turns[index], "content": content}
        self._tuner.edit(turns=turns)

    def do_add_turn(self) -> None:
        turns = self._tuner.form.turns
        role = "assistant" if turns and turns[-1]["role"] == "user" else "user"
        self._tuner.edit(turns=[*turns, {"role": role, "content": ""}])

    def do_drop_turn(self, index: int) -> None:
        turns = self._tuner.form.turns
        self._tuner.edit(turns=turns[:index] + turns[index + 1 :])

    def do_generate(self) -> None:
        self._tuner.generate(wait=False)
        self._remarks = []

    # The sampler.

    def do_set(self, key: str, typed: str | bool) -> None:
        for control in self._tuner.sampler.controls:  # Its stage may have gone since.
            if control.key == key:
                self._tuner.set(**{key: typed_value(control, typed)})

    def do_fold(self, stage: str) -> None:
        self._unfolded ^= {stage}

    def do_preset(self, name: str) -> None:
        self._load(self._presets[name])

    def do_upload(self, name: str, size: int, data: bytes) -> None:
        if size > MAX_UPLOAD:
            raise WorkbenchError(
                f"{name} is {theme.size(size)}, past the {theme.size(MAX_UPLOAD)} that an upload "
                "can hold. If it is a preset, use tuner.load_preset(path)."
            )
        try:
            preset = preset_from_bytes(data, name)
        except WorkbenchError:  # A file that does not name its engine is for the one chosen.
            preset = preset_from_bytes(data, name, self._tuner.sampler.engine)
        self._load(preset)

    def _load(self, source: Path | Preset) -> None:
        preset = self._tuner.load_preset(source)
        self._loaded, self._remarks = preset.sampler, setting_notes(preset.lost, "not supported")
        if taken := [*["the system prompt"] * bool(preset.system), *preset.options]:
            said = f"{preset.name} also sets {', '.join(taken)}, for the next Generate."
            self._remarks.append(theme.note(said))
        if any(field.name in ("message", "messages") for field in preset.fields):
            said = f"The messages in {preset.name} were not loaded. Add them under Chat."
            self._remarks.append(theme.warning(said))

    # The search and the export.

    def do_find(self, query: str) -> None:
        self.painter.query, self.painter.found = query, self._tuner.find(query) if query else None

    def do_format(self, format: str) -> None:
        self.painter.format = format
