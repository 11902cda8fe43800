"""Stores audits on disk, in a task's folder or in the cache. A stored audit is valid for one content hash.

Training trusts only the cache, since anyone can write a certificate into a task's folder.
"""

import hashlib
import logging
import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from temper.envs.audit.results import Audit
from temper.envs.harbor.task import CERTIFICATE, Task
from temper.sandbox import SandboxSettings
from temper.sandbox.bubblewrap.store import default_cache, make_folder

_MAX_BYTES = 64 << 20
_CERTIFIED = "certified"
_CHECKS = "checks-4"
"""The number goes up whenever the checks change, so that tasks are audited again."""

log = logging.getLogger("temper")


class _Certificate(BaseModel):
    format: Literal[1]
    audit: Audit


def write_certificate(task: Task, audit: Audit, cache: Path | None = None) -> Path:
    """Stores an audit as certificate.json in the task's folder, or as HASH.json in the folder `cache`.

    The task's content hash leaves certificate.json out, and stays the same when the folder is moved or renamed. Raises
    OSError, and ValueError for the verdict "error".
    """
    if audit.verdict == "error":
        raise ValueError(f"an error is no verdict to certify: {audit.reason}")
    path = cache / f"{audit.content_hash}.json" if cache else task.folder / CERTIFICATE
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        draft.write_text(_Certificate(format=1, audit=audit).model_dump_json(indent=1) + "\n", "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def read_certificate(task: Task, cache: Path | None = None) -> Audit | None:
    """Reads the audit of the task's current content from the task's folder, or else from `cache`.

    Returns None if there is no certificate, or if it is stale, damaged or in another format. Hashing the task may raise
    InputError.
    """
    content_hash = task.content_hash()
    return _read(task, content_hash, [task.folder / CERTIFICATE, *([cache / f"{content_hash}.json"] if cache else [])])


def cached_audit(task: Task, settings: SandboxSettings) -> Audit | None:
    """An audit that was made with this cache. Hashing the task may raise InputError."""
    content_hash = task.content_hash()
    folders = (cache_for(settings).with_name(_CERTIFIED), cache_for(settings))
    return _read(task, content_hash, [folder / f"{content_hash}.json" for folder in folders])


def _read(task: Task, content_hash: str, paths: list[Path]) -> Audit | None:
    for path in paths:
        try:
            if path.is_file() and path.stat().st_size <= _MAX_BYTES:
                audit = _Certificate.model_validate_json(path.read_bytes()).audit
                if audit.content_hash == content_hash and audit.verdict != "error":
                    return audit.model_copy(update={"task": task.name})
        except (OSError, ValidationError):
            continue
    return None


def cache_for(settings: SandboxSettings) -> Path:
    """The cache folder for these sandbox settings. A verdict can depend on the sandbox's limits and allowed hosts."""
    key = hashlib.sha256(settings.model_dump_json(exclude={"cache"}).encode()).hexdigest()[:16]
    return (settings.cache or default_cache()) / "audits" / _CHECKS / key


def cache_audit(task: Task, audit: Audit, settings: SandboxSettings) -> None:
    """Stores an audit for training with these settings."""
    _store(task, audit, cache_for(settings))


def certify(task: Task, audit: Audit, settings: SandboxSettings) -> None:
    """Stores an audit in the task's folder, and for training with this cache and any settings. Raises OSError."""
    write_certificate(task, audit)
    _store(task, audit, cache_for(settings).with_name(_CERTIFIED))


def _store(task: Task, audit: Audit, cache: Path) -> None:
    """A failure is only logged, because the audit can be run again."""
    try:
        for folder in (folder for folder in reversed(cache.parents) if not folder.exists()):
            make_folder(folder)  # Sandboxes run as another user, who must be able to pass through.
        write_certificate(task, audit, cache)
    except OSError as error:
        log.warning("The audit of %s was not cached in %s: %s", task.name, cache, error.strerror)
