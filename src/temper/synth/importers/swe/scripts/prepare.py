"""Turns a data set's image into a task's start state, in which nothing holds the fix. It runs while the image builds.

Usage: prepare.py agent|verifier. Only the verifier's image keeps the hidden tests.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

HERE, REPOSITORY = Path(__file__).parent, Path("/testbed")
START = "/opt/start.git"
"""A copy of the start state's repository. The submission is a diff against it, whatever the agent did with git."""

_INSTALL_FOLDER = re.compile(r".*/((site|dist)-packages|[^/]+\.egg|_vendor|build/lib[^/]*)")
_NOT_SEARCHED = {"/proc", "/sys", "/dev", "/run"}


def git(*arguments: str, stdin: bytes = b"", check: bool = True) -> bytes:
    settings = ["safe.directory=*", "user.name=task", "user.email=task@localhost", "commit.gpgsign=false", "gc.auto=0"]
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, cwd=REPOSITORY)
    if check and done.returncode:
        sys.exit(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def apply(patch: Path) -> None:
    if patch.exists():
        git("apply", "--whitespace=nowarn", str(patch))


def packages_of(paths: list[str]) -> dict[str, Path]:
    """The top-level packages and modules that hold these files, by name."""
    packages = {}
    for path in (REPOSITORY / name for name in paths if name.endswith(".py")):
        above = [folder for folder in path.parents if REPOSITORY in folder.parents]
        top = ([path] + [folder for folder in above if (folder / "__init__.py").exists()])[-1]
        if top.exists() and top.parent.name in (REPOSITORY.name, "src", "lib"):
            packages[top.name] = top
    return packages


def replace_copies(packages: dict[str, Path]) -> None:
    """Links each installed copy to the repository's own, and deletes archives. Either may hold a later version."""
    names = "|".join(re.escape(Path(name).stem) for name in packages)
    archive = re.compile(rf"(?i)({names})-\d.*\.(whl|egg|conda|tar\.\w+|zip)")
    for parent, folders, files in os.walk("/"):
        folders[:] = [name for name in folders if name != ".git" and str(Path(parent, name)) not in _NOT_SEARCHED]
        for path in (Path(parent, name) for name in files if archive.fullmatch(name)):
            if path.suffix == ".egg" and parent.endswith("-packages"):  # It is on sys.path, so it must stay.
                zipped = path.rename(path.with_suffix(".zipped"))
                zipfile.ZipFile(zipped).extractall(path)
                zipped.unlink()
                folders.append(path.name)
            else:
                path.unlink()
        if _INSTALL_FOLDER.fullmatch(parent):
            for name in packages.keys() & {*folders, *files}:
                remove(Path(parent, name))
                remove_bytecode(Path(parent, name))
                Path(parent, name).symlink_to(packages[name])


def remove_bytecode(source: Path) -> None:
    for path in (*source.parent.glob(f"__pycache__/{source.stem}.*"), *source.parent.glob(f"{source.stem}.py[co]")):
        remove(path)


def restart_history(new_files: list[str], hidden: list[str]) -> None:
    """Replaces the history by one commit. It keeps the latest tag, from which some projects read their version."""
    tag = git("describe", "--tags", "--abbrev=0", check=False).decode().strip()
    tracked = [os.fsdecode(name) for name in git("ls-files", "-z").split(b"\0") if name]
    for folder in (REPOSITORY, *(REPOSITORY / name for name in tracked if (REPOSITORY / name).is_dir())):
        remove(folder / ".git")
    names = [name for name in tracked + new_files if name not in hidden]
    kept = [name for name in names if (REPOSITORY / name).is_file() or (REPOSITORY / name).is_symlink()]
    git("init", "-q")
    git("update-index", "--add", "-z", "--stdin", stdin=b"".join(os.fsencode(name) + b"\0" for name in kept))
    git("commit", "-q", "--no-verify", "-m", "Start")
    if tag:
        git("tag", tag)
    # What the image's build left untracked, such as a virtual environment, is no part of a submission.
    others = git("ls-files", "--others", "--directory", "--exclude-standard", "-z").split(b"\0")[:-1]
    (REPOSITORY / ".git/info").mkdir(exist_ok=True)
    (REPOSITORY / ".git/info/exclude").write_bytes(b"".join(b"/%s\n" % name for name in others))


def list_hidden_tests(places: list[Path]) -> None:
    """Temper keeps submitted code from the files in this list."""
    files = [path for place in places for path in (place.glob("*.py") if place.is_dir() else [place])]
    (HERE / "hidden-tests.txt").write_bytes(b"".join(bytes(path.resolve()) + b"\n" for path in files))


def main(role: str) -> None:
    plan = json.loads((HERE / "start.json").read_bytes())
    apply(HERE / "bug.patch")
    for name in plan["secret"] + (plan["hidden"] if role == "agent" else []):
        remove(REPOSITORY / name)
    for name in plan["fixed"] + plan["hidden"]:
        remove_bytecode(REPOSITORY / name)
    for installer in ("pip", "uv"):  # A cache may hold a later version of the project.
        remove(Path("/root/.cache", installer))
    if packages := packages_of(plan["fixed"]):
        replace_copies(packages)
    restart_history(plan["fixed"], plan["hidden"])
    if role == "agent":
        shutil.copytree(REPOSITORY / ".git", START)
    else:
        apply(HERE / "tests.patch")
        list_hidden_tests([REPOSITORY / name for name in plan["hidden"]])


if __name__ == "__main__":
    main(sys.argv[1])
