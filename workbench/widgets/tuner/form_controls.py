"""The tuner's form as controls: the prompt's row, and the conversation that unfolds under it."""

import re

from workbench.views import theme
from workbench.views.theme import Html, tag
from workbench.widgets.controls import PRIMARY, button, checkbox, labelled, menu, text_box, toolbar
from workbench.widgets.tuner.form import Form
from workbench.widgets.tuner.state import NO_TOKENIZER, TunerState

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def form_html(tuner: TunerState, unfolded: bool) -> Html:
    """Everything that Generate sends, then its buttons."""
    form, obstacle, editable = tuner.form, tuner.obstacle(), tuner.takes_text
    help = NO_TOKENIZER if tuner.model and not editable else "The prompt"
    prompt = text_box(
        "Prompt", help, ("edit", "prompt"), form.prompt, lines=True, enabled=editable, hint="Prompt"
    )
    fold = theme.join(["▾ " if unfolded else "▸ ", "Chat", _summary(form)])
    write = obstacle or "Write a new text with this setting"
    generate = button("Generate", write, ("generate",), PRIMARY, obstacle is None)
    stop = button("Stop", "Stop writing and keep the text so far", ("stop",), enabled=tuner.busy)
    run = toolbar(
        button(fold, "System prompt, earlier turns, start of the answer, stop strings", ("chat",)),
        _number(tuner, "seed", "The same seed writes the same text. Empty for a new one.", "seed"),
        _number(tuner, "tokens", "The most tokens in the text, a branch's too", "max_tokens"),
        toolbar(generate, stop),
    )
    top = tag("div", prompt, run, cls="wb-top")
    return theme.join([top, _conversation(tuner, editable) if unfolded else None])


def stop_strings(typed: str) -> tuple[str, ...]:
    """The strings in the stop box: one on each line, with backslash escapes."""
    meant = {escape: character for character, escape in _ESCAPES.items()}
    lines = filter(None, typed.split("\n"))
    return tuple(re.sub(r"\\.", lambda match: meant.get(match[0], match[0]), s) for s in lines)


def _number(tuner: TunerState, name: str, help: str, field: str) -> Html:
    value, enabled = getattr(tuner.form, field), tuner.model is not None
    return labelled(name, text_box(name, help, ("number", field), value, enabled=enabled))


def _summary(form: Form) -> Html | None:
    """What the folded conversation holds, so that nothing is sent unseen."""
    held = {
        "system": form.system,
        f"{len(form.turns)} turn{'s' * (len(form.turns) > 1)}": form.turns,
        "answer": form.answer,
        "stop": form.stop or form.stop_token_ids,
        "min tokens": form.min_tokens,
        "ignore EOS": form.ignore_eos,
        "no template": form.chat is False,
    }
    names = [name for name, value in held.items() if value]
    return theme.muted(f": {', '.join(names)}") if names else None


def _conversation(tuner: TunerState, editable: bool) -> Html:
    form = tuner.form

    def line(name: str, help: str, call: tuple, value: object, live: bool = True) -> Html:
        box = text_box(name, help, call, value, live=live, lines=True, enabled=editable, hint=help)
        return labelled(name, box)

    rows = [line("system", "The system prompt", ("edit", "system"), form.system)]
    for index, turn in enumerate(form.turns):
        box = line(turn["role"], "A turn before the prompt", ("turn", index), turn.get("content"))
        drop = button("✕", f"Remove turn {index + 1}", ("drop_turn", index), "wb-tool", editable)
        rows.append(tag("div", box, drop, cls="wb-turn"))
    stops = "\n".join(string.translate(str.maketrans(_ESCAPES)) for string in form.stop)
    ends = "Stop strings, one a line, such as \\n\\n"
    templates = [("as the model prefers", None), ("on", True), ("off", False)]
    template = menu("template", "The chat template", ("edit", "chat"), templates, form.chat)
    keep = "Make this prompt and its text earlier turns, ready for the next prompt"
    typed = " ".join(map(str, form.stop_token_ids))
    ids = text_box("stop ids", "Tokens that end the text", ("stop_ids",), typed, live=False)
    eos = checkbox("ignore EOS", "Write past an end token", ("edit", "ignore_eos"), form.ignore_eos)
    actions = toolbar(
        labelled("template", template),
        labelled("stop ids", ids),
        _number(tuner, "min tokens", "The fewest tokens in the text", "min_tokens"),
        labelled("ignore EOS", eos),
        button("Add turn", "Add a turn before the prompt", ("add_turn",), enabled=editable),
        button("Reply to this text", keep, ("reply",), enabled=editable and bool(tuner.trace)),
    )
    return tag(
        "div",
        tag("div", *rows),
        labelled("user", theme.muted("The prompt, above")),
        line("answer", "The start of the answer, to go on from", ("edit", "answer"), form.answer),
        line("stop", ends, ("stops",), stops, live=False),
        actions,
        cls="wb-conversation",
    )
