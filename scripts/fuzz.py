"""Fuzzes Temper's parsers for longer than the tests do. tests/fuzz/targets.py says what must hold of each.

    python scripts/fuzz.py random [TARGET...] --seconds 20    seeded random inputs; each kind of failure, shrunk
    python scripts/fuzz.py growth [TARGET...] --seconds 20    inputs whose time grows faster than their length
    python scripts/fuzz.py guided TARGET --seconds 60         coverage-guided; needs `pip install atheris`

The status is 1 if anything was found.
"""

import argparse
import gc
import math
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import FunctionType

sys.path.insert(0, str(Path(__file__).parent.parent))

CHARACTERS, FACTOR = 3000, 8
TOO_STEEP = 2.5 * FACTOR
"""Linear time grows by FACTOR, and quadratic time by its square."""
LIMIT_S = 2


class TooSlow(BaseException):
    pass


def on_time_limit(*_):
    raise TooSlow


def failure(check, given):
    """The kind of failure and its place, or None."""
    signal.setitimer(signal.ITIMER_VIRTUAL, LIMIT_S)
    try:
        check(given)
    except TooSlow:
        return "too slow"
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/python3" not in frame.filename]
        return f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None


def shrunk(target, data, kind):
    for at in reversed(range(len(data))):
        if failure(target, shorter := data[:at] + data[at + 1 :]) == kind:
            data = shorter
    return data


def try_random(target, rng):
    data = rng.randbytes(rng.choice([4, 7, 10, 20, 40]))
    if kind := failure(target, data):
        return kind, lambda: getattr(target, "text", bytes)(shrunk(target, data, kind))
    return None


def try_growth(target, rng):
    """Repeats a short unit in the middle of an input."""
    head, unit, tail = (target.text(rng.randbytes(rng.randint(least, 3))) for least in (0, 1, 0))

    def seconds(factor):
        start = time.process_time()
        kind = failure(target.check, head + unit * (1 + CHARACTERS // len(unit)) * factor + tail)
        return math.inf if kind == "too slow" else time.process_time() - start

    def is_steep():
        return (long := seconds(FACTOR)) > 0.03 and long >= TOO_STEEP * seconds(1)

    return (f"steep in {unit!r}", lambda: (head, unit, tail)) if is_steep() and is_steep() else None


def search(name, target, attempt, seconds, seed):
    rng, found, tries = random.Random(seed), set(), 0
    target(b"")  # It loads what it needs.
    end = time.process_time() + seconds
    while time.process_time() < end:
        tries += 1
        if (result := attempt(target, rng)) and result[0] not in found:
            found.add(result[0])
            print(f"  {result[0]}: {result[1]()!r:.300}", flush=True)
    print(f"{name}: {tries:,} inputs, {len(found)} kinds of failure", flush=True)
    return len(found)


def guided(name, target, seconds, seed):
    import atheris

    # Its import hook passes over an editable install.
    for one in gc.get_objects():
        if type(one) is FunctionType and (one.__module__ or "").startswith("temper.") and "<" not in one.__qualname__:
            atheris.instrument_func(one)
    options = [f"-max_total_time={seconds}", f"-seed={seed + 1}", "-max_len=64", "-len_control=0", "-timeout=10"]
    atheris.Setup([sys.argv[0], *options, f"-artifact_prefix={tempfile.gettempdir()}/fuzz-{name}-"], target)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["random", "growth", "guided"])
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    from tests.fuzz.targets import TARGETS

    if unknown := set(given.targets) - TARGETS.keys():
        parser.error(f"there is no target {unknown.pop()}; there are {', '.join(TARGETS)}")
    if given.mode == "guided":
        if len(given.targets) != 1:
            parser.error("guided takes one target")
        guided(given.targets[0], TARGETS[given.targets[0]], given.seconds, given.seed)
    signal.signal(signal.SIGVTALRM, on_time_limit)
    attempt = try_random if given.mode == "random" else try_growth
    names = [name for name in given.targets or TARGETS if attempt is try_random or hasattr(TARGETS[name], "text")]
    sys.exit(any([search(name, TARGETS[name], attempt, given.seconds, given.seed) for name in names]))  # noqa: C419


if __name__ == "__main__":
    main()
