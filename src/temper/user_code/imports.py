"""Imports a user's modules from source that was read earlier, whatever has since happened to their files."""

import importlib.util
import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import psutil

from temper.user_code.sources import added_folders


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, sources: Mapping[str, bytes]) -> None:
        super().__init__(name, path)
        self.source, self.sources = sources[path], sources

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self.source, self.path, "exec", dont_inherit=True)
        # Tracebacks show these lines. Without a time of change, the entry is never compared with the file.
        lines = importlib.util.decode_source(self.source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.source), None, lines, self.path
        return code


class _Finder:
    """It follows `sys.path` as Python's own finder does, and answers only for the files that it has."""

    def __init__(self) -> None:
        self._sources: dict[str, bytes] = {}
        self._packages: set[str] = set()
        self._names: set[str] = set()

    def serve(self, sources: Mapping[str, bytes], folder: Path | None) -> None:
        """`folder` becomes the first place to look in, after what is installed."""
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if folder and (str(folder) in added_folders or str(folder) not in sys.path):
            added_folders[:] = dict.fromkeys([str(folder), *added_folders])
            sys.path[:] = [*(entry for entry in sys.path if entry not in added_folders), *added_folders]
        self._forget_other_versions(sources, folder)
        self._sources = {**self._sources, **sources}  # A new one, since loaders keep the old.
        for path in map(Path, sources):
            self._packages.update(map(str, path.parents))
            self._names.update(path.with_suffix("").parts)

    def spec(self, name: str, path: str) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, self._sources))
        assert spec is not None
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        last, portions = name.rpartition(".")[2], []
        if last not in self._names or target is not None:  # `importlib.reload` asks for the file as it is now.
            return None
        for entry in sys.path if path is None else path:
            stem = os.path.abspath(Path(entry, last))  # noqa: PTH100 (links stay as they are)
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if file in self._sources:
                    return self.spec(name, file)
            if (on_disk := PathFinder.find_spec(name, [entry])) and on_disk.loader:
                return None
            portions += [stem] * (bool(on_disk) or stem in self._packages)
        if all(map(os.path.isdir, portions)):
            return None
        spec = ModuleSpec(name, None, is_package=True)  # A package without __init__.py, of which a folder is gone.
        spec.submodule_search_locations = portions
        return spec

    def _forget_other_versions(self, sources: Mapping[str, bytes], folder: Path | None) -> None:
        """A module is out of date if any of these files has changed since its import, as it may hold on to that one."""
        tops = {Path(path).relative_to(folder).parts[0] for path in sources if folder and folder in Path(path).parents}
        tops, ours, others = {top.removesuffix(".py") for top in tops}, {}, []
        for name, module in list(sys.modules.items()):
            attributes = vars(module) if type(module) is ModuleType and name != "__main__" else {}
            if (file := attributes.get("__file__")) in sources:
                ours[name] = _is_current(attributes.get("__loader__"), sources)
            elif isinstance(attributes.get("__loader__"), _Loader) and name.partition(".")[0] in tops:
                others += [name] * (folder not in Path(str(file)).parents)  # Another project's, of the same name.
            elif name.partition(".")[0] in tops and not file and type(portions := attributes.get("__path__")) is list:
                others += [name] * all(folder not in Path(each).parents for each in portions[:1])  # From `find_spec`.
        for name in [*others, *(name for name, is_current in ours.items() if others or not is_current)]:
            parent, _, last = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(last, None)
            del sys.modules[name]


def _is_current(loader: object, sources: Mapping[str, bytes]) -> bool:
    if isinstance(loader, _Loader):
        return all(loader.sources.get(path, source) == source for path, source in sources.items())
    try:  # The user's own program has imported it.
        return bool(max(Path(path).stat().st_ctime for path in sources) < psutil.Process().create_time())
    except OSError:
        return False


FINDER = _Finder()
