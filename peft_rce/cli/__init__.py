"""The `peft-rce` command. Commands import torch and transformers when they run, so that help is instant."""

import io
import os
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from . import benchmark, concepts, crystallize, demo, evaluate, facts, inspect, prompts, serve, share, stream, train
from .console import escape_line, log_to_stderr, stderr
from .options import Commands, expand_option_groups

_INPUT_PARAMETERS = {"data", "start_from", "baseline", "negatives", "unanswerable", "drift_text"}
_INPUT_PARAMETERS |= {"replay", "generic", "into", "on"}


class _SingleInputCommand(TyperCommand):
    """Rejects a repeated input option that takes one value, since the parser would ignore all but the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple and parameter.name in _INPUT_PARAMETERS:
                raise typer.BadParameter(
                    f"it takes one value, but was given {count} times", ctx, param_hint=parameter.opts
                )
        return super().parse_args(ctx, args)


def _create_group(commands: Commands) -> typer.Typer:
    group = typer.Typer(
        no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    for name, command in commands.items():
        group.command(name, cls=_SingleInputCommand)(expand_option_groups(command))
    return group


app = _create_group(
    {
        "demo": demo.run_demo,
        "train": train.train_adapter,
        "check": train.check_data,
        "generate": prompts.generate_completion,
        "explain": prompts.explain_route,
        "eval": evaluate.evaluate_model,
        "stream": stream.measure_stream,
        "inspect": inspect.inspect_library,
        "combine": share.combine_adapters,
        "crystallize": crystallize.crystallize_concepts,
        "push": share.push_adapter,
        "serve": serve.serve_adapters,
    }
)
app.command(
    "lm-eval", add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(benchmark.run_lm_eval)
app.add_typer(_create_group(facts.COMMANDS), name="facts", help="Add, correct, erase or list single answers.")
app.add_typer(
    _create_group(concepts.COMMANDS),
    name="concepts",
    help="Rename, remove or roll back concepts, or set the strictness, without the base model.",
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(version("peft_rce"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Recursive Concept Evolution: teach a model the next task without losing the last."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A failure is one line on stderr, or a traceback if PEFT_RCE_DEBUG is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_stderr():
            app(args=arguments, prog_name="peft-rce")
    except Exception as error:
        if os.environ.get("PEFT_RCE_DEBUG"):
            raise
        message = escape_line(str(error))
        if not isinstance(error, ValueError | OSError | RuntimeError):
            message = f"{type(error).__name__}: {message} (set PEFT_RCE_DEBUG=1 for the traceback)"
        stderr.print(f"error: {message}")
        sys.exit(1)
