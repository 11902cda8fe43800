"""What an image's name asks for, in the terms that its stand-in is built from."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from temper.sandbox.oci import Reference

NEWEST_RELEASE = "trixie"
PYTHON_PACKAGES = ("ca-certificates", "netbase", "tzdata")
"""What a slim Python image adds to Debian."""

_UNNAMED_PYTHON = "3.13"
_NUMBERED = {"11": "bullseye", "12": "bookworm", "13": "trixie", "stable": NEWEST_RELEASE, "latest": NEWEST_RELEASE}
_RELEASES = "bullseye|bookworm|trixie"
_PYTHON_TAG = re.compile(
    rf"(?:latest|3|(?P<version>3\.\d{{1,2}}(?:\.\d{{1,2}})?))?-?(?P<slim>slim)?-?(?P<release>{_RELEASES})?"
)
_DEBIAN_TAG = re.compile(rf"(?P<release>{_RELEASES}|{'|'.join(_NUMBERED)})(\.\d+|-\d{{8}})?(-slim)?")
_UBUNTU_YEARS = {"bionic": 18, "focal": 20, "jammy": 22, "noble": 24, "latest": 24}
_COMPILERS = (
    *("build-essential", "curl", "file", "git", "libffi-dev", "libssl-dev", "pkg-config"),
    *("procps", "unzip", "wget", "xz-utils", "zlib1g-dev"),
)


@dataclass(frozen=True)
class StandIn:
    family: Literal["debian", "ubuntu", "python", "uv"]
    release: str = NEWEST_RELEASE
    version: str | None = None
    """Of Python or uv."""
    year: int = 0
    """Of an Ubuntu release, without the century."""
    packages: tuple[tuple[str, ...], ...] = ()
    """Debian packages, in groups that each make a layer."""
    workdir: str = "/"

    @classmethod
    def of(cls, name: str) -> "StandIn | None":
        """None if there is no stand-in with the release and version that `name` asks for."""
        registry, repository, tag, _ = Reference.parse(name)
        if match := re.fullmatch(r".*/t-bench/(python|ubuntu)-(\d+)-(\d+)", repository):
            version = f"{match[2]}.{match[3]}"
            base = cls.of(f"python:{version}-slim-bookworm" if match[1] == "python" else f"ubuntu:{version}")
            return base and replace(base, packages=(PYTHON_PACKAGES, ("asciinema", "tmux")), workdir="/app")
        if (registry, repository) == ("ghcr.io", "astral-sh/uv") and re.fullmatch(r"latest|\d+(\.\d+){1,2}", tag):
            return cls("uv", version=None if tag == "latest" else tag)
        official = re.fullmatch(r"(?:.*/)?library/(\w+)", repository)
        match official and official[1]:
            case "python" if asked := _PYTHON_TAG.fullmatch(tag):
                old = asked["version"] and int(asked["version"].split(".")[1]) <= 11
                release = asked["release"] or ("bookworm" if old else NEWEST_RELEASE)
                packages = (PYTHON_PACKAGES,) if asked["slim"] else (PYTHON_PACKAGES, _COMPILERS)
                return cls("python", release, asked["version"] or _UNNAMED_PYTHON, packages=packages)
            case "debian" if asked := _DEBIAN_TAG.fullmatch(tag):
                return cls("debian", _NUMBERED.get(asked["release"], asked["release"]))
            case "ubuntu":
                year = int(tag[:2]) if tag[:2].isdecimal() else _UBUNTU_YEARS.get(tag.partition("-")[0], 25)
                # Older is safer: a newer Python has no wheels for old pins, and a newer GCC refuses more C.
                return cls("ubuntu", "bookworm" if year <= 24 else NEWEST_RELEASE, year=year)
        return None

    def __str__(self) -> str:
        if self.family == "uv":
            return "uv and uvx from PyPI"
        if self.family == "ubuntu":
            return f"a minimal Debian {self.release}, with Debian's versions of Python and of every package"
        return f"a minimal Debian {self.release}" + (f" with Python {self.version}" if self.version else "")
