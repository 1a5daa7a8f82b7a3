"""Printing the log. `--help` does not import this module, which saves it a tenth of its time."""

import logging
import sys

from codebrim_tools.system.logging import logger


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_line = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print  # keeps a progress bar intact
        write_line(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def install_log_handler() -> None:
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)
