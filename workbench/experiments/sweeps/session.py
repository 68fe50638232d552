"""One model's share of a call to `wb.sweep`: what is left to run, and keeping what is done."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.experiments.analysis.scoring import Scoring
from workbench.experiments.analysis.selection import distinct_positions
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.sweeps.cluster import run_on_cluster
from workbench.experiments.sweeps.own_code import with_probes, with_stored_ids
from workbench.experiments.sweeps.plan import Plan, Variant
from workbench.experiments.sweeps.remote_jobs import run_remotely
from workbench.experiments.sweeps.results import LabelledRun, SweepResults
from workbench.experiments.sweeps.scheduling import Job, Progress, Work, run_jobs
from workbench.experiments.sweeps.store import Store, open_store
from workbench.generation.remote import Remote
from workbench.models.model import Model
from workbench.models.text.prompts import Prompt
from workbench.progress import progress_bar

CHECKPOINT_SECONDS = 30  # The most that `kill -9` loses of the runs under way.
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class Session:
    """`prompts` are each one's id, plain form and tokens, with any repeats."""

    def __init__(
        self,
        model: Model | Remote,
        plan: Plan,
        prompts: Sequence[tuple[str, Any, Prompt]],
        seeds: Sequence[int],
        draft: Any,
    ) -> None:
        self._draft = draft
        self.model, self.plan, self._prompts, self._seeds = model, plan, prompts, seeds
        self._encoded: Mapping[str, Prompt] = {key: tokens for key, _, tokens in prompts}
        texts = [tuple(prompt.tokens) for prompt in self._encoded.values()]
        self._unshared = math.nan  # What a server computes is unknown.
        if isinstance(model, Model):
            self._unshared = distinct_positions(texts, len(texts)) / sum(map(len, texts))
        self.runs: dict[RunKey, SweepRun] = {}
        self.unfinished: dict[RunKey, SweepRun] = {}

    def run(
        self, folder: Path | None, executor: Any, max_bytes: int | None, progress: bool
    ) -> SweepResults:
        """Make every run that the store in `folder` lacks."""
        started = time.perf_counter()
        if isinstance(self.model, Model) and (folder is not None or executor is not None):
            tokens = {key: prompt.tokens for key, prompt in self._encoded.items()}
            self.plan = with_probes(self.model, self.plan, tokens)
        with ExitStack() as stack:
            store = None
            if folder is not None:
                store = stack.enter_context(open_store(folder, self.model, self.plan))
                self._resume(store)
            resumed, computed, cells = len(self.runs), 0, self._cells()
            jobs = {key: self._job(key, *rest) for key, *rest in cells if key not in self.runs}
            if jobs:
                listed = list(jobs.values())
                if isinstance(self.model, Remote):
                    reports = run_remotely(self.model, listed)
                elif executor is None:
                    reports = run_jobs(self.model, listed, max_bytes)
                else:
                    reports = run_on_cluster(executor, self.model, self.plan, listed, max_bytes)
                computed = self._collect(reports, len(jobs), store, progress)
        runs = self.runs
        if all(run.failed for run in runs.values()):
            raise WorkbenchError(
                f"Every run failed, the first with {next(iter(runs.values())).error}"
            )
        separately = sum(self._alone(job, len(runs[key].tokens)) for key, job in jobs.items())
        work = Work(len(jobs), resumed, computed, separately, time.perf_counter() - started)
        rows = [LabelledRun(v, self._with_prompt(runs[key], prompt)) for key, prompt, v in cells]
        scoring = Scoring([run for _, run in rows])
        return SweepResults(self.plan, dict(enumerate(rows)), scoring, self.model, work, folder)

    def _alone(self, job: Job, tokens: int) -> int:
        """The positions that the model reads for a run on its own, less any that a ban undid."""
        if not (tokens and isinstance(self.model, Model)):
            return 0
        others = job.request.other_prompts(self.model, job.prompt)
        prompts = [job.prompt.tokens, *(ids for model, ids in others if model is self.model)]
        return sum(len(prompt) + tokens - 1 for prompt in prompts)

    def save_to(self, folder: Path) -> None:
        """Put the work of a sweep that had no store into a new one."""
        with open_store(folder, self.model, self.plan) as store:
            store.describe(self.plan)
            store.add(list(self.runs.values()))
            store.keep_unfinished(self.unfinished.values())

    def _with_prompt(self, run: SweepRun, prompt: Any) -> SweepRun:
        columns = self.plan.columns.get(run.key.prompt_id, {})
        length = len(self._encoded[run.key.prompt_id].tokens)
        return replace(
            run, prompt=prompt, columns=columns, prompt_positions=length * self._unshared
        )

    def _cells(self) -> list[tuple[RunKey, Any, Variant]]:
        return [
            (RunKey(prompt_id, variant.id, seed), prompt, variant)
            for prompt_id, prompt, _ in self._prompts
            for variant in self.plan.variants
            for seed in self._seeds
        ]

    def _job(self, key: RunKey, prompt: Any, variant: Variant) -> Job:
        request = self.plan.request(prompt, variant, key.seed, record=False)
        if self._draft is not None:
            request = replace(request, draft=self._draft)
        written = self.unfinished[key].tokens if key in self.unfinished else ()
        graded = self.plan.columns.get(key.prompt_id, {}).get("expected") is not None
        return Job(key, request, self._encoded[key.prompt_id], written, with_confidence=graded)

    def _resume(self, store: Store) -> None:
        stored = (store.unfinished | store.runs).values()
        self.plan = with_stored_ids(self.model, self.plan, store.variants, stored)
        store.describe(self.plan)
        for key, _, _ in self._cells():
            if (run := store.runs.get(key)) and not run.failed:
                self.runs[key] = run
            elif key in store.unfinished:
                self.unfinished[key] = store.unfinished[key]

    def _collect(
        self,
        reports: Generator[Progress, None, None],
        new: int,
        store: Store | None,
        progress: bool,
    ) -> int:
        """Keep runs as they finish, and return the positions computed."""
        runs = self.runs
        computed, failed, total = 0, 0, len(runs) + new
        # Runs finish in bursts, so the bar counts parts of runs too, and goes by the average rate.
        look: dict[str, Any] = {"miniters": 0, "smoothing": 0, "bar_format": _BAR}
        bar = progress_bar(total=total, initial=len(runs), disable=not progress, **look)
        report, saved_at = Progress([], 0), time.monotonic()
        try:
            with closing(reports), bar:
                for report in reports:
                    self._keep(report.runs, store)
                    if store and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                        self._checkpoint(report, store)
                        saved_at = time.monotonic()
                    computed += report.computed
                    failed += sum(run.failed for run in report.runs)
                    status = f"{len(runs):,} of {total:,} runs" + f", {failed:,} failed" * (
                        failed > 0
                    )
                    bar.set_postfix_str(status, refresh=False)
                    bar.update(len(runs) + report.under_way - bar.n)
        finally:
            if any(run.key not in runs for run in report.runs):  # Interrupted while saving them.
                self._keep(report.runs, store)
            self._checkpoint(report, store)
        return computed

    def _keep(self, ended: Sequence[SweepRun], store: Store | None) -> None:
        ended = [self._with_prompt(run, run.prompt) for run in ended]
        if store:
            store.add(ended)
        self.runs |= {run.key: run for run in ended}

    def _checkpoint(self, report: Progress, store: Store | None) -> None:
        started = [run for run in report.started() if run.key not in self.runs]
        self._keep([run for run in started if not run.unfinished], store)
        self.unfinished |= {run.key: run for run in started if run.unfinished}
        if store:
            store.keep_unfinished(self.unfinished.values())
