"""`peft-rce combine` and `peft-rce push`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils.output import require_empty_directory
from . import options
from .console import escape_line, format_count, print_table, stdout


def combine_adapters(
    adapters: Annotated[
        list[str], Argument(metavar="ADAPTER...", help="Directories or Hub ids, all for one base model.")
    ],
    out: options.Out,
    max_concepts: Annotated[
        int | None, Option(min=1, metavar="N", help="The capacity of the result.  [default: the first adapter's]")
    ] = None,
) -> None:
    """Join libraries that were trained separately.

    This needs no data and no training, and the base model is not loaded.
    """
    # Validate before importing torch, which takes seconds.
    require_empty_directory(out.expanduser())

    from ..sharing import exchange

    library = exchange.combine(adapters, out, max_concepts=max_concepts)
    rows = [[escape_line(c.id), escape_line(c.name or ""), str(c.rows)] for c in library.concepts]
    print_table(["concept", "name", "rows"], rows, numbers=False)
    stdout.print(f"Saved {format_count(len(library), 'concept')} to {out}.")


def push_adapter(
    adapter: Annotated[Path, Argument(metavar="ADAPTER", help="The directory of an RCE adapter or a LoRA.")],
    repo: Annotated[str, Argument(metavar="REPO", help="The repository, which is created if necessary.")],
    model: Annotated[
        str | None, Option(metavar="ID", help="The Hub id to publish as the base model, instead of a local directory.")
    ] = None,
    private: Annotated[bool, Option("--private", help="Create a private repository, and reject a public one.")] = False,
    revision: Annotated[str | None, Option(metavar="BRANCH", help="The branch.  [default: main]")] = None,
    subfolder: Annotated[str | None, Option(metavar="PATH", help="The directory in the repository.")] = None,
    create_pr: Annotated[bool, Option("--create-pr", help="Open a pull request.")] = False,
    message: Annotated[str | None, Option(metavar="TEXT", help="The commit message.")] = None,
) -> None:
    """Upload an adapter and its card to the Hub.

    Other files in the directory are not uploaded. The token is that of `hf auth login`, or HF_TOKEN.
    """
    from ..sharing import hub

    commit = hub.push(
        adapter,
        repo,
        base_model=model,
        subfolder=subfolder,
        revision=revision,
        private=private or None,
        create_pr=create_pr,
        commit_message=message,
    )
    stdout.print(commit.pr_url or commit.commit_url)
