"""Types for what users type, and the checking that happens before anything runs."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from scalelab.errors import BadInput


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    """The command line gives a list as 1,2,4 or [1, 2, 4]."""
    if isinstance(value, str):
        return value.strip().strip("[]()").replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


def absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _from_one(counts: list[int]) -> list[int]:
    if counts[-1] < 2:
        raise ValueError("at least one count must be 2 or more")
    return sorted({1, *counts})


Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Number, Field(ge=1)]
Repeats = Annotated[int, Number, Field(ge=2)]  # an interval needs two
Seconds = Annotated[float, Number, Field(gt=0)]
Text = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, Path) else x), Field(min_length=1)]
Listed = BeforeValidator(_as_list)
Ascending = AfterValidator(lambda values: sorted(set(values)))
Counts = Annotated[list[Count], Listed, Ascending, Field(min_length=1)]
Sweep = Annotated[list[Count], Listed, Ascending, Field(min_length=2)]
WorkerCounts = Annotated[Counts, AfterValidator(_from_one)]
Model = TypeVar("Model", bound=BaseModel)


def refuse_unknown(given: Iterable[str], known: Iterable[str], owner: str, noun: str = "parameter") -> None:
    known = dict.fromkeys(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(known)}."
            raise BadInput(f"{name!r} is not {'an' if noun[0] in 'aeiou' else 'a'} {noun} of {owner}. {hint}")


def validated(kind: type[Model], values: Mapping[str, Any], owner: str) -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        name = str(problem["loc"][0]) if problem["loc"] else ""
        subject = f"`{name}` cannot be {values.get(name)!r:.200}: " if name else ""
        raise BadInput(f"{owner}: {subject}{reason}.") from None
