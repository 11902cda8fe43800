"""The base class of sandboxes. It implements the Sandbox protocol by running bash scripts over pipes."""

import asyncio
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from shlex import quote

from temper.sandbox.accounts import Account, is_root, look_up
from temper.sandbox.files import MAX_FILES, FileError, Files, pack, unpack
from temper.sandbox.protocol import Image, Limits, Result, SandboxEnded, SandboxError
from temper.sandbox.shell import Process, Shell, shell_script
from temper.sandbox.timeouts import CpuActivity, active_timeout

_TRANSFER_S = 300
_PROGRAM_FOLDER = re.compile(r"(?m)^/\S*/(?=(cat|find|mkdir|tar): )")  # A tool names itself by its whole path.
_SMALL_BYTES = 1 << 18  # A smaller archive is handled in the event loop, which costs less than a thread.


class PipedSandbox(ABC):
    """A subclass writes `spawn`, `snapshot` and `destroy`. The image needs bash, GNU tar, find and coreutils."""

    has_users = False
    """Whether commands can run as users other than root."""

    def __init__(self, image: Image, limits: Limits) -> None:
        self.image, self.limits = image, limits
        self.ended: str | None = None
        """Why the sandbox was ended, if it was."""
        self._shell: Shell | None = None
        self._shell_lock = asyncio.Lock()
        self._pumps: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._accounts: dict[str, Account] = {}

    @abstractmethod
    async def spawn(self, script: str) -> Process:
        """Have bash run `script` as root in the image's working folder, with its environment."""

    @abstractmethod
    async def snapshot(self) -> Image: ...

    @abstractmethod
    async def destroy(self) -> None:
        """End every process and delete every file. Called once."""

    async def spawn_as(self, script: str, user: str | None) -> Process:
        """Like `spawn`, for any user. Raises SandboxError if there is no such user."""
        if user is None or is_root(user):
            return await self.spawn(script)
        if not self.has_users:
            raise SandboxError(f"this sandbox has no user but root, so it cannot run a command as {user}")
        home = (await self.account(user)).home
        if self.image.env.get("HOME", "/root") == "/root":
            script = f"export HOME={quote(home)}; {script}"
        return await self.spawn_other(script, user)

    async def spawn_other(self, script: str, user: str) -> Process:
        """Like `spawn`, for a user who exists and is not root. A subclass that sets `has_users` writes it."""
        raise NotImplementedError

    async def account(self, user: str) -> Account:
        if user not in self._accounts:
            cat = self.tool("cat")
            tables = await self.transfer(f"{cat} /etc/passwd; printf '\\0'; {cat} /etc/group; true")
            passwd, _, group = tables.decode(errors="replace").partition("\0")
            self._accounts[user] = look_up(user, passwd, group)
        return self._accounts[user]

    def tool(self, name: str) -> str:
        """The command that runs bash, cat, find, mkdir or tar. A subclass may bring its own."""
        return name

    def activity(self) -> CpuActivity:
        """The sandbox's CPU use. If a subclass reports it, waiting for a core does not count toward time-outs."""
        return CpuActivity()

    def check_alive(self) -> None:
        if self._closing:
            raise SandboxError("the sandbox is closed")
        if self.ended:
            raise SandboxEnded(self.ended)

    async def run(self, command: str, timeout_s: float | None = None) -> Result:
        async with self._shell_lock:
            if self._shell is None or self._shell.ended:
                self._shell = await self._open_shell(self.image.user)
            return await self._run(self._shell, command, timeout_s)

    async def run_apart(
        self,
        command: str,
        timeout_s: float | None = None,
        *,
        env: Mapping[str, str] = {},
        reap: bool = False,
        user: str | None = None,
    ) -> Result:
        exports = "".join(f"export {quote(f'{name}={value}')}; " for name, value in env.items())
        shell = await self._open_shell(user or self.image.user)
        try:
            return await self._run(shell, exports + command, timeout_s, reap)
        finally:
            shell.finish()

    async def _open_shell(self, user: str | None) -> Shell:
        self.check_alive()
        process = await self.spawn_as(shell_script(self.tool("bash")), user)
        shell = Shell(self.spawn, process, self.limits, self.activity)
        self._pumps.add(shell.pump)
        shell.pump.add_done_callback(self._pumps.discard)
        return shell

    async def _run(self, shell: Shell, command: str, timeout_s: float | None, reap: bool = False) -> Result:
        self.check_alive()
        result = await shell.run(command, self.limits.command_s if timeout_s is None else timeout_s, reap=reap)
        self.check_alive()
        return result

    async def read_file(self, path: str) -> bytes:
        script = f"{_refuse_special(path)}; exec {self.tool('cat')} -- {quote(path)}"
        return await self.transfer(script, user=self.image.user)

    async def write_file(self, path: str, data: bytes) -> None:
        folder = quote(posixpath.dirname(path) or ".")
        script = f"{self.tool('mkdir')} -p -- {folder} && exec {self.tool('cat')} >{quote(path)}"
        await self.transfer(f"{_refuse_special(path)}; {script}", data, user=self.image.user)

    async def stamps(self, roots: Sequence[str], skip: Sequence[str] = ()) -> dict[str, str]:
        # A process cannot forge ctime. A folder's ctime changes with its contents, so its stamp leaves ctime out.
        prune = "".join(f"-path {quote(pattern)} -prune -o " for pattern in skip)
        show = r"-type d -printf '%p\0d %m %U %G\0' -o -type f,l -printf '%p\0%y %m %s %C@\0'"
        find = f'{self.tool("find")} "${{roots[@]}}" -ignore_readdir_race {prune}{show}'
        paths = " ".join(quote(posixpath.join(self.image.workdir, root)) for root in roots)
        present = f'roots=(); for root in {paths}; do [[ -e $root || -L $root ]] && roots+=("$root"); done'
        listing = await self.transfer(f"{present}; (( ! ${{#roots[@]}} )) || exec {find}")
        if listing.count(b"\0") > 2 * MAX_FILES:
            raise FileError(f"there are more than {MAX_FILES:,} files")
        words = os.fsdecode(listing).split("\0")
        return dict(zip(words[::2], words[1::2], strict=False))

    async def download(self, paths: Sequence[str]) -> Files:
        if not paths:
            return {}
        names = b"".join(os.fsencode("." + path) + b"\0" for path in paths)
        options = "--format=posix --numeric-owner --no-recursion --hard-dereference --ignore-failed-read --null"
        tar = f"exec {self.tool('tar')} -c -C / {options} -T -"
        archive = await self.transfer(tar, names, max_status=1)  # tar exits with 1 if a file changed meanwhile.
        files = unpack(archive) if len(archive) < _SMALL_BYTES else await asyncio.to_thread(unpack, archive)
        return {path: files[path] for path in paths if path in files}  # The sandbox's tar may have been replaced.

    async def upload(self, files: Files) -> None:
        if files:
            small = sum(len(file.data) + 1024 for file in files.values()) < _SMALL_BYTES
            archive = pack(files) if small else await asyncio.to_thread(pack, files)
            options = "--no-same-owner --keep-directory-symlink --warning=no-timestamp"
            await self.transfer(f"exec {self.tool('tar')} -x -p -C / {options}", archive)

    async def transfer(self, script: str, data: bytes = b"", max_status: int = 0, user: str | None = None) -> bytes:
        """What `script` prints when it is given `data`. Raises FileError."""
        self.check_alive()
        if "\0" in script:
            raise FileError("a path cannot hold a NUL byte")
        process = await self.spawn_as(script, user)
        stderr = asyncio.create_task(_read_start(process.stderr))
        try:
            async with active_timeout(_TRANSFER_S, self.activity):
                process.send(data, last=True)
                output = await _read_all(process.stdout, self.limits.transfer_mb)
                code = await process.wait()
                self.check_alive()
                if code > max_status:
                    raise FileError(_PROGRAM_FOLDER.sub("", await stderr) or f"the transfer ended with status {code}")
                return output
        except TimeoutError:
            raise FileError(f"the transfer took more than {_TRANSFER_S} s") from None
        finally:
            stderr.cancel()
            process.release()

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self.destroy()
        pumps = list(self._pumps)
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
        self._shell = None


def _refuse_special(path: str) -> str:
    """A pipe or a device would block the transfer, or never end it."""
    path = quote(path)
    return f"if [[ -e {path} && ! -f {path} ]]; then echo {path}': not a regular file' >&2; exit 1; fi"


async def _read_all(stream: asyncio.StreamReader, limit_mb: int) -> bytes:
    data = bytearray()
    while chunk := await stream.read(1 << 20):
        data += chunk
        if len(data) > limit_mb << 20:
            raise FileError(f"more than {limit_mb} MB cannot be read at once")
    return bytes(data)


async def _read_start(stream: asyncio.StreamReader) -> str:
    start = b""
    while chunk := await stream.read(1 << 16):
        start = (start + chunk)[:1000]
    return start.decode(errors="replace").strip()
