"""The decode loop beside mlx-lm's: recording, a batch, speculation, overhead and memory."""

import gc
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step

import workbench as wb
from benchmarks.harness import (
    LARGE,
    SAMPLER,
    SMALL,
    Row,
    endless,
    in_a_new_process,
    main,
    peak_bytes,
    race,
    seconds,
)

GREEDY = wb.Sampler(temperature=0)
STORY = "Once upon a time"
SUBJECTS = "sky sea moon sun river forest desert city road storm winter garden train ship war song"
PASSAGE = (
    "The lighthouse keeper climbed the spiral stairs every evening at dusk. He trimmed the wick, "
    "polished the great lens, and wrote the state of the weather in a leather book. Ships passed "
    "far out on the grey water, and none of their sailors ever learned his name. In winter the "
    "supply boat came only once a month, bringing flour, lamp oil and a bundle of old newspapers."
)
COPY = f"Repeat this passage word for word.\n\n{PASSAGE}"


def recording(model: wb.Model) -> Iterator[Row]:
    """Recording is timed where it happens: it is far smaller than the drift between two runs."""
    run = partial(wb.generate, model, STORY, endless(model, SAMPLER), chat=False, max_tokens=64)
    run(seed=0)
    original, appending = wb.Trace.append, []
    wb.Trace.append = lambda *arguments: appending.append(seconds(lambda: original(*arguments)))
    try:
        total = seconds(partial(run, seed=0))
    finally:
        wb.Trace.append = original
    share = sum(appending) / total
    each = f"{1e6 * statistics.median(appending):.0f} µs a token"
    yield Row("Recording, as a share of decode time", f"{share:.1%}", each, "≤ 5%", share <= 0.05)


def batch(model: wb.Model, stock: wb.Model) -> Iterator[Row]:
    prompts = [model.encode_text(f"{word.title()} stories begin") for word in SUBJECTS.split()]
    length = 16

    def ours() -> None:
        sampler = endless(model, GREEDY)
        wb.generate_batch(model, [wb.Request(p, sampler, max_tokens=length) for p in prompts])

    def theirs() -> None:
        generator = BatchGenerator(stock.module, max_tokens=length, prefill_batch_size=16)
        generator.insert(prompts)
        while generator.next_generated():
            pass
        generator.close()

    tokens = len(prompts) * length
    our_rate, their_rate = tokens / race({"": ours}, rounds=3)[""], tokens / seconds(theirs)
    yield Row(
        f"16 distinct rows × {length} tokens, prefill included",
        f"{our_rate:.0f} tokens/s",
        f"mlx-lm BatchGenerator {their_rate:.1f} ({our_rate / their_rate:.1f}x)",
        "12x",
        our_rate >= 12 * their_rate,
    )


def speculation(
    work: str, model: wb.Model, prompt: str, draft: object, target: float | None = None
) -> Row:
    """Whole calls, the prompt's prefill included."""
    run = partial(wb.generate, model, prompt, GREEDY, max_tokens=72)
    plain, drafted = run(), run(draft=draft)
    assert plain.tokens == drafted.tokens
    times = race({"plain": run, "draft": partial(run, draft=draft)}, rounds=3, warm_up=False)
    ratio, report = times["plain"] / times["draft"], wb.speculation_report(drafted)
    return Row(
        work,
        f"{ratio:.2f}x plain decoding",
        f"{report.acceptance:.0%} accepted, {report.tokens_per_round:.1f} tokens a round",
        f"{target}x" if target else "",
        ratio >= target if target else None,
    )


def overhead(stock: wb.Model) -> Row:
    """The median time from one token to the next, in runs that take turns."""
    prompt, length = stock.encode_text(STORY), 16

    def gaps(tokens: Iterator[object]) -> list[float]:
        times = [time.perf_counter() for _ in tokens]
        mx.synchronize()  # mlx-lm leaves a pass running, which the next contender would wait for.
        return [later - earlier for earlier, later in pairwise(times[1:])]

    our_gaps, their_gaps = [], []
    for _ in range(5):
        our_gaps += gaps(wb.stream(stock, prompt, endless(stock, GREEDY), max_tokens=length))
        their_gaps += gaps(generate_step(mx.array(prompt), stock.module, max_tokens=length))
    ours, theirs = statistics.median(our_gaps), statistics.median(their_gaps)
    return Row(
        "Stock MLX (kernels off), fully traced, for each token",
        f"{1e3 * ours:.1f} ms",
        f"mlx-lm generate_step {1e3 * theirs:.1f} ms ({ours / theirs - 1:+.1%})",
        "within 5%",
        ours <= 1.05 * theirs,
    )


def peak_of_a_long_run() -> int:
    model = wb.load(SMALL)
    wb.generate(model, STORY, endless(model, SAMPLER), max_tokens=512, seed=0)
    return peak_bytes()


def growth_over_many_runs() -> int:
    model, peaks = wb.load(SMALL), []
    for runs in (100, 1000):
        for seed in range(runs):
            wb.generate(model, [1 + seed], endless(model, SAMPLER), max_tokens=2, seed=seed)
        gc.collect()
        peaks.append(peak_bytes())
    return peaks[1] - peaks[0]


def memory() -> Iterator[Row]:
    peak = in_a_new_process(peak_of_a_long_run) / 1e9
    yield Row("Peak memory, 512 traced tokens", f"{peak:.2f} GB", "", "1.5 GB", peak <= 1.5)
    growth = in_a_new_process(growth_over_many_runs) / 1e6
    yield Row(
        "Growth of the peak over 1,000 runs", f"{growth:.1f} MB", "", "under 10 MB", growth < 10
    )


def run() -> Iterator[Row]:
    model, stock = wb.load(SMALL), wb.load(SMALL, kernels=False, dtype="float32")
    yield from recording(model)
    yield from batch(model, stock)
    yield overhead(stock)
    del stock
    yield speculation("Lookup, copying a passage", model, COPY, "lookup", target=1.5)
    question = "Why is the sky blue?"
    yield speculation("Lookup, with nothing to copy", model, question, "lookup")
    yield speculation("SmolLM2-135M drafting for 360M", wb.load(LARGE), question, model)
    yield from memory()


if __name__ == "__main__":
    main(run)
