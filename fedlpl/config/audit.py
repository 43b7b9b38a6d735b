"""An audit's settings, which can be checked without loading anything heavy."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedlpl.common.validation import complaints
from fedlpl.errors import InputError


class AuditSettings(BaseModel):
    """The fields are the flags' names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    claim: float | None = Field(None, ge=0, le=1e3)
    delta: float | None = Field(None, ge=0, lt=1)
    confidence: float = Field(0.95, ge=0.5, le=0.999_999)
    trials: int | None = Field(None, ge=100, le=10_000_000)
    size: int | None = Field(None, ge=1, le=1_000_000)
    seed: int = Field(0, ge=0)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            faults = complaints(error, type(self).model_fields)
            raise InputError(f"--{field} {what}" for field, what in faults) from None
