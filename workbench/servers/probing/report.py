"""What a probe found."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.display import Shown, show
from workbench.errors import one_of

if TYPE_CHECKING:
    import pandas as pd

UNKNOWN = "could not tell"
HONOURED, IGNORED, REFUSED = "honoured", "ignored", "refused"


@dataclass(frozen=True)
class Finding:
    """One answer. `doubt` is the chance of evidence like this if the answer were wrong.

    It is 0 where the other answer rules out what was seen, and None where there is no answer.
    """

    topic: str = field(default="", kw_only=True)  # `Trials.find` fills in these two.
    name: str = field(default="", kw_only=True)
    answer: str
    evidence: str
    doubt: float | None = None
    value: Any = None  # The answer, for a program.
    amiss: bool = False


def honoured_if(worked: bool, evidence: str, doubt: float | None = 0.0) -> Finding:
    return Finding(HONOURED if worked else IGNORED, evidence, doubt, worked, amiss=not worked)


def yes_if(value: bool, evidence: str, doubt: float = 0.0, amiss: bool = False) -> Finding:
    return Finding("yes" if value else "no", evidence, doubt, value, amiss)


@dataclass(frozen=True)
class Probe(Shown):
    """A server's `findings`. `report["top_k"]` is one of them, by name."""

    server: str
    findings: tuple[Finding, ...]
    requests: int
    seconds: float

    @property
    def ignored(self) -> list[str]:
        """The settings that the server accepts and that have no effect."""
        return [f.name for f in self.findings if f.answer == IGNORED]

    @property
    def engine(self) -> str | None:
        """The dialect that fits; None if none does, or if several do equally."""
        return self["dialect"].value

    @property
    def defaults(self) -> dict[str, float | None]:
        """What it applies unasked. None is on, at a value that was not found."""
        found = (f for f in self.findings if f.name.startswith("default ") and f.answer != UNKNOWN)
        return {f.name.removeprefix("default "): f.value for f in found if f.topic == "defaults"}

    @property
    def amiss(self) -> list[Finding]:
        """The findings that a user of this server would not expect."""
        return [finding for finding in self.findings if finding.amiss]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each finding."""
        import pandas as pd

        return pd.DataFrame(map(vars, self.findings)).drop(columns="value")

    def __getitem__(self, name: str) -> Finding:
        named = {finding.name: finding for finding in self.findings}
        return named[one_of("finding", name, named)]

    def __str__(self) -> str:
        return show(self, "text")

    def __repr__(self) -> str:
        return f"<Probe of {self.server}: engine={self.engine!r}, ignored={self.ignored}>"
