"""Fetching the files of a hub dataset's split. Nothing of the dataset's is run."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from temper.envs.rows.hub_layout import NotInDataset, for_client, matching, split_patterns
from temper.envs.rows.hub_name import HubName
from temper.envs.rows.patterns import MAX_FILES
from temper.errors import InputError

MAX_GIB = 32
_LISTING_TIMEOUT = 30
_CARD = "README.md"


def fetch_split(name: HubName) -> list[Path]:
    """In the hub's cache, which serves them when the hub is out of reach. Raises InputError."""
    try:
        return _fetch(name)
    except NotInDataset as error:
        raise InputError(f"the dataset {name.repo} {error}") from None
    except GatedRepoError:
        raise InputError(f"the dataset {name.repo} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except RevisionNotFoundError:
        raise InputError(f'the dataset {name.repo} has no revision "{name.revision}"') from None
    except RepositoryNotFoundError:
        raise InputError(
            f"{name.repo} is neither a file nor a dataset on the hub; a private one needs HF_TOKEN"
        ) from None
    except Exception as error:  # The client raises its own, its transport's and the system's errors, with no base.
        raise InputError(
            f"{name.repo} is not a file, and neither the hub nor its cache provided such a dataset: {_reason(error)}"
        ) from None


def _fetch(name: HubName) -> list[Path]:
    try:
        info = huggingface_hub.HfApi().dataset_info(
            name.repo, revision=name.revision, files_metadata=True, timeout=_LISTING_TIMEOUT
        )
    except Exception as failure:
        try:
            return _from_cache(name)
        except NotInDataset as error:
            raise NotInDataset(f"{error} (That is the cached copy. The hub: {_reason(failure)})") from None
        except Exception:
            raise failure from None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    configs = _configs(_snapshot(name, [_CARD])) if _CARD in sizes else None
    files = _found(name, split_patterns(name, configs, sizes), list(sizes))
    if len(files) > MAX_FILES or sum(map(sizes.__getitem__, files)) > MAX_GIB << 30:
        raise NotInDataset(
            f"has over {MAX_FILES} files or {MAX_GIB} GiB in that split; name a part, as in {name.repo}:{files[0]}"
        )
    folder = _snapshot(name, [file.replace("[", "[[]") for file in files])
    return [folder / file for file in files]


def _from_cache(name: HubName) -> list[Path]:
    folder = _snapshot(name, [_CARD], offline=True)
    cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    patterns = split_patterns(name, _configs(folder), cached)
    _snapshot(name, list(map(for_client, patterns)), offline=True)  # The client refuses a half-finished download.
    return [folder / file for file in _found(name, patterns, cached)]


def _found(name: HubName, patterns: list[str], files: list[str]) -> list[str]:
    if not (found := matching(patterns, files)):
        raise NotInDataset(f'has no Parquet, JSON, JSONL, CSV or TSV file for "{name.split or "train"}"')
    return found


def _snapshot(name: HubName, patterns: list[str], offline: bool = False) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            name.repo, repo_type="dataset", revision=name.revision, allow_patterns=patterns, local_files_only=offline
        )
    )


def _configs(folder: Path) -> Any:
    if not (folder / _CARD).is_file():
        return None
    return (huggingface_hub.metadata_load(folder / _CARD) or {}).get("configs")


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
