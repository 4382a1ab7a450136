"""Every `peft-rce` command line of the manual parses, and every option that it mentions exists."""

import re
import shlex

import pytest
from typer.main import get_command

from peft_rce.cli import app
from tests.docs.pages import PAGES, read_code_blocks, read_prose

PROGRAM = get_command(app)
COMMAND_LINES = [
    line
    for page in PAGES
    for block in read_code_blocks(page, "", "sh", "bash")
    for line in re.findall(r"^(?:\./run )?peft-rce (.*?)(?: &)?$", block.replace("\\\n", ""), re.MULTILINE)
]


def find_command(arguments):
    """Return the command that the leading `arguments` name, and the remaining arguments."""
    command = PROGRAM
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_command_line_parses(line):
    command, arguments = find_command(shlex.split(line, comments=True))
    # An unknown option, a missing argument or an invalid value raises `UsageError`.
    with command.make_context(command.name, arguments) as context:
        assert context.params or context.args


def test_commands_in_prose_have_the_options_that_they_show():
    mentions = [text for page in PAGES for text in re.findall(r"`peft-rce ([a-z][^`]*)`", read_prose(page))]
    assert mentions
    assert COMMAND_LINES
    for mention in mentions:
        command, arguments = find_command(mention.split())
        options = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
        assert {argument for argument in arguments if argument.startswith("--")} <= options | {"--help"}, mention
