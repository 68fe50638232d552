"""Timing and reporting that every benchmark shares."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Row:
    """One line of the results table. `met` is None where there is no target."""

    work: str
    ours: str
    beside: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return f"| {self.work} | {self.ours} | {self.beside} | {self.target} | {verdict} |"


def seconds(work: Callable[[], object]) -> float:
    """Wall time of one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: bool = True
) -> dict[str, float]:
    """Median seconds of each contender. They take turns, so drift falls on all alike."""
    if warm_up:
        for work in contenders.values():
            work()
    times = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in times) for name in contenders}


def main(*benchmarks: Callable[[], Iterable[Row]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Workbench | Beside | Target | |\n|---|---|---|---|---|")
    for benchmark in benchmarks:
        for row in benchmark():
            print(row, flush=True)
