"""Dockerfile lines that fetch at build time what a task's scripts install, so that they run with no network.

A verifier's and a service's packages are installed. A solution's are only stored, because installing them is part of
the task: the agent's own `apt-get`, `pip`, `uv` and `npm` find them in the store.
"""

import dataclasses
import re
import shlex
from collections.abc import Sequence

from temper.envs.harbor.installs import VENV, Install, Script
from temper.sandbox import Image
from temper.sandbox.proxy import HostRule

STORE = "/opt/temper-packages"
APT_SETTINGS = "/etc/apt/apt.conf.d/99temper-packages"
_USE_UV_CACHE = f"\nENV UV_CACHE_DIR={STORE}/uv UV_OFFLINE=1 UV_LINK_MODE=copy"
INLINE_DEPENDENCIES = (
    f"{_USE_UV_CACHE}\nUSER root\nRUN mkdir -p {STORE}/uv && for file in $(grep -ls '^# /// script' *.py); "
    f'do UV_OFFLINE=0 uv sync --script "$file" || exit; done && chmod -R a+rwX {STORE}/uv'
)
"""Installs what the scripts in the working folder declare for `uv run`."""

_APT_INSTALL = "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y"
_WITH_PYTHON = f"command -v python3 || {{ {_APT_INSTALL} --no-install-recommends python3 ca-certificates; }}"
_WITH_PIP = f"python3 -m pip --version || {{ {_APT_INSTALL} --no-install-recommends python3-pip python3-venv; }}"
_PIP_FOLDER = """"$(python3 -c 'import pip; print(pip.__path__[0])')\""""
_PIP_OPTIONS = "--no-cache-dir --no-compile --use-pep517"  # A new environment has no setuptools to run a setup.py.
_RUN = re.compile(r"(?im)^[ \t]*RUN\s(?:.*\\[ \t]*\n)*.*")
_UV_INSTALLER = re.compile(
    r"(?:curl|wget)\s[^|&;]*astral\.sh/uv/(?:(?P<version>[\d.]+)/)?install\.sh['\"]?\s*\|\s*(?:ba)?sh\b(?![ \t]*-)"
)
_PLACE_UV = (
    f"{{ mkdir -p ~/.local/bin && cp {STORE}-uv/* ~/.local/bin && "
    "echo 'export PATH=~/.local/bin:$PATH' | tee -a ~/.profile ~/.bashrc >~/.local/bin/env; }"
)
_FROM = re.compile(r"(?im)^[ \t]*(FROM\s+(?:--\S+\s+)?\S+)(?:\s+AS\s+\S+)?[ \t]*$")
_AFFECTS_INSTALLS = re.compile(r"(?im)^\s*(?:(?:RUN|ARG|FROM)\s|ENV\s.*(?:PATH|PIP_|PYTHON|PROXY|\\$)|COPY\s.*/etc/)")

# Building a source archive needs packages of its own, and so it is built while they are in reach.
_BUILD_WHEELS = (
    f"for file in {STORE}/wheels/*.tar.gz; do [ ! -e $file ] || "
    f"! python3 -m pip wheel --no-cache-dir --no-deps -w {STORE}/wheels $file || rm $file; done"
)
_BUILD_NEEDS = (
    "from pip._vendor import tomli; "
    """print(*tomli.load(open("pyproject.toml", "rb"))["build-system"]["requires"], "editables", sep="\\n")"""
)
_NEW_FOLDER = "$(mktemp -d /tmp/temper-XXXXXX)"
_USE_NPM_CACHE = (
    f"\nENV npm_config_cache={STORE}/npm npm_config_prefer_offline=true npm_config_fetch_retries=0 "
    "npm_config_audit=false npm_config_update_notifier=false"
)

# The store's packages become a repository of their own, and apt's only source.
_APT_INDEX = (
    f"cd {STORE}/apt && rm -rf partial lock && number=0 && for file in *.deb; do [ -e $file ] || continue; "
    "number=$((number + 1)); mv $file $number.deb; dpkg-deb -f $number.deb; echo Filename: ./$number.deb; "
    "echo Size: $(wc -c <$number.deb); echo SHA256: $(sha256sum <$number.deb | cut -c-64); echo; done >Packages && "
    "printf 'Date: %s\\nSHA256:\\n %s %s Packages\\n' \"$(date -Ru -d @0)\" $(sha256sum <Packages | cut -c-64) "
    f"$(wc -c <Packages) >Release && echo 'deb [trusted=yes] file:{STORE}/apt ./' >sources.list"
)
_USE_APT_INDEX = (
    f"""mkdir -p {STORE}/lists && echo 'Dir::Etc::SourceList "{STORE}/apt/sources.list"; Dir::Etc::SourceParts "-"; """
    f"""Dir::State::Lists "{STORE}/lists";' >{APT_SETTINGS} && apt-get update"""
)


def with_uv_from_its_image(dockerfile: str) -> str:
    """uv's installer downloads from hosts that a build may not reach. This leaves the same files without it."""

    def rewrite(run: re.Match[str]) -> str:
        if not (installer := _UV_INSTALLER.search(run[0])):
            return run[0]
        copy = f"COPY --from=ghcr.io/astral-sh/uv:{installer['version'] or 'latest'} /uv /uvx {STORE}-uv/"
        return f"{copy}\n{run[0].replace(installer[0], _PLACE_UV)}"

    return _RUN.sub(rewrite, dockerfile)


def with_installed(dockerfile: str, script: Script) -> str:
    """`dockerfile` with the installs that were hoisted from `script`. It may end as root, whatever its user was."""
    installs = [each for each in script.installs if each.packages]
    commands = [_apt_command(_APT_INSTALL, each) for each in installs if each.tool == "apt"]
    if pip := [each for each in installs if each.tool == "pip"]:
        commands += _unless_python_image(dockerfile, _WITH_PIP)
        commands += [
            _command("PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir", each) for each in pip
        ]
    if not script.uses_uv:
        return _extended(dockerfile, _as_root(commands))
    # Of two pins of one package, the later counts.
    names = {re.split(r"[^\w.-]", name)[0]: name for each in installs if each.tool == "uv" for name in each.packages}
    make = f"python3 -m venv --without-pip {'--system-site-packages ' * bool(pip and not names)}{VENV}"
    if names:  # An old pip has no --python, and so it is run by the environment's own Python.
        make += f" && {VENV}/bin/python {_PIP_FOLDER} install -I {_PIP_OPTIONS} {shlex.join(names.values())}"
        # Much of a package such as pandas is its own tests, which no verifier imports.
        make += f" && {{ {VENV}/bin/python -m compileall -qq -x /tests/ {VENV}/lib || true; }}"
    venv = _as_root([*_unless_python_image(dockerfile, _WITH_PIP), make])
    bases = list(_FROM.finditer(dockerfile))
    if len(bases) != 1 or re.search(r"(?im)^\s*ENV\s.*\b(PIP_\w+|PATH)\b", dockerfile):
        return _extended(dockerfile, _as_root(commands)) + venv
    # In a stage of its own, the environment is built once for all tasks that have this base.
    start, stage = bases[0].start(), f"{bases[0][1]} AS temper-verifier{venv}\n"
    extended = _extended(dockerfile, _as_root([*_unless_python_image(dockerfile, _WITH_PYTHON), *commands]))
    return f"{extended[:start]}{stage}{extended[start:]}\nCOPY --from=temper-verifier {VENV} {VENV}"


def store_lines(dockerfile: str, scripts: Sequence[Script]) -> tuple[str, str]:
    """The lines that fill the store, and those that make the installers use it. Other installs go between them."""
    installs = [each for script in scripts for each in script.installs]
    apt = [each for each in installs if each.tool == "apt" and each.packages]
    pip = [each for each in installs if each.tool == "pip"]
    fill, use = "", ""
    if apt:
        lists = "-o Dir::State::Lists=/tmp/temper-lists"
        download = f"apt-get {lists} -o Dir::Cache::Archives={STORE}/apt install -y --download-only --reinstall"
        steps = [f"mkdir -p {STORE}/apt/partial /tmp/temper-lists/partial", f"apt-get {lists} update"]
        steps += [*(_apt_command(download, each) for each in apt), "rm -rf /tmp/temper-lists", _APT_INDEX]
        fill += _as_root([" && ".join(steps)])
        use += _as_root([_USE_APT_INDEX])
    if pip:  # A package that is built from source, such as the task's own, needs setuptools.
        download = f"python3 -m pip download --no-cache-dir -d {STORE}/wheels"
        wanted = [Install("pip", ("setuptools", "wheel"), optional=True), *pip]
        steps = [
            f"mkdir -p {STORE}/wheels",
            *(_command(download, each) for each in wanted if each.packages or each.options),
            *(_project_download(download, each.project) for each in pip if each.project),
            "rm -rf /tmp/temper-*",
            _BUILD_WHEELS,
        ]
        fill += _as_root([*_unless_python_image(dockerfile, _WITH_PIP), " && ".join(steps)])
        use += f"\nENV PIP_FIND_LINKS={STORE}/wheels PIP_RETRIES=0 PIP_DISABLE_PIP_VERSION_CHECK=1"
    if npm := [each for each in installs if each.tool == "npm"]:
        steps = [f"mkdir -p {STORE}/npm", *map(_npm_download, npm), "rm -rf /tmp/temper-*"]
        fill += _USE_NPM_CACHE + _as_root([" && ".join([*steps, f"chmod -R a+rwX {STORE}/npm"])])
    if version := next((script.uv_version for script in scripts if script.uses_uv), None):
        if "astral" not in dockerfile:
            fill += f"\nCOPY --from=ghcr.io/astral-sh/uv:{version} /uv /uvx /usr/local/bin/"
        # A project resolves packages for every platform, and `uv pip` and `--with` for this one. Each caches its own.
        new = f"cd {_NEW_FOLDER}"
        ways = f"{new} && uv init -q --name temper-store && uv add", f"{new} && uv venv -q && uv pip install"
        steps = [f"export UV_OFFLINE=0 UV_CACHE_DIR={STORE}/uv", f"mkdir -p {STORE}/uv"]
        steps += [_command(way, each) for each in installs for way in ways if each.tool == "uv" and each.packages]
        steps += ["rm -rf /tmp/temper-*", f"chmod -R a+rwX {STORE}/uv"]
        fill += _as_root([*_unless_python_image(dockerfile, _WITH_PYTHON), " && ".join(steps)])
        use += _USE_UV_CACHE
    return fill, use


def reaches(hosts: Sequence[str], *names: str) -> bool:
    """Whether the entries of an `allowed_hosts` allow one of `names`."""
    return any(HostRule.parse(host).matches(name, port) for host in hosts for name in names for port in (80, 443))


def online(image: Image, hosts: Sequence[str]) -> Image:
    """`image`, without the setting that keeps uv to its cache, if it may reach PyPI."""
    if not reaches(hosts, "pypi.org"):
        return image
    return dataclasses.replace(image, env={name: value for name, value in image.env.items() if name != "UV_OFFLINE"})


def _command(start: str, install: Install) -> str:
    command = f"{start} {shlex.join([*install.options, *install.packages])}"
    return f"{{ {command} || true; }}" if install.optional else command


def _project_download(download: str, project: str) -> str:
    """What a project needs to be built and to run. pip writes into its folder, so it gets a copy."""
    folder, bracket, extras = project.partition("[")
    copy = f"cd {shlex.quote(folder or '.')} && ls | grep -qxE 'setup.py|pyproject.toml' && copy={_NEW_FOLDER}"
    needs = f"python3 -c {shlex.quote(_BUILD_NEEDS)} >$copy.txt && {download} -r $copy.txt"
    return (
        f"{{ ({copy} && cp -a . $copy && {{ {needs}; {download} $copy{shlex.quote(bracket + extras)}; }}) || true; }}"
    )


def _npm_download(install: Install) -> str:
    """Installing into a new folder leaves the packages in npm's cache."""
    copy = f"copy={_NEW_FOLDER}; cp {shlex.quote(install.project or '.')}/package*.json $copy"
    return f"{{ {copy}; npm install --ignore-scripts --prefix $copy {shlex.join(install.packages)} || true; }}"


def _apt_command(start: str, install: Install) -> str:
    """A mirror drops a version when the next one comes, and a stand-in never had Ubuntu's."""
    unpinned = dataclasses.replace(install, packages=tuple(name.partition("=")[0] for name in install.packages))
    if unpinned == install:
        return _command(start, install)
    pinned = _command(start, dataclasses.replace(install, optional=False))
    return f"{{ {{ {pinned}; }} || {{ {_command(start, unpinned)}; }}; }}"


def _unless_python_image(dockerfile: str, command: str) -> list[str]:
    return [] if "python" in "".join(_FROM.findall(dockerfile)[-1:]) else [command]


def _as_root(commands: Sequence[str]) -> str:
    return "".join(["\nUSER root", *(f"\nRUN {command}" for command in commands)]) if commands else ""


def _extended(dockerfile: str, lines: str) -> str:
    """Puts `lines` right after FROM if no later line could affect them, so that tasks share layers. Else appends."""
    start = _FROM.search(dockerfile)
    if start and not _AFFECTS_INSTALLS.search(dockerfile, start.end()):
        return dockerfile[: start.end()] + lines + dockerfile[start.end() :]
    return dockerfile + lines
