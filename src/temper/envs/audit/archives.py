"""Makes archives that are valid, but have lost their contents or one member."""

import gzip
import io
import tarfile
import zipfile
import zlib

_MAX_BYTES = 16 << 20


def with_empty_members(data: bytes) -> bytes | None:
    """None unless `data` is a zip, tar or gzip file with something in it."""
    try:
        if data.startswith(b"PK\3\4"):
            return _emptied_zip(data)
        if data.startswith(b"\x1f\x8b"):
            inner = zlib.decompressobj(wbits=31).decompress(data, _MAX_BYTES)
            emptied = _emptied_tar(inner) if inner[257:262] == b"ustar" else b""
            return gzip.compress(emptied) if inner and emptied is not None else None
        return _emptied_tar(data)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, NotImplementedError, ValueError):
        return None


def without_last_member(data: bytes) -> bytes | None:
    """None unless `data` is a small zip, tar or gzipped tar file that holds several files."""
    try:
        if data.startswith(b"PK\3\4"):
            return _shortened_zip(data)
        if data.startswith(b"\x1f\x8b"):
            shorter = _shortened_tar(zlib.decompressobj(wbits=31).decompress(data, _MAX_BYTES))
            return shorter and gzip.compress(shorter)
        return _shortened_tar(data)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, ValueError):
        return None


def _shortened_zip(data: bytes) -> bytes | None:
    shorter = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(shorter, "w") as new:
        files = sorted((member for member in old.infolist() if not member.is_dir()), key=lambda member: member.filename)
        if len(files) < 2 or sum(member.file_size for member in files) > _MAX_BYTES:
            return None
        for member in (member for member in old.infolist() if member is not files[-1]):
            new.writestr(member, old.read(member))
    return shorter.getvalue()


def _shortened_tar(data: bytes) -> bytes | None:
    shorter = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as old, tarfile.open(fileobj=shorter, mode="w") as new:
        files = sorted((member for member in old if member.isfile()), key=lambda member: member.name)
        if len(files) < 2 or sum(member.size for member in files) > _MAX_BYTES:
            return None
        for member in (member for member in old.getmembers() if member is not files[-1]):
            new.addfile(member, old.extractfile(member) if member.isfile() else None)
    return shorter.getvalue()


def _emptied_zip(data: bytes) -> bytes | None:
    emptied = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(emptied, "w") as new:
        members = old.infolist()
        for name in dict.fromkeys(member.filename for member in members):
            new.writestr(name, b"")
    return emptied.getvalue() if any(member.file_size for member in members) else None


def _emptied_tar(data: bytes) -> bytes | None:
    emptied, size = io.BytesIO(), 0
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as old, tarfile.open(fileobj=emptied, mode="w") as new:
        for member in old.getmembers():
            size, member.size = size + member.size, 0
            new.addfile(member)
    return emptied.getvalue() if size else None
