"""The first round of a collective, which compares the ranks' arguments and explains a mismatch."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

import numpy as np

from ...comm import ADDRESSES, DIFFERING, Collective, Group, Team, combiner
from ...memory import pass_interrupt
from ...packing import Cache
from ..running.schedule import signature_of as signature_of_text

T = TypeVar("T")

Settings = dict[str, object]
NOWHERE = ADDRESSES.pack(0, 0)


def signature_of(*parts: object) -> int:
    return signature_of_text(repr(parts))


class Agreement:
    def __init__(self, group: Group, team: Team) -> None:
        self.group, self.team = group, team
        self._rounds = Cache(256)

    def first_round(self, signature: int) -> Collective:
        """A round that only compares the ranks' signatures."""
        return self._rounds.recall(signature) or self._rounds.remember(
            signature, self.team.reduction(signature, 0, combiner("sum", np.dtype(float)))
        )

    def differ(self, call: str) -> None:
        """After a first round that has failed: raise on all ranks if their calls differ."""
        self.group.agree(**{"the call": call})

    def explain(self, problem: Exception | None, settings: Settings) -> NoReturn:
        """After `differ`: raise any rank's error on all ranks, or name the setting that differs."""
        with self.group.together() as agreed:
            if problem is not None:
                raise problem
            agreed.update(settings)
        raise ValueError(f"the ranks' arguments differ; here they are {settings}")

    def checked(
        self, call: str, check: Callable[[], tuple[T, Settings]], *, twice: bool = False
    ) -> T:
        """Run `check`, and return its result if it passed on all ranks with the same settings.

        With `twice`, it is tried again if the round fails, as other ranks may have made a guess.
        """
        problem, settings = None, Settings()
        try:
            result, settings = check()
        except Exception as error:
            pass_interrupt(error)
            problem = error
        if not self.first_round(DIFFERING if problem else signature_of(call, settings))(NOWHERE):
            self.differ(call)
            if twice:
                return self.checked(call, check)
            self.explain(problem, settings)
        return result
