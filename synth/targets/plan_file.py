"""A file of unknown format, which each target looks at in turn."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import msgspec

from synth.errors import InputError
from synth.files import StrPath, read_bytes

MAX_FILE_BYTES = 1 << 30

_JSON = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")


@dataclass(frozen=True)
class PlanFile:
    path: str
    content: bytes

    @staticmethod
    def read(path: StrPath) -> PlanFile:
        return PlanFile(str(path), read_bytes(path, MAX_FILE_BYTES))

    @cached_property
    def json(self) -> object | None:
        """Decoded once for all targets; None unless it begins like a JSON object."""
        if not _JSON.match(self.content):
            return None
        encoding = "utf-16" if self.content[0] >= 0xFE else "utf-8-sig"
        try:
            document: object = msgspec.json.decode(self.content.decode(encoding))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is not valid JSON: {error}. Copy or write it again.") from error
        return document

    def has_key(self, key: str) -> bool:
        return isinstance(self.json, dict) and key in self.json
