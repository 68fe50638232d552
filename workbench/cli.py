"""The `workbench` command. Each subcommand imports what it needs, so that help is instant."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.atomic import writable_path, write_text
from workbench.bundled import bundled_folder, copy_bundled
from workbench.errors import WorkbenchError, suggestion
from workbench.sampling.engines.dialects import ENGINES, engine_named
from workbench.sampling.setting import Setting
from workbench.sampling.stages.catalogue import SETTINGS, STAGES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FOLDER = "~/workbench-lab"
_MODEL_HELP = "hub id, folder or tiny:NAME (default: %(default)s)"
_KEY = "WORKBENCH_API_KEY"  # Not a flag, which other users and the shell's history would see.
_NOT_FLAGS = {"run", "prompt", "first", "second", "folder", "file", "url"}
_INTERRUPTED = 130  # As shells report Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = sorted(map(_flag, vars(args).keys() - _NOT_FLAGS))
        flag = unknown[0].partition("=")[0]
        hint = suggestion(flag, flags) if flag[:1] == "-" else "Quote text that has spaces."
        parser.error(f"Unknown argument {flag}. {hint}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every character.
        sys.stdout.reconfigure(errors="replace")
    try:
        for output in ("html", "save", "csv"):  # Before any work that a mistyped path would lose.
            if path := vars(args).get(output):
                writable_path(path)
        return args.run(args)
    except WorkbenchError as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("workbench", description=wb.__doc__.split("\n")[0])
    parser.add_argument("--version", action="version", version=wb.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    lab = commands.add_parser("lab", help="open the notebooks in JupyterLab")
    lab.set_defaults(run=_lab)
    lab.add_argument(
        "folder",
        nargs="?",
        default=DEFAULT_FOLDER,
        help="where your copies live; none is ever overwritten (default: %(default)s)",
    )
    lab.add_argument("--port", type=int, help="listen on this port of 127.0.0.1")
    lab.add_argument("--no-browser", action="store_true", help="only print the address")

    trace = commands.add_parser(
        "trace",
        help="generate, and show why each token was chosen",
        usage="%(prog)s PROMPT [options] [sampler flags]",
    )
    trace.set_defaults(run=_trace)
    _add_trace_arguments(trace)

    sweep = commands.add_parser("sweep", help="run the sweep that a file describes")
    sweep.set_defaults(run=_sweep)
    sweep.add_argument("file", help="see data/sweeps for an example")
    sweep.add_argument("--store", metavar="FOLDER", help="where runs are kept, and resumed from")
    sweep.add_argument("--csv", metavar="FILE", help="also write a row for each run")

    probe = commands.add_parser("probe", help="find out what a running server really does")
    probe.set_defaults(run=_probe)
    probe.add_argument("url", help="such as http://localhost:11434; a key is read from " + _KEY)
    probe.add_argument("--model", help="needed where the server has several")
    probe.add_argument("--max-requests", type=int, default=300, metavar="N", help="default: 300")
    probe.add_argument("--html", metavar="FILE", help="write the report as a web page")

    compare = commands.add_parser("compare", help="measure how far a model is from its original")
    compare.set_defaults(run=_compare)
    compare.add_argument("first", metavar="A", help="the original: hub id, folder or tiny:NAME")
    compare.add_argument("second", metavar="B", help="its conversion, fine-tune or port")
    compare.add_argument(
        "--texts", metavar="FILE", help="as for wb.load_prompts (default: some bundled openings)"
    )
    compare.add_argument("--preset", metavar="FILE", help="the sampler (default: A's own)")
    compare.add_argument("--html", metavar="FILE", help="write the comparison as a web page")
    _add_kernels_flag(compare)

    check = commands.add_parser("check", help="test the promises and the speed on this machine")
    check.set_defaults(run=_check)
    check.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=_MODEL_HELP)
    _add_kernels_flag(check)
    return parser


def _add_kernels_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernels", default=True, help="on a CPU, use the fast kernels", **_SWITCH)


def _add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="a user turn, if the model has a chat template")
    add("--model", default=DEFAULT_MODEL, help=_MODEL_HELP)
    add("--preset", metavar="FILE", help="a preset to start from; flags override it")
    add("--preset-model", metavar="NAME", help="which model, if the preset sets up several")
    add("--engine", metavar="NAME", help=f"sample as one of {', '.join(ENGINES)}")
    for name, (kind, text) in _RUN_OPTIONS.items():
        add(_flag(name), help=text, **kind)
    _add_kernels_flag(parser)
    add("--html", metavar="FILE", help="write the trace as a web page")
    add("--save", metavar="FILE", help="write the trace for wb.load_trace")
    declared = set()  # Some stages share a setting.
    for stage in STAGES.values():
        group = parser.add_argument_group(stage.name)
        for name, setting in stage.settings.items():
            if name not in declared:
                declared.add(name)
                text = setting.help.replace("%", "%%")
                group.add_argument(_flag(name), help=text, **_flag_options(setting))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag_options(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return _SWITCH
    if setting.parse:
        return _JSON
    return {"type": setting.kind, "metavar": "N" if setting.kind is int else "X"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"""{text} is not JSON. Write a list as '[13, 198]', and a mapping as """
            """'{"13": -5, "198": "-inf"}'."""
        ) from None


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_JSON: dict[str, Any] = {"type": _json, "metavar": "JSON"}
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_NUMBER: dict[str, Any] = {"type": float, "metavar": "X"}
_TEXT: dict[str, Any] = {"metavar": "TEXT"}
_RUN_OPTIONS = {
    "max_tokens": (_COUNT, "default: the preset's, or 256"),
    "min_tokens": (_COUNT, "do not end within this many tokens"),
    "seed": (_COUNT, "default: a fresh one, which is shown"),
    "stop": (_TEXT | {"action": "append"}, "end at this text in the answer; repeatable"),
    "stop_in_thinking": (_SWITCH, "seek --stop in thinking and tool calls too"),
    "stop_token_ids": (_JSON, "end at any of these tokens"),
    "ignore_eos": (_SWITCH, "go on after an EOS token"),
    "chat": (_SWITCH, "apply the chat template"),
    "think": (_SWITCH, "let a reasoning model think"),
    "think_budget": (_COUNT, "close the thinking after this many tokens"),
    "tools": (_JSON, "a list of tools' descriptions"),
    "template_options": (_JSON, "variables of the chat template"),
    "json_schema": (_JSON, "a schema, or a response_format, for the answer"),
    "regex": (_TEXT, "a pattern for the answer"),
    "choices": (_JSON, "a list of the answers allowed"),
    "gbnf": (_TEXT, "a grammar for the answer, in llama.cpp's notation"),
    "ban": (_TEXT | {"action": "append"}, "keep this phrase out of the text; repeatable"),
    "negative_prompt": (_TEXT, "a prompt to steer away from"),
    "guidance_scale": (_NUMBER, "how far; 1 is off"),
    "amateur": ({"metavar": "MODEL"}, "a weaker model to steer away from"),
    "contrast": (_NUMBER, "how far; 0 is off"),
}


def _show(text: str) -> bool:
    """Write `text` at once. False if its reader has just gone, as `head` does."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("w") as nowhere:  # Later writes, and the flush at exit, pass.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return False
    return True


def _report(result: Any, html: str | None) -> int:
    _show(f"{result}\n")
    if html:
        result.to_html(html)
    return 0


def _lab(args: argparse.Namespace) -> int:
    home = Path(args.folder).expanduser().resolve()
    added = copy_bundled(home)
    print(f"Your notebooks are in {home} ({len(added)} new files).", flush=True)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--ServerApp.root_dir={home}"),
        "--LabApp.default_url=/lab/tree/notebooks/01-tour.ipynb",
        *["--no-browser"] * args.no_browser,
        *[f"--port={args.port}"] * (args.port is not None),
        *["--allow-root"] * (os.geteuid() == 0),  # In a container there is often no other user.
    ]
    os.execv(sys.executable, command)


def _model(args: argparse.Namespace, argument: str = "model") -> Any:
    name = (given := getattr(args, argument)).removeprefix("tiny:")
    return (wb.load if name == given else wb.tiny)(name, kernels=args.kernels)


def _compare(args: argparse.Namespace) -> int:
    texts = wb.load_prompts(args.texts or bundled_folder("data") / "prompts" / "openings.txt")
    sampler = wb.load_preset(args.preset).sampler if args.preset else None
    comparison = wb.compare_models(_model(args, "first"), _model(args, "second"), texts, sampler)
    return _report(comparison, args.html)


def _check(args: argparse.Namespace) -> int:
    from workbench.progress import progress_bar
    from workbench.testing.device_report import check

    model = _model(args)
    with progress_bar(disable=True):  # Bars would fall among the lines of the report.
        return 0 if check(model, lambda line: _show(f"{line}\n")) else 1


def _probe(args: argparse.Namespace) -> int:
    server = wb.connect(args.url, args.model, os.environ.get(_KEY))
    return _report(wb.probe(server, max_requests=args.max_requests), args.html)


def _trace(args: argparse.Namespace) -> int:
    from workbench.views.theme import readable
    from workbench.views.traces.terminal import trace_text
    from workbench.views.traces.trace import trace_page

    # Whatever can be refused without the model is refused before it loads.
    settings = {k: SETTINGS[k].check(v) for k in SETTINGS if (v := getattr(args, k)) is not None}
    engine_named(args.engine)
    options = {name: value for name in _RUN_OPTIONS if (value := getattr(args, name)) is not None}
    prompt, engine, preset = args.prompt, args.engine, None
    if args.preset:
        preset, engine = wb.load_preset(args.preset, engine, model=args.preset_model), None
        options = preset.options | options
        for name, reason in preset.lost.items():
            print(f"{preset.name}: {name} is unsupported: {reason}", file=sys.stderr)
        if preset.system and args.chat is not False:
            turns = {"system": preset.system, "user": prompt}
            prompt = [{"role": role, "content": text} for role, text in turns.items()]
    elif args.preset_model:
        raise WorkbenchError("--preset-model chooses within a preset. Give --preset too.")
    if args.amateur:
        options["amateur"] = _model(args, "amateur")
    think = wb.Request(prompt, **options).think

    model = _model(args)
    sampler = wb.Sampler.for_model(model, preset, engine, think, **settings)
    run = wb.stream(model, prompt, sampler, **options)
    try:
        for update in run:
            if not _show(readable(update.text)) and not (args.html or args.save):
                return 0
    except KeyboardInterrupt:
        run.cancel()
    trace = run.result()
    if args.save:
        trace.save(args.save)
    if args.html:
        write_text(args.html, trace_page(trace))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    _show(f"\n\n{trace_text(trace, colour)}\n")
    return _INTERRUPTED if trace.finish_reason in ("interrupted", "cancelled") else 0


def _sweep(args: argparse.Namespace) -> int:
    from workbench.experiments.sweeps.sweep_file import run_sweep_file

    results = run_sweep_file(args.file, store=args.store, report=_show)
    if args.csv:
        results.to_csv(args.csv)
    return 0


if __name__ == "__main__":
    sys.exit(main())
