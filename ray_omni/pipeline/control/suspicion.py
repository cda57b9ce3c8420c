"""Tells a request that crashes a stage from those that were only there."""

from collections import Counter

from ray_omni.common.errors import CrashesStage

#: Any two crashes may be unrelated. After this many a request is a suspect, and goes on probation: no two
#: requests on probation share a replica, so a crash then points at one of them.
_CRASHES_TO_SUSPECT = 3
#: Probation ends once the stage gets past where it crashed. After this many crashes it never ends, which catches a
#: request that crashes the stage a little further on each time.
_CRASHES_TO_CONFINE = 6
#: A strike is a crash during probation. It takes this many in a row to fail a request, since one may be unrelated.
_STRIKES_TO_FAIL = 2


class Suspicion:
    """One request's record of crashes, in each pool."""

    def __init__(self) -> None:
        self._crashes: Counter[str] = Counter()
        self._strikes: Counter[str] = Counter()

    def probation(self) -> dict[str, bool]:
        """The pools in which the next attempt is on probation, and whether progress ends it."""
        suspected = {pool: count for pool, count in self._crashes.items() if count >= _CRASHES_TO_SUSPECT}
        return {pool: count < _CRASHES_TO_CONFINE for pool, count in suspected.items()}

    @property
    def has_strikes(self) -> bool:
        return any(self._strikes.values())

    def record_crash(self, pool: str, on_probation: bool, beside_suspects: bool) -> None:
        """Raises `CrashesStage` if this request must be the cause.

        `beside_suspects` says that the replica also held suspects whose probation had ended. One of those may still
        be the cause, so such a crash fails nobody.
        """
        self._crashes[pool] += 1
        self._strikes[pool] = self._strikes[pool] + 1 if on_probation else 0
        if self._strikes[pool] >= _STRIKES_TO_FAIL and not beside_suspects:
            raise CrashesStage(f"The {pool} crashed each time that it ran this request. Do not send it again.")
