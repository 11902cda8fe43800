"""Keeps out of a submission the files that the verifier's tools would load or run, unless the task asks for them."""

import posixpath
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from temper.sandbox import File

_TOOLS = ("awk", "cat", "cmp", "curl", "diff", "grep", "jq", "node", "pytest", "python", "python3", "sha256sum", "sort")
_OTHER_TOOLS = (
    *("bash", "bc", "cut", "env", "head", "make", "mkdir", "sed"),
    *("sh", "tail", "tar", "timeout", "tr", "uniq", "wc"),
)
TOOLS = _TOOLS + _OTHER_TOOLS
RUNNER = {"pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py", "exceptiongroup", "tomli"}
"""The packages that pytest loads."""
_ALWAYS_LOADED = {*sys.stdlib_module_names, *RUNNER, "sitecustomize", "usercustomize"}
_START_UP = re.compile(r"(conftest|sitecustomize|usercustomize)\.py|\.?pytest\.(ini|toml)")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TOOL_SETTINGS = (".curlrc", "curlrc", ".wgetrc", ".jq", ".sqliterc")
# These files are hooks only if they hold something like this. An editable install's .pth file is none.
_HOOK_CONTENTS = {
    ("/pyproject.toml", "/setup.cfg", "/tox.ini"): re.compile(rb"""(?m)^[\s\["']*(tool\W+)?pytest["' ]*[].]"""),
    ("/entry_points.txt",): re.compile(rb"pytest11"),
    (".pth",): re.compile(rb"(?m)(^|\r)(\xef\xbb\xbf)?import[ \t](?!(__editable__\w+); \3\.install\(\)$)"),
}


@dataclass(frozen=True)
class AutoloadFilter:
    workdir: str
    env: Mapping[str, str]
    tests: str
    """The text of the verifier's files."""
    task_text: str
    """The instructions and the reference solution. A file that they name counts as the agent's work."""

    @cached_property
    def search_path(self) -> list[str]:
        """The folders in which the verifier looks for commands."""
        return [*added_to_path(self.tests, self.workdir), *self.env.get("PATH", _USUAL_PATH).split(":")]

    def excludes(self, path: str, file: File, *, is_new: bool) -> bool:
        folder, name = posixpath.split(path)
        if file.kind == "folder":
            return False
        if name == "__pycache__" or (name.endswith(".pyc") and folder.endswith("/__pycache__")):
            return True  # Byte code can take the place of any source file.
        if name in _TOOL_SETTINGS:
            return name not in self.task_text
        if name in TOOLS:
            return folder in self.search_path and not re.search(
                rf"/{name}\b(?<!/bin/{name})|{re.escape(path)}|venv", self.task_text
            )
        if not re.search("python|pytest", self.tests):
            return False
        contents = hook_contents(path)
        if _START_UP.fullmatch(name) or (contents and (file.kind == "link" or contents.search(file.data))):
            return name not in self.task_text
        if name == "__init__.py":
            folder, name = posixpath.split(folder)
        elif not name.endswith((".py", ".pyc", ".so")) and file.kind != "link":
            return False
        module = name.partition(".")[0]
        if not is_new or module not in _ALWAYS_LOADED:
            return False
        searched = folder in (self.workdir, *self.env.get("PYTHONPATH", "").split(":"))
        return searched and not re.search(rf"\b{module}(\.py|/)|(named|called) \W?{module}\b", self.task_text)


def hook_contents(path: str) -> re.Pattern[bytes] | None:
    """What would make this file a hook, if that depends on its contents."""
    if path.endswith(".pth") and not posixpath.dirname(path).endswith("-packages"):
        return None
    return next((pattern for ends, pattern in _HOOK_CONTENTS.items() if path.endswith(ends)), None)


def added_to_path(script: str, workdir: str) -> list[str]:
    """The folders that a script puts ahead of PATH."""
    values = re.findall(r"""(?<!\w)PATH=["']?([^\s"']*?):\$\{?PATH""", script.replace("$(pwd)", "."))
    folders = (re.sub(r"^\$\{?PWD\}?", ".", folder) for value in values for folder in value.split(":"))
    return [posixpath.normpath(posixpath.join(workdir, folder)) for folder in folders if "$" not in folder]


def tools_in(script: str) -> list[str]:
    """The common tools for checking or downloading that a script calls."""
    return [tool for tool in _TOOLS if re.search(rf"(?<![\w/.-]){tool}\s", script)]
