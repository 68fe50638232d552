"""`wb.probe`: every experiment in turn."""

import sys
import time

from workbench.errors import WorkbenchError, whole_number
from workbench.servers.probing import caching, defaults, dialect, filters, penalties
from workbench.servers.probing.penalties import PENALTIES
from workbench.servers.probing.report import Probe
from workbench.servers.probing.trials import Trials
from workbench.servers.server import Server


def probe(server: Server, *, max_requests: int = 300, progress: bool = True) -> Probe:
    """Find by experiment which settings a server honours, in what order, and what it adds.

    It says first how many requests it may send. Questions that they do not reach have the answer
    "could not tell".
    """
    if not isinstance(server, Server):
        raise WorkbenchError(f"probe takes a server from wb.connect, not {server!r:.60}.")
    max_requests = whole_number("max_requests", max_requests, 40)
    if progress:
        print(f"Probing {server} with at most {max_requests} short requests.", file=sys.stderr)
    started, trials = time.perf_counter(), Trials(server.api, max_requests)
    opening = filters.find_opening(trials)
    trials.find("seed", "draws vary", filters.draws_vary, opening)
    for name in trials.settings:
        if name in (*PENALTIES, "dry_multiplier"):
            trials.find("settings", name, penalties.honours, name)
        else:
            trials.find("settings", name, filters.honours, name, opening)
    for pair in filters.PAIRS:
        trials.find("order", " before ".join(pair), filters.comes_first, pair, opening)
    if working := [name for name in PENALTIES if trials.found(name)]:
        for name in working:
            trials.find("history", f"{name} sees the prompt", penalties.sees_prompt, name)
        trials.find("history", "default window", penalties.window)
        if "repeat_last_n" in server.api.settings:
            trials.find("settings", "repeat_last_n", penalties.honours_window)
    trials.find("dialect", "dialect", dialect.which_fits)
    trials.find("seed", "one seed, one text", defaults.one_seed_one_text)
    defaults.find_defaults(trials)
    # Last, since requests at once leave the server's cache in a state that no rerun repeats.
    trials.find("cache", "rounding", caching.rounding)
    trials.find("cache", "warm prompt cache", caching.warm)
    trials.find("cache", "concurrent requests", caching.concurrent)
    findings = tuple(trials.findings.values())
    return Probe(str(server), findings, trials.requests, time.perf_counter() - started)
