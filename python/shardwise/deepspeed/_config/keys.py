"""What can become of a key, and the kinds of value that keys take."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Strict, TypeAdapter, ValidationError

from shardwise._base.errors import InvalidInput

AUTO = "auto"
REQUIRED: Any = object()


class Fate(Enum):
    HONOURED = "honoured"
    NO_EFFECT = "no effect"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Kind:
    text: str
    annotation: Any

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def convert(self, path: str, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except (ValidationError, OverflowError):
            raise InvalidInput(f"{path} must be {self.text}, but is {shown(value)}") from None


def shown(value: Any) -> str:
    """Short, whatever the file holds."""
    try:
        return reprlib.repr(value)
    except ValueError:  # An integer with thousands of digits.
        return "far too large"


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return value


def _dtype_name(value: Any) -> str:
    """Old configs write bf16 as bfp16."""
    return str(value).lower().removeprefix("torch.").replace("bfp16", "bf16")


_NO_FLAG = BeforeValidator(_no_flag)


def whole(least: int, most: int | None = None) -> Kind:
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    return Kind(
        f"a whole number {limits}", Annotated[int, Field(ge=least, le=most or 2**53), _NO_FLAG]
    )


def one_of(*names: str) -> Kind:
    lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
    return Kind("one of " + ", ".join(names), Annotated[Literal[names], lower])


_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _NO_FLAG]
_Beta = Annotated[float, Field(ge=0, lt=1), _NO_FLAG]

ANY = Kind("anything", Any)
DTYPE = Kind(
    "fp32, fp16, bf16, or torch's name for one, such as bfloat16 or torch.bfloat16",
    Annotated[
        Literal["fp32", "fp16", "bf16", "float32", "float16", "bfloat16", "float", "half"],
        BeforeValidator(_dtype_name),
    ],
)
FLAG = Kind("true or false", bool)
TEXT = Kind("a non-empty string", Annotated[str, Strict(), Field(min_length=1)])
COUNT = whole(1)
INTERVAL = Kind(
    f"{COUNT.text}, or infinity for never",
    Annotated[COUNT.annotation | None, BeforeValidator(lambda v: None if v == math.inf else v)],
)
AMOUNT = Kind("a number of at least 0", _Amount)
POSITIVE = Kind("a number above 0", Annotated[_Amount, Field(gt=0)])
AMOUNTS = Kind("a number of at least 0, or a list with one per group", _Amount | list[_Amount])
BETAS = Kind("two numbers from 0 to below 1", tuple[_Beta, _Beta])


def is_set(value: Any) -> bool:
    return bool(value) and value != AUTO


def is_enabled(value: Any, switch: str = "enabled") -> bool:
    """For a section that has a switch."""
    return is_set(value.get(switch) if isinstance(value, dict) else value)


@dataclass(frozen=True)
class Key:
    name: str
    fate: Fate
    note: str
    """What it does, why it does nothing, or the feature and what to use instead."""
    kind: Kind = ANY
    default: Any = None
    is_on: Callable[[Any], bool] = is_set
    when_off: str = ""
    """Why an unsupported section does nothing, if a reader may think that it is on."""


def honoured(name: str, kind: Kind, default: Any = None, note: str = "") -> Key:
    return Key(name, Fate.HONOURED, note, kind, default)


def no_effect(why: str, *names: str) -> list[Key]:
    return [Key(name, Fate.NO_EFFECT, why) for name in names]


def unsupported(feature: str, *names: str, is_on: Callable[[Any], bool] = is_set) -> list[Key]:
    return [Key(name, Fate.UNSUPPORTED, feature, is_on=is_on) for name in names]


def under(section: str, keys: list[Key]) -> dict[str, Key]:
    """By their paths."""
    return {f"{section}.{key.name}".removeprefix("."): key for key in keys}
