"""A trace as coloured text."""

from collections.abc import Sequence

from workbench.sampling.partial.unknown import bounds
from workbench.traces.step import Step
from workbench.traces.summary import Alternative
from workbench.traces.trace import Trace
from workbench.views import text, theme
from workbench.views.sampling.sampler import sampler_html, settings_line
from workbench.views.theme import Html, number, percent, tag
from workbench.views.traces.steering import steering_facts, steering_note, struck

_LINES = 6  # Of alternatives, as text.css lays them out.
_SHORT_PROMPT = 240


def trace_html(trace: Trace) -> Html:
    """The text coloured by surprise, with each token's alternatives on hover."""
    steps = list(text.pieces(trace))
    peak = max((step for step, _ in steps), key=lambda step: bounds(step.surprise)[0], default=None)
    spans = (theme.join([struck(s), _hoverable(s, piece, s is peak)]) for s, piece in steps)
    marks = {mark for step, _ in steps for mark in (*text.marks_of(step), *_impossible(step))}
    return theme.card(
        "Trace",
        _prompt(trace),
        tag("div", text.passage(spans), cls="wb-reader") if steps else theme.muted("No tokens."),
        theme.row(text.key(marks), theme.muted("Hover a token for its rivals.")),
        *_notes(trace),
        steering_note(trace),
        _speculation(trace) if trace.rounds else None,
        facts=facts_of(trace),
        css=text.CSS,
    )


def trace_page(trace: Trace) -> str:
    """A standalone HTML document."""
    return theme.page("Trace", trace_html(trace), sampler_html(trace.sampler))


def facts_of(trace: Trace) -> list[str]:
    """What made the trace and how it ended."""
    settings = settings_line(trace.sampler) if trace.sampler_known else "settings unknown"
    facts = [text.model_name(trace), settings, *steering_facts(trace), seed_fact(trace)]
    facts.append(f"{len(trace):,} tokens, {text.ending(trace)}")
    if policy := trace.meta.get("policy"):
        facts.append(f"lossy cache: {policy}")
    return [fact for fact in facts if fact]


def leaders(step: Step, count: int) -> Sequence[Alternative]:
    """At most `count` of a step's alternatives, its own token among them."""
    others = [other for other in step.alternatives if other.id != step.token][: count - 1]
    return [other for other in step.alternatives if other in others or other.id == step.token]


def _hoverable(step: Step, piece: str, peak: bool) -> Html:
    lines = [f"step {step.index} · {step.surprise:.2f} nats · {number(step.survivors)} left"]
    if step.recorded:
        rivals = leaders(step, _LINES)
    else:
        rivals = [Alternative(step.token, step.text, step.raw_prob, step.final_prob, None)]
    lines.append(f"  {'mix' if step.mixed else 'model':>6} {'final':>13}")
    for token, label, raw, final, remover in rivals:
        outcome = f"✕ {remover}" if remover and not final else percent(final)
        outcome = outcome if len(outcome) <= 13 else f"{outcome:.12}…"
        mark = "▸" if token == step.token else " "
        lines.append(f"{mark} {percent(raw):>6} {outcome:>13}  \u2068{theme.visible(label)}\u2069")
    widths = [bounds(rival.raw_prob)[0] for rival in rivals] + [0] * (_LINES - len(rivals))
    bars = ",".join(f"{width:.0%} 18px" for width in widths)
    classes = [*_impossible(step), *["peak"] * peak]
    return text.span(step, piece, *classes, tip="\n".join(lines), style=f";--bars:{bars}")


def _impossible(step: Step) -> list[str]:
    return [] if step.final_prob else ["impossible"]


def seed_fact(trace: Trace) -> str | None:
    """The seed, if it had a part in the text."""
    seeded = trace.finish_reason != "scored" and trace.meta.get("seed_known", True)
    return f"seed {trace.seed}" if seeded else None


def _prompt(trace: Trace) -> Html:
    prompt = text.prompt_text(trace)
    if not prompt:
        return Html("")
    shown = theme.prose(prompt)
    if len(prompt) > _SHORT_PROMPT or prompt.count("\n") > 2:
        shown = theme.details(f"Prompt of {len(trace.prompt_tokens):,} tokens", shown)
    return tag("div", shown, cls="wb-asked")


def _notes(trace: Trace) -> list[Html]:
    notes = [theme.note(trace.error, kind="error")] if trace.error else []
    notes += [
        theme.warning(f"A tool call was kept as text: {event.error}")
        for event in trace.events
        if event.error
    ]
    if impossible := trace.impossible:
        count = f"{len(impossible):,} of these {len(trace):,} tokens"
        notes.append(theme.warning(f"The sampler could never draw {count}."))
    if trace.unrecorded():
        notes.append(theme.note("Made with record=False, so there are no alternatives to show."))
    if trace.partial and not _spells_its_text(trace):
        said = "The tokens that the server reported do not spell all of its text, which was: "
        notes.append(theme.warning(said, theme.prose(trace.text)))
    if trace.partial:
        notes.append(tag("div", theme.muted(_evidence(trace))))
    if reuse := trace.reuse:
        served = f"The cache served {reuse.reused:,} of {reuse.prompt_length:,} prompt tokens."
        notes.append(theme.muted(f"{served} {reuse.why}"))
    return notes


def _spells_its_text(trace: Trace) -> bool:
    words = trace.vocabulary
    return not (words and trace[-1].served) or trace.text.strip() in words.decode(trace.tokens)


def _evidence(trace: Trace) -> str:
    listed = [step.evidence for step in trace if step.evidence]
    most, unseen = max(len(e.ids) for e in listed), sum(e.unseen for e in listed) / len(listed)
    said = f"Steps list up to {most:,} tokens. On average {percent(unseen)} of the mass is unseen."
    return said + " The draws were the server's." * trace[-1].served


def _speculation(trace: Trace) -> Html:
    # These import MLX, which showing a saved trace does not otherwise need.
    from workbench.generation.drafts.report import speculation_report
    from workbench.views.generation.speculation import speculation_stats

    return speculation_stats(speculation_report(trace))
