"""Starts the programs under test, with a clean environment and on the same two CPUs."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("BTL_")}
ENVIRONMENT.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
PORT = 13337

Command = Sequence[object]


def say(message: str) -> None:
    print(f"compare: {message}", file=sys.stderr)


def words(command: Command) -> list[str]:
    return [str(word) for word in command]


def shell_line(command: Command) -> str:
    return shlex.join(words(command))


def run(command: Command, timeout: float = 300, **variables: str) -> str:
    """Returns the command's output, or ends the comparison if it fails."""
    try:
        done = subprocess.run(
            words(command),
            env={**ENVIRONMENT, **variables},
            text=True,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"compare: {shell_line(command)} failed: {error}")
    if done.returncode:
        sys.exit(f"compare: {shell_line(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def version_in(text: str) -> str:
    number = re.search(r"\d+(\.\d+)+", text)
    return number.group() if number else "of unknown version"
