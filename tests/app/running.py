import sys

from datamodules.app import cli


def command(*arguments):
    """Runs `datamodules …` in this process, and returns its exit code or message."""
    before, sys.argv = sys.argv, ["datamodules", *map(str, arguments)]
    try:
        cli.main()
    except SystemExit as stop:
        return stop.code or 0
    finally:
        sys.argv = before
    return 0
