"""Reading users' files, with errors that name the file and the cause."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from everydevice.errors import UsageError

MIB = 1 << 20
GIB = 1 << 30

_T = TypeVar("_T")


def read_bytes(path: Path, limit: int = GIB, *, missing_ok: bool = False) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > limit else file.read(-1 if size else limit + 1)
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return b""
        raise UsageError(f"{path}: {error.strerror}") from None
    if max(size, len(data)) > limit:
        shown = f"{limit // GIB} GiB" if limit >= GIB else f"{limit // MIB} MiB"
        raise UsageError(f"{path}: larger than the limit of {shown}.")
    return data


def decoded(data: bytes, source: Path | str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{source}, line {line}: not UTF-8 text. Save it as UTF-8. "
            "In Windows PowerShell, write `| Out-File -Encoding utf8` in place of `>`."
        ) from None


def read_json(path: Path, schema: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(decoded(read_bytes(path), path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not {what}: {error}") from None
