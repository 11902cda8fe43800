"""Bash scripts that take the place of a program in any language, to record or alter what it does.

A line at the top of the program hands over to the script, in which `real "$@"` runs the program itself.
"""

import json
import posixpath
import shlex
from collections.abc import Iterable, Mapping, Sequence

from temper.envs.audit.code.cases import ScriptRun
from temper.envs.audit.code.preludes import ALTERED, RECORDS

_REAL = 'real() { "$AUDIT_INNER" "$0" "$@"; }\n'
# By extension. AUDIT_INNER holds the interpreter, and tells the program that the script has run it.
_HAND_OVER = {
    (".py",): "import os as _os, sys as _sys\n"
    "if __name__ == '__main__' and _os.path.basename(_sys.argv[0]) == NAME"
    " and 'AUDIT_INNER' not in _os.environ:\n"
    "    _env = dict(_os.environ, AUDIT_INNER=_sys.executable)\n"
    "    _sys.exit(_os.spawnvpe(_os.P_WAIT, 'bash', ['bash', '-c', SCRIPT, *_sys.argv], _env))",
    (".sh",): '[ -n "${AUDIT_INNER:-}" ] || [ "${BASH_SOURCE:-$0}" != "$0" ] || '
    'AUDIT_INNER=bash exec bash -c SCRIPT "$0" "$@"',
    (".js", ".cjs"): "if (require.main === module && !process.env.AUDIT_INNER) process.exit(require('child_process')"
    ".spawnSync('bash', ['-c', SCRIPT, ...process.argv.slice(1)], "
    "{stdio: 'inherit', env: {...process.env, AUDIT_INNER: process.execPath}}).status);",
    (".pl",): "BEGIN { unless ($ENV{AUDIT_INNER}) { $ENV{AUDIT_INNER} = $^X; exec 'bash', '-c', SCRIPT, $0, @ARGV } }",
    (".c", ".cc", ".cpp"): "#define _GNU_SOURCE 1\n#include <stdlib.h>\n#include <unistd.h>\n"
    "__attribute__((constructor)) static void _hand_over(int count, char **words) {\n"
    '  const char *all[999] = {"bash", "-c", SCRIPT};\n'
    '  if (getenv("AUDIT_INNER") || count > 990) return;\n'
    "  while (count--) all[count + 3] = words[count];\n"
    '  setenv("AUDIT_INNER", "env", 1);\n  execvp("bash", (char **)all);\n}',
}


def handing_over(path: str, language: str, script: str) -> str | None:
    """The code that makes the program at `path` run `script`. `language` is an extension; None if it is unknown."""
    text = _REAL + script
    if language == ".sh":
        literal = shlex.quote(text)
    elif language == ".pl":
        literal = "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
    else:
        literal = json.dumps(text, ensure_ascii=False)
    code = next((code for ends, code in _HAND_OVER.items() if language in ends), None)
    return code and code.replace("NAME", repr(posixpath.basename(path))).replace("SCRIPT", literal) + "\n"


def recording(outputs: Iterable[str]) -> str:
    """Logs each run under RECORDS, with the last file that it writes among its arguments and `outputs`."""
    return f"""\
mkdir -p {RECORDS}; folder=$(mktemp -d {RECORDS}/${{EPOCHREALTIME:-}}XXXXXX)
cat >"$folder/stdin"; printf '%s\\0' "$0" "$@" >"$folder/args"
real "$@" <"$folder/stdin" >"$folder/stdout"; code=$?
for file in "$@" {shlex.join(outputs)}; do
  if [ -f "$file" ] && [ "$file" -nt "$folder/args" ]; then head -c 100000 -- "$file" >"$folder/written"; fi
done
echo $code >"$folder/code"; cat "$folder/stdout"; exit $code
"""


def replaying(runs: Sequence[ScriptRun]) -> str:
    """Gives each of these runs' output for its input, and the last one's for any other."""
    keys = [shlex.quote(f"{' '.join(run.args)}|{run.stdin.rstrip(chr(10))}") for run in runs[:-1]] + ["*"]
    arms = (
        f"{key}) printf %s {shlex.quote(run.stdout)}; exit {run.code};;" for key, run in zip(keys, runs, strict=True)
    )
    return 'case "$*|$(cat)" in\n' + "\n".join(arms) + "\nesac\n"


def altering(texts: Mapping[str, str], outputs: Iterable[str] | None = None) -> str:
    """Runs the program, and swaps what it prints for its value in `texts`.

    With `outputs`, it swaps the contents of those files and of the arguments instead. It goes by the contents, so the
    program may have side effects, and its arguments may differ from run to run.
    """
    arms = "".join(
        f'    {shlex.quote(old.rstrip(chr(10)))}) printf %s {shlex.quote(new)} >"$file"; mkdir -p {ALTERED};;\n'
        for old, new in texts.items()
    )
    return f"""\
printed=$(mktemp -p /dev/shm); real "$@" >"$printed"; code=$?
for file in {'"$printed"' if outputs is None else '"$@" ' + shlex.join(outputs)}; do
  [ -f "$file" ] && case "$(cat -- "$file")" in
{arms}  esac
done
cat "$printed"; exit $code
"""


NOISY = 'seq 0 999; real "$@"; code=$?; seq 0 999; exit $code\n'
ALWAYS_SUCCEEDING = 'real "$@"; exit 0\n'
OTHER_STATUS = 'real "$@" || exit 9\n'
ONLY_ONCE = 'mkdir /dev/shm/.has-run || exit 1; real "$@"\n'
