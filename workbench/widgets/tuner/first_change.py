"""Where a new run would first differ from a trace: the tuner's red box."""

import math
from typing import Any

from workbench.sampling.partial.unknown import Unknown, bounds
from workbench.traces.replay import Replay
from workbench.views.text import chosen


class FirstChange:
    """A search, in slices, for the first token that a sampler changes and the user did not choose.

    A replay never changes the tokens that a branch kept from its parent. A new run would, so
    those are checked here first.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self._kept = min(replay.trace.meta.get("branched_at", 0), len(replay))
        self._checked = 0
        self._undecided: list[int] = []  # Among the kept steps.
        self._own = replay.sampler == replay.trace.sampler  # Then only kept tokens can change.

    def scan(self, steps: int) -> bool:
        """Look at about `steps` more steps. True once `step` is known."""
        for index in range(self._checked, min(self._checked + steps, self._kept)):
            step = self.replay.trace[index]
            stays = bool(chosen([step])) or self.replay[index].draw.draws(step.token)
            if stays is False:
                return True
            if stays is None and not step.served:  # A server's draws are kept if they can be.
                self._undecided.append(index)
            self._checked += 1
        return self._checked == self._kept and (self._own or self.replay.scan(steps))

    @property
    def step(self) -> Any:
        """The step that changes: None if none does, `Unknown` if the evidence leaves it open."""
        self.scan(len(self.replay))
        at: Any = self._checked
        if self._checked == self._kept:
            at = None if self._own else self.replay.diverges_at
        if self._undecided:
            return Unknown(self._undecided[0], math.inf if at is None else bounds(at)[1])
        return at
