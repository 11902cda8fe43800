"""The C++ extension. An install for GPUs alone may lack it."""

import importlib.util
from typing import TYPE_CHECKING, NoReturn

from temper.errors import InputError

__all__ = ["IS_BUILT", "UNBUILT", "native"]

IS_BUILT = importlib.util.find_spec("temper.kernels._native") is not None
UNBUILT = "the CPU kernels are not built. Reinstall Temper with a C++20 compiler (GCC 12 or Clang 15, or newer)"


class _Unbuilt:
    def __getattr__(self, _: str) -> NoReturn:
        raise InputError(UNBUILT)


if TYPE_CHECKING or IS_BUILT:
    import temper.kernels._native as native
else:
    native = _Unbuilt()
