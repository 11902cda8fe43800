"""Makes archives that are valid, but have lost their contents, or have a member too few or too many."""

import gzip
import io
import tarfile
import zipfile
import zlib

_MAX_BYTES = 16 << 20
_ZIP, _GZIP = b"PK\3\4", b"\x1f\x8b"
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, ValueError)


def with_empty_members(data: bytes) -> bytes | None:
    """None unless `data` is a zip, tar or gzip file with something in it."""
    try:
        if data.startswith(_ZIP):
            return _emptied_zip(data)
        if data.startswith(_GZIP):
            inner = zlib.decompressobj(wbits=31).decompress(data, _MAX_BYTES)
            emptied = _emptied_tar(inner) if inner[257:262] == b"ustar" else b""
            return gzip.compress(emptied) if inner and emptied is not None else None
        return _emptied_tar(data)
    except _DAMAGED:
        return None


def member_names(data: bytes) -> list[str]:
    """The sorted names of the files in a small zip, tar or gzipped tar file. Anything else has none."""
    try:
        if data.startswith(_ZIP):
            with zipfile.ZipFile(io.BytesIO(data)) as zipped:
                sizes = {member.filename: member.file_size for member in zipped.infolist() if not member.is_dir()}
        else:
            with _open_tar(data) as tarred:
                sizes = {member.name: member.size for member in tarred if member.isfile()}
    except _DAMAGED:
        return []
    return sorted(sizes) if sum(sizes.values()) <= _MAX_BYTES else []


def without_last_member(data: bytes) -> bytes | None:
    """None unless the archive holds several files."""
    return with_member(data, names[-1], None) if len(names := member_names(data)) > 1 else None


def with_member(data: bytes, name: str, contents: bytes | None) -> bytes | None:
    """An archive that has `member_names`, with one member added, or with None removed."""
    out = io.BytesIO()
    try:
        if data.startswith(_ZIP):
            with zipfile.ZipFile(io.BytesIO(data)) as old_zip, zipfile.ZipFile(out, "w") as new_zip:
                for entry in (entry for entry in old_zip.infolist() if entry.filename != name):
                    new_zip.writestr(entry, old_zip.read(entry))
                if contents is not None:
                    new_zip.writestr(name, contents)
            return out.getvalue()
        with _open_tar(data) as old, tarfile.open(fileobj=out, mode="w") as new:
            for member in (member for member in old.getmembers() if member.name != name):
                new.addfile(member, old.extractfile(member) if member.isfile() else None)
            if contents is not None:
                (added := tarfile.TarInfo(name)).size = len(contents)
                new.addfile(added, io.BytesIO(contents))
    except _DAMAGED:
        return None
    return gzip.compress(out.getvalue()) if data.startswith(_GZIP) else out.getvalue()


def _open_tar(data: bytes) -> tarfile.TarFile:
    plain = zlib.decompressobj(wbits=31).decompress(data, _MAX_BYTES) if data.startswith(_GZIP) else data
    return tarfile.open(fileobj=io.BytesIO(plain), mode="r:")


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
