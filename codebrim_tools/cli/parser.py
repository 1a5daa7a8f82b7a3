"""The root parser. --help imports every command module, so those import heavy modules only inside functions."""

from codebrim_tools import __version__
from codebrim_tools.cli import classifiers, condition, datasets, evaluation, survey, training
from codebrim_tools.cli.arguments import CommandParser

_COMMAND_MODULES = (training, datasets, evaluation, survey, condition, classifiers)  # in the order of --help


def build_parser() -> CommandParser:
    root = CommandParser(prog="codebrim", description="Find cracks, spalling and other defects in images of concrete.")
    root.add_argument("--version", action="version", version=f"codebrim-tools {__version__}")
    add_command = root.add_command_group("command")
    for module in _COMMAND_MODULES:
        module.register_commands(add_command)
    return root
