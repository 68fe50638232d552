"""Timing and reporting that every benchmark shares."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import workbench as wb

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
SAMPLER = wb.Sampler(temperature=0.8, top_p=0.9, repeat_penalty=1.1)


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


def endless(model: wb.Model, sampler: wb.Sampler) -> wb.Sampler:
    """The sampler with no way to end, so that contenders write equally many tokens."""
    return sampler.replace(logit_bias=dict.fromkeys(model.eos_ids, -1e4))


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux a child's ru_maxrss starts from its parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def in_a_new_process(work: Callable[..., int], *arguments: object) -> int:
    """The result of a call whose peak of memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(*benchmarks: Callable[[], Iterable[Row]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Workbench | Beside | Target | |\n|---|---|---|---|---|")
    for benchmark in benchmarks:
        for row in benchmark():
            print(row, flush=True)
