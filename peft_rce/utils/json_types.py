"""The types of values that `json` reads and writes."""

from collections.abc import Mapping, Sequence

type JSONValue = str | int | float | bool | Sequence[JSONValue] | Mapping[str, JSONValue] | None
type JSONObject = dict[str, JSONValue]
