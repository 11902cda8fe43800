"""One stage of a Dockerfile: its base, the actions that make its layers, and the settings of its image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from temper.sandbox.files import File, digest
from temper.sandbox.protocol import Image

# An action's repr is its cache key.


@dataclass(frozen=True)
class Run:
    label: str = field(repr=False)
    command: str
    env: Mapping[str, str]
    workdir: str
    user: str | None


@dataclass(frozen=True)
class Folder:
    path: str
    user: str | None = None


@dataclass(frozen=True)
class Copy:
    files: dict[str, File]
    single_name: str | None = None
    """The source's name, where one file goes to a path that may turn out to be a folder."""
    owner: str | None = None

    def __repr__(self) -> str:
        return f"Copy({digest(self.files)}, {self.single_name!r}, {self.owner!r})"


@dataclass(frozen=True)
class CopyFrom:
    """A COPY from another stage or image."""

    label: str = field(repr=False)
    source: "Stage" = field(repr=False)
    patterns: tuple[str, ...]
    target: str
    into_folder: bool
    owner: str | None
    mode: int | None


Action = Run | Folder | Copy | CopyFrom


@dataclass(eq=False)
class Stage:
    base: "Stage | str"
    """An earlier stage, or the name of an image."""
    config: Image
    """The image so far, without its layers."""
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    args: dict[str, str] = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    sets_cmd: bool = False

    def inputs(self) -> Iterator["Stage"]:
        """The stages that must be built first."""
        if isinstance(self.base, Stage):
            yield self.base
        yield from (action.source for action in self.actions if isinstance(action, CopyFrom))
