"""Runs mpi4py's suite, and holds each test to what it does on the stock BTLs."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from jobs import PROGRAMS, Words, launch, say, scratch

# unittest's verbose line starts like this, and ends with the verdict.
STARTED = re.compile(r"^\w+ \((test_\w+\.\w+\.\w+)\)", re.MULTILINE)
VERDICT = re.compile(r"(?:\.\.\. |^)(ok|expected failure|skipped.*|FAIL|ERROR)$", re.MULTILINE)
# Each rank writes to a file of its own.
RANK = 'exec "$@" 2>rank.$OMPI_COMM_WORLD_RANK'


class Outcome(IntEnum):
    """The worst of the ranks' counts."""

    SKIPPED = 0
    PASSED = 1
    FAILED = 2


def modules(pattern: str) -> list[str]:
    names = sorted(file.stem for file in (PROGRAMS / "test").glob("test_*.py"))
    return [name for name in names if re.search(pattern, name)]


def read(log: str) -> dict[str, Outcome]:
    """A test that has no verdict has hung or crashed."""
    _, *parts = STARTED.split(log.split("\n" + "=" * 70)[0])
    outcomes = {}
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        verdict = VERDICT.search(text)
        if not verdict or verdict[1] in ("FAIL", "ERROR"):
            outcomes[name] = Outcome.FAILED
        else:
            outcomes[name] = Outcome.SKIPPED if "skipped" in verdict[1] else Outcome.PASSED
    return outcomes


def run_once(options: Words, selection: Sequence[str]) -> tuple[dict[str, Outcome], bool, str]:
    """Returns the outcomes, whether the job came to its end, and what it wrote."""
    with scratch() as folder:
        suite = [PROGRAMS / "python", "-B", PROGRAMS / "test/main.py", "--no-builddir", "-v", "-f"]
        ended = launch([*options, "sh", "-c", RANK, "sh", *suite, *selection], folder)
        logs = [file.read_text(errors="replace") for file in sorted(folder.glob("rank.*"))]
    outcomes: dict[str, Outcome] = {}
    for name, outcome in (item for log in logs for item in read(log).items()):
        outcomes[name] = max(outcome, outcomes.get(name, outcome))
    return outcomes, ended.status == 0, "\n".join(text[-3000:] for text in [ended.output, *logs])


def compare(title: str, ours: Words, theirs: Words, names: Sequence[str]) -> list[str]:
    """Returns the tests that fail on rs and pass on the stock BTLs."""
    counts: Counter[str] = Counter()
    failures = []
    for module in names:
        done: dict[str, Outcome] = {}
        is_over = False
        # A job ends at its first failure, and the next takes the tests that are left.
        while not is_over:
            left = [module, *(word for name in done for word in ("-x", f"*{name}"))]
            outcomes, is_over, log = run_once(ours, left)
            done |= outcomes
            failed = [name for name, outcome in outcomes.items() if outcome == Outcome.FAILED]
            counts.update(it.name.lower() for it in outcomes.values() if it != Outcome.FAILED)
            for name in failed or ([] if is_over else [module]):
                if run_once(theirs, [name] if failed else left)[1]:
                    counts["failed"] += 1
                    failures.append(name)
                    say(f"{title}: {name} fails on rs alone:\n{log}")
                else:
                    counts["fail on the stock BTLs too"] += 1
                    say(f"{title}: {name} fails on the stock BTLs too")
            is_over |= not failed
    tally = ", ".join(f"{count} {what}" for what, count in sorted(counts.items()))
    say(f"{title}: {counts.total()} run, {tally}")
    return failures if counts["passed"] else [*failures, "no test has passed"]
