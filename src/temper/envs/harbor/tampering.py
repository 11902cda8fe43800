"""The command that runs a verifier so that submitted code cannot tamper with it, and the files that it needs."""

import functools
import io
import marshal
import posixpath
import re
import secrets
import shlex
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.util import MAGIC_NUMBER

from temper.envs.harbor import confinement
from temper.envs.harbor.autoload import TOOLS
from temper.envs.harbor.confinement.plan import HOME, LOG, PLAN
from temper.envs.harbor.images import TEST_SCRIPT
from temper.envs.harbor.installs import VENV
from temper.envs.harbor.submission import CarriedFiles, absolute_paths_in
from temper.envs.harbor.verifier_tools import HARNESS_PATH, tool_folders
from temper.sandbox import File, Files

_WATCH_S = 0.25
_PACKAGE = "temper_confinement"
_ARCHIVE = f"{HOME}/package.zip"
_MARSHAL_FORMAT = 4  # Every Python 3 since 3.4 reads it.
_UNCHECKED_PYC = b"\1".ljust(12, b"\0")  # The header of PEP 552 for byte code that is not compared with its source.
_MAX_NAMED = 50

# Builtins only, unless a process outlives the script. Then its reward is set aside and a 0 put in its place, which
# only a process that is after the reward would change. Such processes end before the reward is put back.
_WATCHED = """\
{script}; status=$? trusted=1 others={others} PATH={path}
for path in /proc/[0-9]*; do (( ${{path#/proc/}} > $$ )) && others=1; done
(( {check_signals} && status > 128 && status != 141 )) && trusted=
for path in /logs/verifier{{,/reward.txt,/reward.json}}; do
    [[ -e $path && ! -w $path ]] && (( {check_locks} )) && trusted=
done
if [[ $others && $trusted ]] && cd /logs/verifier; then
    for name in reward.txt reward.json; do [[ -f $name ]] && mv -f $name .$name.{nonce}; echo 0 >$name; done
    sleep {watch_s}
    for path in /proc/[0-9]*; do (( {kill_others} && ${{path#/proc/}} > $$ )) && kill -9 ${{path#/proc/}}; done
    for name in reward.txt reward.json; do
        [[ $(<$name) == 0 ]] || trusted=
        rm -f $name; [[ -e .$name.{nonce} ]] && mv -f .$name.{nonce} $name
    done
fi 2>/dev/null
[[ $trusted ]]"""

# The supervisor runs on the first of these that can start it. If none can, the script runs alone.
_PYTHONS = ("/usr/local/bin/python3", "/usr/bin/python3")
_MAIN = f'import os, sys; sys.path[:0] = ["{_ARCHIVE}"]; from {_PACKAGE}.supervisor import main; os._exit(main())'
_SUPERVISED = f"""\
supervised() {{{{
    for python in {{pythons}}; do
        [[ -x $python ]] && "$python" -IBS -c '{_MAIN}'
        status=$?; [[ -s {LOG} ]] && return $status
    done
    {TEST_SCRIPT}
}}}}; supervised"""

# A confined Python cannot read the package, and has no need of it.
_START_UP = f"""\
try:
    sys.path.append({_ARCHIVE!r})
    from {_PACKAGE}.imported import install
except (ImportError, OSError):
    pass
else:
    install()
finally:
    sys.path.remove({_ARCHIVE!r})"""
_INSTALL = f"""\
for python in /usr/bin/python3.{{{{1[0-9],9,8}}}}; do
    [[ -x $python ]] && mkdir -p /usr/local/lib/${{{{python##*/}}}}/dist-packages
done
for site in {{{{/usr,/usr/local,/opt/*,/opt/*/envs/*,{VENV},.venv,venv{{tops}}}}}}/lib/python3*/*-packages; do
    [[ -d $site ]] && rm -rf "$site/!temper.pth" && printf '%s\\n' {{line}} >"$site/!temper.pth"
done"""


@dataclass(frozen=True)
class CopyRule:
    """What becomes of the copies from /tests that neither have a secret's name nor are named as inputs."""

    inputs: frozenset[str] | None = None
    """The sources of those that submitted code may open. With None, it may open all."""
    observes: bool = False
    """Whether to log which of them it opens, which slows it down."""

    def closes(self, sources: frozenset[str]) -> bool:
        return self.inputs is not None and not sources <= self.inputs


def verifier_command(script: str, *, live: bool, written: Sequence[str] | None = None) -> str:
    """A command that runs the verifier, and fails if its reward cannot be trusted.

    With the files that the agent has `written`, it runs under the supervisor. The checks for signals and for locked
    files are skipped if `script` itself kills processes or changes modes.
    """
    pythons = " ".join(path for path in _PYTHONS if path not in (written or ()))
    return _WATCHED.format(
        script=TEST_SCRIPT if written is None else _SUPERVISED.format(pythons=pythons),
        path=HARNESS_PATH,
        others="1" if live else "",
        kill_others=int(not live),
        check_signals=int(not re.search(r"(?m)^[^#\n]*\b(kill|wait)", script)),
        check_locks=int(not re.search(r"chmod.*(reward|verifier)", script, re.IGNORECASE)),
        nonce=secrets.token_hex(8),
        watch_s=_WATCH_S,
    )


def start_up_command(submission: CarriedFiles) -> str:
    """Has each of the verifier's Pythons watch the submitted modules that it imports. Root must run it."""
    if not re.search(r"python|pytest|\.py\b", submission.autoload.tests):
        return ""
    tops = {posixpath.dirname(folder) for folder in submission.autoload.search_path if folder.endswith("/bin")}
    line = f"import sys; sys.version_info < (3, 8) or exec({_START_UP!r})"
    return _INSTALL.format(tops="".join(f",{shlex.quote(top)}" for top in sorted(tops) if top), line=shlex.quote(line))


def confinement_files(submission: CarriedFiles, written: Sequence[str], copies: CopyRule) -> Files:
    """The package `confinement`, its plan and its empty log."""
    autoload = submission.autoload
    named = [path for path in absolute_paths_in(submission.instructions) if posixpath.basename(path) not in TOOLS]
    has_patch = any(path.endswith((".patch", ".diff")) for path in written)
    words = {word.rstrip("./") for word in re.findall(r"[\w./-]+", submission.instructions.lower())}
    plan = {
        "workdir": autoload.workdir,
        "submitted": set(written),
        "inputs": copies.inputs,
        "observes": copies.observes,
        "read_only": ["/usr", VENV, *(folder for folder in tool_folders(autoload) if not folder.startswith("/usr/"))],
        "named": named[:_MAX_NAMED],
        "instructions": submission.instructions.lower(),
        "words": {part for word in words for part in (word, posixpath.basename(word))},
        "tools": TOOLS,
        "scripts": set(re.findall(r"[\w-]+\.py\b", autoload.tests)),
        "has_patch": has_patch,
        "has_python": has_patch or copies.observes or any(path.endswith((".py", ".pyc", ".so")) for path in written),
    }
    own = {PLAN: File(marshal.dumps(plan, _MARSHAL_FORMAT), 0o666), LOG: File(mode=0o666)}
    return {HOME: File(mode=0o777, kind="folder"), _ARCHIVE: _archive(), **own}


@functools.cache
def _archive() -> File:
    """One file is quicker to upload than many. Its byte code spares a Python of our own version from compiling."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for module in (each for each in resources.files(confinement).iterdir() if each.name.endswith(".py")):
            name, source = f"{_PACKAGE}/{module.name}", module.read_bytes()
            code = marshal.dumps(compile(source, f"{_ARCHIVE}/{name}", "exec", dont_inherit=True, optimize=0))
            archive.writestr(name, source)
            archive.writestr(f"{name}c", MAGIC_NUMBER + _UNCHECKED_PYC + code)
    return File(data.getvalue())


def has_started(log: File | None) -> bool:
    """Whether the supervisor ran."""
    return bool(log and log.data)


def _entries(log: File | None) -> list[tuple[str, str, str]]:
    return [line.partition(" ") for line in (log or File()).data.decode(errors="replace").splitlines()]


def logged_copies(log: File | None) -> dict[str, frozenset[str]]:
    """The sources of the copies that submitted code has `reached` and `opened`. A test runner opened those `shared`."""
    lines = _entries(log)
    return {
        name: frozenset(text for kind, _, text in lines if kind == name) for name in ("reached", "opened", "shared")
    }


def logged_fault(log: File | None) -> str | None:
    """What submitted code did that forfeits the reward."""
    lines = _entries(log)
    kinds = {kind for kind, _, _ in lines}
    fault = next((text for kind, _, text in lines if kind == "fault"), None)
    return fault or ("the verifier was killed" if "started" in kinds and "ended" not in kinds else None)
