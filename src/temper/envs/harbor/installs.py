"""Finds the package installs and the downloads in a task's shell scripts."""

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

VENV = "/opt/temper-verifier"
"""Stands in for the environment that uv would make in test.sh."""

_ACTIVATE = f'export PATH="{VENV}/bin:$PATH"'
_PACKAGE = re.compile(r"[A-Za-z0-9][\w.+-]*(\[[\w,-]+\])?([=<>!~]=?[\w.*+:~-]+,?)*")
_FILE = re.compile(r"\.(whl|gz|zip|deb|txt)$")
_HARMLESS = re.compile(
    r"-[yqU]+|--(yes|assume-yes|quiet|upgrade|no-install-recommends|reinstall|fix-missing|no-cache(-dir)?|system|user"
    r"|dev|break-system-packages|disable-pip-version-check|no-input|no-warn-script-location|root-user-action=\w+)"
)
_WITH_VALUE = re.compile(r"(?<!\S)(-[ricefopt]|--(requirement|[\w-]*index[\w-]*|constraint|target|python|group))\s+\S+")
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_PIECES = re.compile(rf"""\s#.*|&&|\|\||;|(?:{_QUOTED}|\\.|(?!&&|\|\||\s#)[^;])+""", re.DOTALL)
_KEYWORDS = re.compile(r"(?:(?:if|elif|until|then|else|do|!|\{)\s+)*")
_CONDITIONAL = re.compile(r"[ \t]|(?:if|elif|else|until)\b")
_PREFIX = re.compile(r"(?:(?:sudo(?:\s+-[EH])?|env|nohup|exec|timeout\s+\w+|[A-Za-z_]\w*=[^\s'\"$]*)\s+)*")
_SUFFIX = re.compile(r"(?:\s+(?:[12&]?>>?\s*[^\s&]+|2>&1|\|\s*(?:tee|tail|grep)\s.*))+$")
_APT = re.compile(r"apt(?:-get)?\s+(?:-[\w-]+\s+)*(?:update\b.*|install\s+(?P<packages>.+))")
_PIP = re.compile(r"(?P<folder>\S*/)?(?:python[\d.]*\s+-m\s+)?pip[\d.]*\s+(?:-q\s+)?install\s+(?P<packages>.+)")
_NPM = re.compile(r"npm\s+(?:install|i|add|ci)(?:\s+(?P<packages>.+))?")
_NPM_PACKAGE = re.compile(r"(@[\w.-]+/)?\w[\w.-]*(@[\w.*^~<>=| -]+)?")
_PROJECT = re.compile(r"(?<!\S)['\"]?((?:\.{1,2}|\.{0,2}/[\w./-]+)(?:\[[\w,-]+\])?)['\"]?(?!\S)")
_CD = re.compile(r"cd\s+['\"]?([\w./-]+)['\"]?")
_UV_INSTALL = re.compile(r"uv\s+(?:pip\s+install|add)\s+(?P<packages>.+)")
_UV_INSTALLER = re.compile(
    r"(?:curl|wget)\s.*astral\.sh/uv/(?P<version>[\d.]+)?.*|(?:source|\.)\s+\S*/\.(?:local/bin|cargo)/env\"?"
    r"|(?:mv|cp|ln|install|chmod)\s.*/\.(?:local|cargo)/bin/uvx?\b.*"
)
_UV_PROJECT = re.compile(r"uv\s+(?:venv|init)\b.*")
_UV_ACTIVATE = re.compile(r"(?:source|\.)\s+\S*bin/activate\"?")
_UV_RUN = re.compile(
    r"(?<![\w/.-])(?P<tool>uvx|uv\s+tool\s+run|uv\s+run)\s+"
    r"(?P<options>(?:(?:-p|--python|-w|--with|--from)[\s=]+\S+\s+|(?:-q|--quiet|--no-project|--isolated)\s+)*)"
    r"(?P<program>[A-Za-z/$\"][^\s@=]*)(?P<version>(?:@|==)[\w.]+)?(?=\s|$)"
)
_SCRIPT_METADATA = re.compile(r"(?ms)^# /// script$.*?^# dependencies\s*=\s*\[(.*?)\]$")
_DOWNLOAD = re.compile(r"(?:curl|wget|git\s+clone|(?:uv\s+)?pip3?\s+install)\s")
_URL_HOST = re.compile(r"(?<![^\s'\"=+])https?://([A-Za-z0-9.-]+)(?=[:/\s'\"]|$)")


Tool = Literal["apt", "npm", "pip", "uv"]


@dataclass(frozen=True)
class Install:
    tool: Tool
    packages: tuple[str, ...]
    options: tuple[str, ...] = ()
    """Those of the command's options that change what is downloaded."""
    optional: bool = False
    """The script may not get there, since it is in a block, or it goes on in another way if this fails."""
    project: str | None = None
    """A folder whose own files say what to install. It may end in pip's extras."""


@dataclass
class Script:
    """A shell script, and the packages that it installs by name."""

    text: str = ""
    installs: list[Install] = field(default_factory=list)
    uses_uv: bool = False
    uv_version: str = "latest"
    downloads: list[str] = field(default_factory=list)
    """The hosts that it fetches files from, and cannot do without."""
    hoists: bool = True
    _folder: str = ""
    """Where the script is by now, if it has left the working folder."""
    _written: dict[str, str] = field(default_factory=dict)
    """The here-documents so far, by the names of the files that they go to."""

    @classmethod
    def read(cls, text: str, *, hoist: bool = True) -> "Script":
        """With `hoist`, the installs leave `text`, and VENV takes uv's place. Without it, only uv's installer leaves.

        An install that names a file, an index or a variable is never hoisted.
        """
        script = cls(text, hoists=hoist)
        if not re.search(r"\b(apt|npm|pip3?|uvx?|curl|wget|clone)\b", text):
            return script
        script.uses_uv = bool(re.search(r"(?m)^[^#\n]*\b(uvx|uv\s+(run|venv|add|pip|tool|sync))\s", text))
        lines: list[str] = []
        for line, is_code in shell_lines(text):
            if not is_code and not hoist:
                script._here_document(lines[-1], line.rstrip("\n").rpartition("\n")[0])
            lines.append(script._line(line) if is_code else line)
        script.text = "".join(lines)
        if script.uses_uv and hoist:
            script.drop("uv")
        elif script.uses_uv:
            for listed in _SCRIPT_METADATA.findall(text):
                script.installs.append(Install("uv", tuple(re.findall(r"""["']([^"'\n]+)["']""", listed))))
        return script

    @property
    def packages(self) -> list[str]:
        return list(dict.fromkeys(package for install in self.installs for package in install.packages))

    def drop(self, *names: str) -> None:
        """Leaves these packages out of the installs, and then any install that has none."""
        for index, each in enumerate(self.installs):
            kept = (package for package in each.packages if re.split(r"[^\w.+-]", package)[0] not in names)
            self.installs[index] = replace(each, packages=tuple(kept))
        self.installs = [each for each in self.installs if each.packages]

    def _here_document(self, command: str, body: str) -> None:
        """A solution often writes a list of packages, or a script that installs some, and then uses it."""
        target = re.search(r"(?:>|\btee\s)\s*['\"]?([\w./$-]+)", command)
        self._written[name := posixpath.basename(target[1]) if target else ""] = body
        is_script = name.endswith(".sh") or re.match(r"#!.*sh\b", body)
        if is_script:
            inner = Script(body, hoists=False, uses_uv=self.uses_uv)
            for line, is_code in shell_lines(body):
                if is_code:
                    inner._line(line)
            self.installs += [replace(each, optional=True) for each in inner.installs]

    def _line(self, line: str) -> str:
        pieces = _PIECES.findall(re.sub(r"\\\n", " ", line).rstrip("\n"))
        replaced = []
        for index, piece in enumerate(pieces):
            keywords = _leading(_KEYWORDS, command := piece.strip())
            after = next((each for each in pieces[index:] if each in ("||", ";")), None)
            optional = after == "||" or bool(_CONDITIONAL.match(line))
            new = self._command(command[len(keywords) :], optional)
            replaced.append(new and keywords + new)
        if not any(replaced):
            return line
        return "".join(f" {new} " if new else old for new, old in zip(replaced, pieces, strict=True)).strip() + "\n"

    def _command(self, command: str, optional: bool) -> str | None:
        """What takes the command's place, if anything does."""
        bare = _SUFFIX.sub("", command.removeprefix(_leading(_PREFIX, command)))
        if self.uses_uv and (match := _UV_INSTALLER.fullmatch(bare)):
            self.uv_version = match["version"] or self.uv_version
            return ":"
        if _DOWNLOAD.match(bare) and not optional:
            self.downloads += _URL_HOST.findall(bare)
        if match := _CD.fullmatch(bare):
            self._folder = self._path(match[1])
        if not self.hoists and (match := _NPM.fullmatch(bare)):
            self._take_npm(match["packages"] or "")
        if match := _APT.fullmatch(bare):
            return self._take("apt", match["packages"] or "", optional)
        if (match := _PIP.fullmatch(bare)) and not (match["folder"] and self.hoists):
            return self._take("pip", match["packages"], optional)
        if not self.uses_uv or command.startswith("#"):
            return None
        if match := _UV_INSTALL.fullmatch(bare):
            new = self._take("pip" if "--system" in bare and self.hoists else "uv", match["packages"], optional)
            if new or not self.hoists:
                return new
            self.installs.append(Install("uv", ("pip",)))
            return f"{VENV}/bin/python -m pip install {match['packages'].replace('--system', '')}"
        new = _UV_RUN.sub(self._run, command)
        if not self.hoists:
            return None
        if _UV_PROJECT.fullmatch(bare):
            return ":"
        if _UV_ACTIVATE.fullmatch(bare) and re.search(r"\buv\s+(venv|add)", self.text):
            return _ACTIVATE
        return new if new != command else None

    def _take(self, tool: Tool, arguments: str, optional: bool) -> str | None:
        try:
            words = shlex.split(without_values := _WITH_VALUE.sub("", arguments))
        except ValueError:
            return None
        packages = tuple(word for word in words if _PACKAGE.fullmatch(word) and not _FILE.search(word))
        is_plain = without_values == arguments and all(word in packages or _HARMLESS.fullmatch(word) for word in words)
        if self.hoists and not is_plain:
            return None
        options = tuple(word for word in words if word in ("--no-install-recommends", "--reinstall"))
        if arguments and "://" not in arguments:
            self.installs.append(Install(tool, packages, options, optional))
        for file in re.findall(r"(?:-r|--requirement)\s+([\w./-]+)", arguments):
            if (listed := self._written.get(posixpath.basename(file))) is not None:
                lines = ("".join(line.partition("#")[0].split()) for line in listed.splitlines())
                self.installs.append(Install(tool, tuple(filter(_PACKAGE.fullmatch, lines)), optional=True))
            elif tool == "pip":
                self.installs.append(Install(tool, (), ("-r", self._path(file)), optional=True))
        for path in _PROJECT.findall(_WITH_VALUE.sub("", re.sub(r"(?<!\S)-e\s", "", arguments))):
            if tool == "pip" and not _FILE.search(path):
                self.installs.append(Install(tool, (), optional=True, project=self._path(path)))
        return ":" if self.hoists else None

    def _take_npm(self, arguments: str) -> None:
        """Always optional, since the image may get npm only from the script."""
        packages = [word for each in arguments.split() if _NPM_PACKAGE.fullmatch(word := each.strip("'\""))]
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            listed = json.loads(self._written.get("package.json", "{}"))
            versions = listed.get("dependencies", {}) | listed.get("devDependencies", {})
            packages += filter(_NPM_PACKAGE.fullmatch, (f"{name}@{version}" for name, version in versions.items()))
        self.installs.append(Install("npm", tuple(packages), optional=True, project=self._path(".")))

    def _path(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder, path))

    def _run(self, match: re.Match[str]) -> str:
        options = re.findall(r"(-w|--with|--from)[\s=]+(\S+)", match["options"])
        packages = [package.strip("'\"") for _, package in options]
        if match["tool"].split() != ["uv", "run"] and "--from" not in match["options"]:
            packages.append(match["program"] + (match["version"] or "").replace("@", "==").replace("==latest", ""))
        self.installs += [Install("uv", tuple(packages))] if packages else []
        python = "python " if match["program"].rstrip('"').endswith(".py") else ""
        return f'env PATH="{VENV}/bin:$PATH" {python}{match["program"]}'


def _leading(pattern: re.Pattern[str], text: str) -> str:
    return match[0] if (match := pattern.match(text)) else ""


def shell_lines(text: str) -> Iterator[tuple[str, bool]]:
    """Each line with its continuations and open quotes, and whether it is code and not a here-document."""
    line_pattern = re.compile(rf"(?:(?<![^\s;])#[^\n]*|<<-?\s*['\"]?\w+['\"]?|{_QUOTED}|\\.|[^\n])*\n?", re.DOTALL)
    position = 0
    while position < len(text) and (line := line_pattern.match(text, position)):
        yield line[0], True
        position = line.end()
        for name in re.findall(r"""(?<!<)<<-?\s*['"]?([A-Za-z_]\w*)""", line[0].partition("#")[0]):
            end = re.compile(rf"(?m)^\t*{name}$\n?").search(text, position)
            if end:
                yield text[position : end.end()], False
                position = end.end()
