"""One model's share of a call to `wb.sweep`: what is left to run, and keeping what is done."""

import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.sweeps.cluster import run_on_cluster
from workbench.experiments.sweeps.own_code import with_probes, with_stored_ids
from workbench.experiments.sweeps.plan import Plan, Variant
from workbench.experiments.sweeps.prompts import SweepPrompt
from workbench.experiments.sweeps.remote_jobs import run_remotely
from workbench.experiments.sweeps.results import LabelledRun, SweepResults
from workbench.experiments.sweeps.scheduling import Progress, SweepJob, Work, run_jobs
from workbench.experiments.sweeps.store import Store, open_store
from workbench.generation.remote import Remote
from workbench.models.model import Model
from workbench.progress import progress_bar

CHECKPOINT_SECONDS = 30  # The most that `kill -9` loses of the runs under way.
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(eq=False)
class Session:
    model: Model | Remote
    plan: Plan
    prompts: Sequence[SweepPrompt]
    seeds: Sequence[int]
    folder: Path | None
    runs: dict[RunKey, SweepRun] = field(default_factory=dict)  # Ended or unfinished.

    def run(self, executor: Any, max_bytes: int | None, draft: Any, progress: bool) -> SweepResults:
        """Make every run that the store lacks."""
        model, started, computed = self.model, time.perf_counter(), 0
        if isinstance(model, Model) and (self.folder or executor is not None):
            self.plan = with_probes(model, self.plan, self.prompts)
        with open_store(self.folder, model, self.plan) if self.folder else nullcontext() as store:
            if store:
                self.plan = with_stored_ids(model, self.plan, store.variants, store.runs.values())
                store.describe(self.plan)
            jobs = self._jobs(store.runs if store else {})
            resumed = sum(not run.unfinished for run in self.runs.values())
            if jobs:
                if isinstance(model, Remote):
                    reports = run_remotely(model, jobs)
                elif executor is None:
                    reports = run_jobs(model, jobs, max_bytes, draft)
                else:
                    reports = run_on_cluster(executor, model, self.plan, jobs, max_bytes, draft)
                computed = self._collect(reports, resumed, resumed + len(jobs), store, progress)
        rows = [LabelledRun(v, _run_of(prompt, self.runs[key])) for key, prompt, v in self._cells()]
        if all(run.failed for _, run in rows):
            raise WorkbenchError(f"Every run failed, the first with {rows[0].run.error}")
        separately = sum(map(self._positions_alone, jobs))
        work = Work(len(jobs), resumed, computed, separately, time.perf_counter() - started)
        return SweepResults.of(self.plan, rows, model=model, work=work, store=self.folder)

    def save_to(self, folder: Path) -> None:
        """Put the work of a sweep that had no store into a new one."""
        with open_store(folder, self.model, self.plan) as store:
            store.describe(self.plan)
            store.add(list(self.runs.values()))
            store.save_unfinished()

    def _cells(self) -> Iterator[tuple[RunKey, SweepPrompt, Variant]]:
        for prompt, variant, seed in product(self.prompts, self.plan.variants, self.seeds):
            yield RunKey(prompt.id, variant.id, seed), prompt, variant

    def _jobs(self, stored: Mapping[RunKey, SweepRun]) -> list[SweepJob]:
        """Take over the stored runs that are wanted, and give a job for each that has not ended."""
        jobs = {}
        for key, prompt, variant in self._cells():
            if run := stored.get(key):
                self.runs[run.key] = run
            if not run or run.unfinished:
                request = self.plan.request(prompt.given, variant, key.seed)
                jobs[key] = SweepJob(key, request, prompt, run.tokens if run else ())
        return list(jobs.values())

    def _positions_alone(self, job: SweepJob) -> int:
        """The positions that the model reads for a run on its own, less any that a ban undid."""
        if not ((tokens := self.runs[job.key].tokens) and isinstance(self.model, Model)):
            return 0
        others = job.request.other_prompts(self.model, own := job.prompt.encoded)
        prompts = [own.tokens, *(ids for model, ids in others if model is self.model)]
        return sum(len(prompt) + len(tokens) - 1 for prompt in prompts)

    def _collect(
        self,
        reports: Generator[Progress, None, None],
        done: int,
        total: int,
        store: Store | None,
        progress: bool,
    ) -> int:
        """Keep runs as they finish, and return the positions computed."""
        # Runs finish in bursts, so the bar counts parts of runs too, and goes by the average rate.
        look: dict[str, Any] = {"miniters": 0, "smoothing": 0, "bar_format": _BAR}
        bar = progress_bar(total=total, initial=done, disable=not progress, **look)
        computed, failed, report, saved_at = 0, 0, Progress([], 0), time.monotonic()
        try:
            with closing(reports), bar:
                for report in reports:
                    self._keep(report.runs, store)
                    if store and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                        self._keep(report.started(), store)
                        store.save_unfinished()
                        saved_at = time.monotonic()
                    done, computed = done + len(report.runs), computed + report.computed
                    failed += sum(run.failed for run in report.runs)
                    failures = f", {failed:,} failed" if failed else ""
                    bar.set_postfix_str(f"{done:,} of {total:,} runs{failures}", refresh=False)
                    bar.update(done + report.under_way - bar.n)
        finally:
            self._keep(report.runs, store)  # An interrupt may have come while they were saved.
            self._keep(report.started(), store)
            if store:
                store.save_unfinished()
        return computed

    def _keep(self, runs: Sequence[SweepRun], store: Store | None) -> None:
        """Keep those that have got further than what is kept of them."""

        def reach(run: SweepRun | None) -> float:
            return -1 if run is None else len(run.tokens) if run.unfinished else math.inf

        new = [run for run in runs if reach(run) > reach(self.runs.get(run.key))]
        if store:
            store.add(new)
        self.runs |= {run.key: run for run in new}


def _run_of(prompt: SweepPrompt, run: SweepRun) -> SweepRun:
    """`run` with the prompt as this row gave it: a repeat or an earlier call may differ."""
    fields = prompt.run_fields
    same = all(getattr(run, name) == value for name, value in fields.items())
    return run if same else replace(run, **fields)
