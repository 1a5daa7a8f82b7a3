"""Mutate each parser's input files, and report every hang and every exception other than CodebrimError.

The parsers share --seconds of wall-clock time, in equal parts of CPU time. The first input of each distinct failure is
kept below --out. The exit status is 1 if there is a failure. Needs Linux or macOS.
"""

import argparse
import io
import logging
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

from fuzz_targets import TARGETS, Target, encode_content

from codebrim_tools.system.errors import CodebrimError

_TIMEOUT_CPU_SECONDS = 5
_MAX_MEMORY_BYTES = 4 << 30
_TOKEN = re.compile(rb'"[^"]*"|-?[\d.]+|[A-Za-z_]+|\[[^\[\]]*\]|\{[^{}]*\}|<(\w+)>[^<]*</\1>')
_NUMBERS = "0 -1 1 2 0.5 -0.5 255 65536 9999999 -9999999 4294967296 1e308 -1e308 1e-320 1e999 nan inf 1,5 1_0 ² ٣"
_FRAGMENTS = (
    'null true "" "nan" "a" [] [[]] {} [1] [[1,2]] [1,2,3] [null] , ; " \' : = * .. / \\ % %00 < > & # ! "\\ud800"'
)
_VALUES = [
    text.encode() for text in (*_NUMBERS.split(), *_FRAGMENTS.split(), "", " ", "\n", "\r", "\t", "\0", "\ufeff")
]
_VALUES += [b"9" * 30, b"9" * 5000, b"a" * 5000, b"[" * 5000, b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"]


class _CpuTimeout(BaseException):
    """Not an Exception, so that no parser catches it."""


def _raise_timeout(_signal_number: int, _frame: object) -> None:
    raise _CpuTimeout


def _mutate_zip_member(data: bytes, rng: random.Random) -> bytes:
    """Mutating the archive's own bytes rarely gets past its CRCs."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        selected = rng.choice(source.namelist())
        for name in source.namelist():
            archive.writestr(name, mutate_bytes(source.read(name), rng) if name == selected else source.read(name))
    return buffer.getvalue()


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """One to four edits. In text, most replace a whole token, which keeps the syntax valid."""
    if data.startswith(b"PK\x03\x04") and rng.random() < 0.5:
        return _mutate_zip_member(data, rng)
    token_probability = 0.05 if b"\0" in data else 0.75
    for _ in range(rng.choice((1, 1, 1, 2, 2, 4))):
        start = rng.randrange(len(data) + 1)
        end, replacement = start + rng.randrange(40), b""
        if rng.random() < token_probability and (tokens := list(_TOKEN.finditer(data))):
            start, end = (_TOKEN.search(data, start) or rng.choice(tokens)).span()
            replacement = rng.choice(_VALUES) if rng.random() < 0.8 else rng.choice(tokens)[0]
        elif (operation := rng.randrange(8)) < 5:
            replacement = rng.choice((rng.randbytes(1), bytes([rng.randrange(13)]), rng.choice(_VALUES)[:4]))
            end = start + len(replacement)
        elif operation == 5:
            replacement = data[start:end] * rng.choice((2, 2, 2, 1000))
        elif operation == 6:
            end = rng.choice((end, len(data)))
        data = data[:start] + replacement + data[end:]
    return data


def write_inputs(target: Target, directory: Path) -> None:
    for name, content in (target.mutated_files | target.fixed_files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_content(content))


def run_case(target: Target, directory: Path) -> str:
    """`accepted`, `rejected`, or the type and location of the failure."""
    signal.setitimer(signal.ITIMER_PROF, _TIMEOUT_CPU_SECONDS)
    try:
        target.read(directory)
    except CodebrimError:
        return "rejected"
    except (Exception, _CpuTimeout) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "codebrim_tools" in frame.filename]
        return " ".join([type(error).__name__, *(f"{Path(f.filename).name}:{f.lineno}" for f in frames[-2:])])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "accepted"


def fuzz_targets(names: list[str], seconds: float, seed: int, work_directory: Path, output_directory: Path) -> int:
    """Print a table, and return the number of failures."""
    rng, cpu_seconds, outcomes = random.Random(seed), dict.fromkeys(names, 0.0), {n: Counter[str]() for n in names}
    for name in names:
        write_inputs(TARGETS[name], work_directory / name)
        TARGETS[name].read(work_directory / name)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        name, start_time = min(names, key=cpu_seconds.__getitem__), time.process_time()
        file_name, content = rng.choice(list(TARGETS[name].mutated_files.items()))
        path, data = work_directory / name / file_name, encode_content(content)
        path.write_bytes(mutate_bytes(data, rng))
        outcome = run_case(TARGETS[name], work_directory / name)
        if outcome not in ("accepted", "rejected", *outcomes[name]):
            copy = output_directory / f"{name}-{seed}-{outcomes[name].total()}"
            shutil.copytree(work_directory / name, copy, dirs_exist_ok=True)
            print(f"{copy / file_name}: {outcome}", flush=True)
        outcomes[name][outcome] += 1
        path.write_bytes(data)
        cpu_seconds[name] += time.process_time() - start_time
    failures = {name: counts.total() - counts["accepted"] - counts["rejected"] for name, counts in outcomes.items()}
    print("| Parser | CPU seconds | Cases | Accepted | Failures |\n| --- | ---: | ---: | ---: | ---: |")
    for name, counts in outcomes.items():
        print(f"| {name} | {cpu_seconds[name]:.0f} | {counts.total()} | {counts['accepted']} | {failures[name]} |")
    return sum(failures.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", default=list(TARGETS), help=f"default: all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"))
    options = parser.parse_args()
    logging.disable()
    signal.signal(signal.SIGPROF, _raise_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as directory:
        return int(fuzz_targets(options.parsers, options.seconds, options.seed, Path(directory), options.out) > 0)


if __name__ == "__main__":
    sys.exit(main())
