"""A file of unknown format, which each target looks at in turn."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import msgspec

from synth.errors import InputError
from synth.files import StrPath, decode_text, read_bytes

MAX_FILE_BYTES = 1 << 30

_Form = TypeVar("_Form")
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class PlanFile:
    path: str
    content: bytes

    @staticmethod
    def read(path: StrPath) -> PlanFile:
        return PlanFile(str(path), read_bytes(path, MAX_FILE_BYTES))

    @cached_property
    def fields(self) -> dict[str, msgspec.Raw]:
        """Of its JSON object, with the values still as text; none unless it begins like one."""
        return self._decoded(dict[str, msgspec.Raw]) or {}

    @cached_property
    def json(self) -> object | None:
        return self._decoded(object)

    @property
    def is_json(self) -> bool:
        return decode_text(self.content[:_HEAD_BYTES]).lstrip().startswith("{")

    def has_key(self, key: str) -> bool:
        return key in self.fields

    def _decoded(self, form: type[_Form]) -> _Form | None:
        if not self.is_json:
            return None
        try:
            return msgspec.json.decode(decode_text(self.content), type=form)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is not valid JSON: {error}. Copy or write it again.") from error
