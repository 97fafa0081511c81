"""Options that several commands share."""

import enum

from ..chat.prompts import STRATEGIES

StrategyName = enum.StrEnum("StrategyName", {name: name for name in STRATEGIES})  # type: ignore[misc]
DtypeName = enum.StrEnum("DtypeName", ["float32", "bfloat16", "float16"])
