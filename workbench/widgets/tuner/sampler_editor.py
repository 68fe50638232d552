"""The half of the tuner that needs no text: a sampler, and the edits that controls make to it."""

from collections.abc import Callable, Iterable
from typing import Any

from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.files.presets.exports import FORMATS, export_preset
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.engines.dialects import engine_named
from workbench.sampling.sampler import Sampler
from workbench.sampling.serialization import is_placeholder
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import built_in

EXPORTS = ("python", *FORMATS)


class SamplerEditor:
    """The sampler being tried. `on_change` is called after each edit."""

    def __init__(self, sampler: Sampler, stages: Iterable[Stage]) -> None:
        self.on_change: Callable[[], object] = lambda: None
        self._sampler = sampler
        self._own_stages = {stage.name: stage for stage in Sampler.chain(*stages).stages}

    @property
    def sampler(self) -> Sampler:
        """The setting on the sliders. Assign to it to move them."""
        return self._sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise WorkbenchError(f"Expected a wb.Sampler, not {sampler!r:.60}.")
        self._own_stages = self._own()
        self._sampler = sampler
        self.on_change()

    def set(self, **settings: Any) -> None:
        """Move sliders. None unsets one."""
        self.sampler = self.sampler.replace(**settings)

    def set_engine(self, engine: str | None) -> None:
        """Run the same settings as another engine does, less any old defaults that it lacks."""
        sampler, target = self.sampler, engine_named(engine)
        lacking = {
            name: f"{source} sets it to {value!r}, but {engine} does not accept that"
            for name, value in sampler.settings.items()
            if (source := sampler.sources[name]).endswith("default") and target.refusal(name, value)
        }
        in_use = {c.key: lacking[c.key] for c in sampler.controls if c.key in lacking}
        moved = sampler.replace(**dict.fromkeys(lacking)).with_engine(engine)
        self.sampler = moved.with_sources({}, in_use)

    @property
    def addable(self) -> dict[str, Stage]:
        """The engine's stages, and your own, that are not in the chain."""
        known = {**self._own(), **engine_named(self.sampler.engine).stages}
        used = {stage.name for stage in self.sampler.stages}
        return {name: stage for name, stage in known.items() if name not in used}

    def add_stage(self, stage: str | Stage) -> None:
        """Add a stage: the engine's where the engine runs it, and your own at the end."""
        if isinstance(stage, str):
            stage = self.addable[one_of("stage", stage, self.addable)]
            if built_in(stage) and stage.example().given:
                return self.set(**stage.example().given)
        return self._restage([*self.sampler.stages, stage])

    def remove_stage(self, stage: str | int) -> None:
        """Remove a stage, by name or position."""
        stages = list(self.sampler.stages)
        if isinstance(stages.pop(self._position(stage)), Constraint):
            raise WorkbenchError("A grammar or budget belongs to the run. Generate one without it.")
        self._restage(stages)

    def move_stage(self, stage: str | int, to: int) -> None:
        """Move a stage, by name or position, to a position in the chain."""
        stages = list(self.sampler.stages)
        moved = stages.pop(self._position(stage))
        stages.insert(whole_number("position", to, 0, len(stages)), moved)
        self._restage(stages)

    def export(self, format: str = "python") -> tuple[str, dict[str, str]]:
        """The setting as Python or as an engine's preset, and what that format cannot say."""
        sampler = self.sampler
        why = "it is an option of the run, not a setting"
        if of_run := {s.name: why for s in sampler.stages if isinstance(s, Constraint)}:
            sampler = sampler.with_stages(s for s in sampler.stages if s.name not in of_run)
        if one_of("format", format, EXPORTS) == "python":
            return f"wb.{sampler!r}", of_run
        export = export_preset(sampler, format)
        return export.text, of_run | export.dropped

    def _restage(self, stages: Iterable[Stage]) -> None:
        self.sampler = self.sampler.with_stages(stages)

    def _own(self) -> dict[str, Stage]:
        running = (s for s in self.sampler.stages if not built_in(s) and not is_placeholder(s))
        return self._own_stages | {stage.name: stage for stage in running}

    def _position(self, stage: str | int) -> int:
        names = [stage.name for stage in self.sampler.stages]
        if isinstance(stage, str):
            return names.index(one_of("stage", stage, names))
        return whole_number("position", stage, 0, len(names) - 1)
