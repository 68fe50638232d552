"""Traces in files. Only data is stored, and reading runs no code that the file names."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from safetensors import SafetensorError

from workbench.atomic import PathLike
from workbench.caching.prefix.reuse import Reuse
from workbench.errors import WorkbenchError
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.partial.served import SeenVocabulary
from workbench.sampling.sampler import Sampler
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.records import Mixed, Record, TakenBack
from workbench.traces.storage import container
from workbench.traces.storage.logit_storage import StoredLogits
from workbench.traces.summary import Alternative, Level, Odds, Summary
from workbench.traces.trace_data import TraceData, TraceT
from workbench.traces.transcript import Event, Transcript

_VOCABULARY = "vocabulary."
_STEP = ("origin", "seconds", "seed", "drawn")
_EVIDENCE = ("ceiling", "log_rest", "log_total", "vocab_size", "others")
_NUMBERS = ("survivors", "odds", "summary", "funnel")
_DAMAGE = (AttributeError, LookupError, RecursionError, SafetensorError, TypeError, ValueError)


def write_trace(trace: TraceData, path: PathLike, top: int | None) -> None:
    """Write `trace` as it stands; one that is still running is saved up to here."""
    reason = trace.finish_reason  # Read first: if the run had ended, all the rest is final.
    records = trace.records[:]
    for index, record in enumerate(records):  # Stored, so that every machine shows what ran.
        if record.logits is not None and record.funnel is None:
            record.describe(trace.player(record.sampler).draw(index))
        if top is not None:
            records[index] = _cut(record, top)
    samplers = {id(sampler): sampler for sampler in (trace.sampler, *(r.sampler for r in records))}
    numbers = {key: number for number, key in enumerate(samplers)}
    description = {
        "meta": trace.meta,
        "seed": trace.seed,
        "record": trace.record,
        "samplers": [sampler.to_json() for sampler in samplers.values()],
        "finish_reason": reason,
        "error": trace.error,
        "transcript": asdict(trace.transcript) if reason and trace.transcript else None,
        "reuse": trace.reuse and asdict(trace.reuse),
        "rounds": trace.rounds[:],
        "steps": [_describe(record, numbers[id(record.sampler)]) for record in records],
    }
    arrays: dict[str, np.ndarray] = {
        "prompt_tokens": np.array(trace.prompt_tokens, np.int32),
        "tokens": np.array([record.token for record in records], np.int32),
    }
    if evidence := [record.evidence for record in records if record.evidence]:
        arrays["evidence.ids"] = np.concatenate([part.ids for part in evidence]).astype(np.int32)
        arrays["evidence.logits"] = np.concatenate([part.logits for part in evidence])
    if isinstance(trace.vocabulary, SeenVocabulary):
        description["seen_vocabulary"] = trace.vocabulary.to_json()
    elif trace.vocabulary is not None:
        arrays |= {_VOCABULARY + name: part for name, part in trace.vocabulary.to_arrays().items()}
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    container.write(path, arrays, [record.logits for record in records if record.logits])


def read_trace(kind: type[TraceT], path: PathLike, memory_budget: int) -> TraceT:
    """What `write_trace` wrote, as an instance of `kind`."""
    try:
        return _rebuild(kind, *container.read(path, memory_budget), memory_budget)
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot open {path}. {error}") from None
    except OSError as error:
        raise WorkbenchError(
            f"Cannot read {path}: {error.strerror or error}. Give a file written by trace.save()."
        ) from error
    except _DAMAGE as error:
        raise WorkbenchError(
            f"{path} is cut short, damaged or not a trace ({error}). "
            "Copy it again, or give a file written by trace.save()."
        ) from error


def _cut(record: Record, top: int) -> Record:
    """The record with only its `top` leading tokens, and those that it wrote and drew."""
    own = record.token, record.drawn
    if record.logits is not None:
        evidence = Evidence.of_logits(record.logits.read(), top, own)
        return replace(record, logits=None, evidence=evidence)
    return replace(record, evidence=record.evidence and record.evidence.cut(top, own))


def _describe(record: Record, sampler: int) -> dict[str, Any]:
    step = {name: getattr(record, name) for name in _STEP} | {"sampler": sampler}
    # A server's step has no numbers beyond those that follow from its evidence.
    step |= {name: None if record.served else getattr(record, name) for name in _NUMBERS}
    step |= {name: kept for name in ("mixed", "taken_back") if (kept := getattr(record, name))}
    if part := record.evidence:
        facts = {name: getattr(part, name) for name in _EVIDENCE} | {"listed": len(part.ids)}
        step |= {"evidence": facts, "sampler_known": record.sampler_known}
    return step


def _records(
    steps: list[dict[str, Any]],
    arrays: dict[str, np.ndarray],
    rows: list[StoredLogits],
    samplers: list[Sampler],
) -> Iterator[Record]:
    remaining, end = rows[::-1], 0
    for token, step in zip(arrays["tokens"].tolist(), steps, strict=True):
        step |= {"sampler": samplers[step["sampler"]], "odds": step["odds"] and Odds(*step["odds"])}
        if "evidence" in step:
            count = (facts := step["evidence"]).pop("listed")
            span, end = slice(end, end + count), end + count
            ids, logits = arrays["evidence.ids"][span], arrays["evidence.logits"][span]
            step["evidence"] = Evidence(ids.astype(np.int64), logits, **facts)
        elif step["summary"]:
            step["logits"] = remaining.pop()
        if step["summary"]:
            *numbers, others = step["summary"]
            step["summary"] = Summary._make([*numbers, tuple(map(Alternative._make, others))])
            step["funnel"] = tuple(map(Level._make, step["funnel"]))
        step["mixed"] = tuple(map(Mixed._make, step.get("mixed", ())))
        step["taken_back"] = tuple(map(TakenBack._make, step.get("taken_back", ())))
        yield Record(token, **step)


def _rebuild(
    kind: type[TraceT], arrays: dict[str, np.ndarray], rows: list[StoredLogits], budget: int
) -> TraceT:
    saved = json.loads(arrays["description"].tobytes())
    parts = {k.removeprefix(_VOCABULARY): v for k, v in arrays.items() if k.startswith(_VOCABULARY)}
    vocabulary = Vocabulary.from_arrays(parts) if parts else None
    if "seen_vocabulary" in saved:
        vocabulary = SeenVocabulary.from_json(saved["seen_vocabulary"])
    samplers = [Sampler.from_json(description) for description in saved["samplers"]]
    prompt = arrays["prompt_tokens"].tolist()
    trace = kind(
        prompt, samplers[0], saved["seed"], vocabulary, saved["meta"], saved["record"], budget
    )
    trace.records.extend(_records(saved["steps"], arrays, rows, samplers))
    trace.reuse = saved["reuse"] and Reuse(**saved["reuse"])
    trace.rounds = saved["rounds"]
    if transcript := saved["transcript"]:
        events = tuple(Event(**event) for event in transcript["events"])
        trace.transcript = Transcript(transcript["text"], events, tuple(transcript["segments"]))
        trace.finish_reason, trace.error = saved["finish_reason"], saved["error"]
    return trace
