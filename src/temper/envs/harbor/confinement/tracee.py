"""A process under ptrace, and how to make it run system calls of ours."""

from __future__ import annotations

import ctypes
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# From linux/ptrace.h.
_PEEK, _POKE, _CONTINUE, _DETACH, _SYSCALL = 2, 5, 7, 17, 24
_GET_REGISTERS, _SET_REGISTERS, _SEIZE, _LISTEN, _SYSCALL_INFO = 0x4204, 0x4205, 0x4206, 0x4208, 0x420E
_OPTIONS = 0b11111  # Tell system calls from other traps, and follow fork, vfork, clone and exec.
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404
SYSCALL_TRAP, EXEC_EVENT, STOP_EVENT = 0x85, 4, 128
ALL_CHILDREN = 0x4000_0000
_ENTRY = 1
_AT_EXECFN = 31  # From linux/auxvec.h.

_IS_ARM = os.uname().machine == "aarch64"
_ARCHITECTURE = 0xC00000B7 if _IS_ARM else 0xC000003E
_INSTRUCTION_BYTES = 4 if _IS_ARM else 2
# Places in the kernel's user_regs_struct.
_REGISTERS, _PC, _SP, _NUMBER, _RESULT = (34, 32, 31, 8, 0) if _IS_ARM else (27, 16, 19, 10, 10)
_ARGUMENTS = (0, 1, 2, 3, 4) if _IS_ARM else (14, 13, 12, 7, 9)
_X86_ENTERED_NUMBER = 15
EXECVE, OPENAT, CLOSE, DUP3, PRCTL = (221, 56, 57, 24, 167) if _IS_ARM else (59, 257, 3, 292, 157)
_OPEN, _OPENAT2, CURRENT_FOLDER = -1 if _IS_ARM else 2, 437, -100
_SCRATCH_BYTES = 16 << 10

libc = ctypes.CDLL(None, use_errno=True)
libc.ptrace.restype = ctypes.c_long
libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class Tracee:
    """Every method but `seize` needs the process to be stopped, and any may raise OSError."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._saved: list[int] = []
        self._at_entry = False
        self._signals: list[int] = []

    def seize(self) -> None:
        self._ptrace(_SEIZE, 0, _OPTIONS)

    def resume(self, signal: int = 0, *, to_next_call: bool = False) -> None:
        self._ptrace(_SYSCALL if to_next_call else _CONTINUE, 0, signal)

    def stay_stopped(self) -> None:
        self._ptrace(_LISTEN)

    def current_call(self) -> tuple[int | None, Sequence[int]]:
        """On entering a system call, its number and arguments. On leaving it, None and its result."""
        info = ctypes.create_string_buffer(88)
        self._ptrace(_SYSCALL_INFO, len(info), ctypes.addressof(info))
        kind, architecture, _, _, first, *rest = struct.unpack_from("B3xIQQq6Q", info)
        if architecture != _ARCHITECTURE:
            raise OSError("a program for another architecture")
        return (first, rest) if kind == _ENTRY else (None, [first])

    def read_text(self, address: int) -> str:
        data, skipped = b"", address % 8  # Aligned words never cross into a page that is not there.
        while b"\0" not in data[skipped:]:
            data += struct.pack("q", self._ptrace(_PEEK, address - skipped + len(data)))
        return os.fsdecode(data[skipped:].partition(b"\0")[0])

    def read_texts(self, address: int) -> list[str]:
        texts: list[str] = []
        while pointer := self._ptrace(_PEEK, address + 8 * len(texts)):
            texts.append(self.read_text(pointer))
        return texts

    def opened_path(self) -> str:
        """The resolved path that the process is about to open or execute, or else nothing."""
        number, values = self.current_call()
        if number in (_OPEN, EXECVE):
            values = (CURRENT_FOLDER, values[0])
        elif number not in (OPENAT, _OPENAT2):
            return ""
        folder = "cwd" if (descriptor := ctypes.c_int(values[0]).value) == CURRENT_FOLDER else f"fd/{descriptor}"
        try:
            return os.path.realpath(os.path.join(f"/proc/{self.pid}/{folder}", self.read_text(values[1])))
        except OSError:
            return ""

    def executed_file(self) -> str:
        """The path that the process gave to execve, which for a script is not its program."""
        with open(f"/proc/{self.pid}/auxv", "rb") as file:
            address = dict(struct.iter_unpack("QQ", file.read())).get(_AT_EXECFN)
        return self.read_text(address) if address else ""

    def take_over(self) -> None:
        """Lets the process run up to its next system call, before which it can do no harm, and holds it there."""
        self._step(deliver_signals=True)
        while self.current_call()[0] is None:
            self._step(deliver_signals=True)
        self._saved, self._at_entry = self._get_registers(), True

    def call(self, number: int, *arguments: int | bytes) -> int:
        """Runs a system call in the process. One of the arguments may be bytes, which are passed by address."""
        registers = list(self._saved)
        for index, place in enumerate(_ARGUMENTS):
            value = arguments[index] if index < len(arguments) else 0
            registers[place] = self._write(value) if isinstance(value, bytes) else value
        registers[_NUMBER] = number
        if not self._at_entry:
            registers[_PC] -= _INSTRUCTION_BYTES
        elif _IS_ARM:
            self._transfer(_SET_REGISTERS, _ARM_CALL_NUMBER, ctypes.c_int(number))
        else:
            registers[_X86_ENTERED_NUMBER] = number
        self._set_registers(registers)
        for _ in range(1 if self._at_entry else 2):
            self._step()
        self._at_entry = False
        result = self._get_registers()[_RESULT]
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def release(self, *, follow: bool) -> None:
        """The process goes on with the system call at which it was held, and is traced no longer unless `follow`."""
        registers = list(self._saved)
        registers[_PC] -= _INSTRUCTION_BYTES
        if not _IS_ARM:
            registers[_NUMBER] = registers[_X86_ENTERED_NUMBER]
        self._set_registers(registers)
        self._ptrace(_SYSCALL if follow else _DETACH)
        for signal in self._signals:
            os.kill(self.pid, signal)

    def _step(self, *, deliver_signals: bool = False) -> None:
        signal = 0
        while True:
            self.resume(signal, to_next_call=True)
            status = os.waitpid(self.pid, ALL_CHILDREN)[1]
            if not os.WIFSTOPPED(status):
                raise ProcessLookupError
            if os.WSTOPSIG(status) == SYSCALL_TRAP:
                return
            signal = 0 if status >> 16 else os.WSTOPSIG(status)
            if signal and not deliver_signals:
                self._signals.append(signal)
                signal = 0

    def _write(self, data: bytes) -> int:
        address = (self._saved[_SP] - _SCRATCH_BYTES) & ~7
        for index, (word,) in enumerate(struct.iter_unpack("Q", data + bytes(8 - len(data) % 8))):
            self._ptrace(_POKE, address + 8 * index, word)
        return address

    def _get_registers(self) -> list[int]:
        registers = (ctypes.c_int64 * _REGISTERS)()
        self._transfer(_GET_REGISTERS, _GENERAL_REGISTERS, registers)
        return list(registers)

    def _set_registers(self, registers: list[int]) -> None:
        self._transfer(_SET_REGISTERS, _GENERAL_REGISTERS, (ctypes.c_int64 * _REGISTERS)(*registers))

    def _transfer(self, request: int, kind: int, buffer: ctypes.c_int | ctypes.Array[ctypes.c_int64]) -> None:
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), ctypes.sizeof(buffer))
        self._ptrace(request, kind, ctypes.addressof(vector))

    def _ptrace(self, request: int, address: int = 0, data: int = 0) -> int:
        ctypes.set_errno(0)
        result: int = libc.ptrace(request, self.pid, address, data)
        if result == -1 and (error := ctypes.get_errno()):
            raise OSError(error, os.strerror(error))
        return result
