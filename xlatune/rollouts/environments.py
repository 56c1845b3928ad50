"""The reward that an environment gives."""

from collections.abc import Callable, Sequence
from typing import Any

from xlatune.grading.user_code import is_async


def of_environments(kind: type) -> Callable[..., Any]:
    """It does not apply to an answer in an environment of another class."""

    def plain(environments: Sequence[Any], **_: Any) -> list[Any]:
        return [one.get_reward() if type(one) is kind else None for one in environments]  # type: ignore[attr-defined]

    async def awaited(environments: Sequence[Any], **_: Any) -> list[Any]:
        return [await one.get_reward() if type(one) is kind else None for one in environments]  # type: ignore[attr-defined]

    return awaited if is_async(kind.get_reward) else plain  # type: ignore[attr-defined]
