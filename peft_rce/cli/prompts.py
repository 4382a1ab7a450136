"""The commands that take one prompt: `peft-rce generate` and `peft-rce explain`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .console import (
    escape_control_characters,
    escape_line,
    format_count,
    print_json,
    print_table,
    show_progress,
    stdout,
)

if TYPE_CHECKING:
    from ..inspection import Explanation, RouteCandidate


def _read_prompt(argument: str) -> str:
    return sys.stdin.read().removesuffix("\n") if argument == "-" else argument


Prompt = Annotated[str, Argument(metavar="PROMPT", callback=_read_prompt, help="The text to continue, or - for stdin.")]
Chat = Annotated[bool | None, Option(help="Use the chat template.  [default: as the adapter was last trained]")]


def generate_completion(
    adapter: options.Target,
    prompt: Prompt,
    model: options.BaseOverride = None,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="The maximum length of the completion.")] = 128,
    chat: Chat = None,
    strictness: options.Strictness = None,
) -> None:
    """Complete a prompt by greedy decoding."""
    from ..evaluation import generate
    from ..loading import ModelSource

    with show_progress():
        source = ModelSource.from_model_or_adapter(adapter, model)
        chat = source.is_trained_on_chat() if chat is None else chat
        completion = generate(*source.load_for_inference(strictness), prompt, chat=chat, max_new_tokens=max_new_tokens)
    print(escape_control_characters(completion))


def explain_route(
    adapter: options.Adapter,
    prompt: Prompt,
    as_json: options.Json = False,
    model: options.BaseOverride = None,
    chat: Chat = None,
    strictness: options.Strictness = None,
) -> None:
    """Show the concept or fact to which a prompt is routed, and the runner-up."""
    from ..inspection import explain_prompt
    from ..loading import ModelSource

    with show_progress():
        source = ModelSource.from_names(model, adapter)
        chat = source.is_trained_on_chat() if chat is None else chat
        explanation = explain_prompt(*source.load_for_inference(strictness), prompt, chat=chat)
    if as_json:
        print_json(explanation.to_dict() | {"chat": chat})
    else:
        _print_explanation(explanation)


def _print_explanation(explanation: "Explanation") -> None:
    selected, runner_up, token_count = explanation.selected, explanation.runner_up, explanation.token_count
    if selected is not None:
        stdout.print(f"The prompt is routed to {_format_label(selected)}.")
        print_mechanisms("It", selected.label_count, selected.edits_prompt)
        if selected.position < token_count - 1:
            stdout.print(f"It accepted token {selected.position + 1} of {token_count}, and the route is held.")
    elif explanation.edited_token_count:
        edited = format_count(explanation.edited_token_count, "earlier token")
        stdout.print(f"No concept or fact takes the end of the prompt, but the library edits {edited}.")
    else:
        stdout.print("No concept or fact takes the prompt, so the base model answers.")
    roles = {"selected": selected, "runner-up" if selected else "nearest miss": runner_up}
    rows = [
        [
            role,
            _format_label(candidate),
            f"{candidate.score:.3f}",
            "none" if candidate.threshold is None else f"{candidate.threshold:.3f}",
            f"weight {candidate.weight:.2f}" if candidate.status == "selected" else candidate.status,
        ]
        for role, candidate in roles.items()
        if candidate is not None
    ]
    print_table(["", "route", "score", "threshold", "result"], rows, numbers=False)
    for role, candidate in roles.items():
        if candidate is not None and candidate.encoder_score is not None:
            scores = f"{candidate.encoder_score:.3f}, against a threshold of {candidate.encoder_threshold:.3f}"
            stdout.print(f"The sentence encoder scores the {role} route {scores}.")


def print_mechanisms(subject: str, label_count: int, edits_prompt: bool) -> None:
    """Print what a concept does besides editing the reply."""
    if label_count:
        stdout.print(escape_line(f"{subject} has a classifier of {label_count} labels."))
    if edits_prompt:
        stdout.print(escape_line(f"{subject} edits its prompt as well as the reply."))


def _format_label(candidate: "RouteCandidate") -> str:
    return escape_line(f"{candidate.kind} {candidate.id}" + (f" ({candidate.name})" if candidate.name else ""))
