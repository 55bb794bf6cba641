"""Routes to a domain's ghosts, which are kept until some particle has moved half of a skin."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..comm import Meeting
from ..memory import StreamLike, View, view_of
from .domain import Domain
from .route import Route

# The reach is this much wider, since displacements and distances are rounded.
_MARGIN = 1 + 2.0**-10


class Kept(NamedTuple):
    """`ghosts` brings, once each, the other ranks' particles that have an image near this part.

    `home` first takes the particles to their owners, and is None if all are there already.
    """

    home: Route | None
    ghosts: Route
    # The positions' device, type and shape, and a copy of them from when the routes were made.
    kind: object
    before: View


class KeptGhosts:
    """All calls are collective."""

    def __init__(self, domain: Domain, cutoff: float, skin: float) -> None:
        self._domain, self._reach, self._leeway = domain, (cutoff + skin) * _MARGIN, skin / 2
        self._kept: Kept | None = None

    @contextmanager
    def meeting(self, call: str) -> Iterator[Meeting]:
        """An error in the body is raised on all ranks. The body ends with `check`."""
        with Meeting(self._domain._group) as meeting:
            meeting.agreed["the call"] = call
            yield meeting
        if meeting.flags:
            self._kept = None

    def check(self, meeting: Meeting, position: Any, stream: StreamLike) -> None:
        positions, kept = self._domain._positions(position, stream), self._kept
        positions.processor.wait()
        fits = kept is not None and kept.kind == positions.kind
        meeting.flags = not (fits and positions.are_near(kept.before, self._leeway))  # type: ignore[union-attr]
        if meeting.flags:
            positions.check_finite()

    def routes(self, position: Any) -> Kept:
        """The routes, made anew if the last meeting dropped them. Particles may lie anywhere."""
        if self._kept is None:
            domain, inside = self._domain, self._domain.wrap(position)
            home: Route | None = domain.migrate(inside)
            assert home is not None
            if domain._group.reduce(bool(home._runner.peers), max):
                inside = home.forward(inside)
            else:
                home = None
            self._keep(position, home, inside)
        assert self._kept is not None
        return self._kept

    def _keep(self, position: Any, home: Route | None, inside: Any) -> None:
        reach, positions = (
            [self._reach] * len(self._domain.bounds),
            self._domain._positions(position, None),
        )
        ghosts = self._domain._ghosts(inside, reach, None, once=True)[0]
        self._kept = Kept(home, ghosts, positions.kind, positions.noted())

    def migrate(self, fields: Sequence[Any], stream: StreamLike) -> Sequence[Any]:
        """The first field has the positions. They move only if the routes must be made anew."""
        with self.meeting("migrate") as meeting:
            self.check(meeting, fields[0], stream)
            meeting.agreed["the number of arrays to migrate"] = len(fields)
            for number, field in enumerate(fields[1:], 1):
                if (shape := view_of(field).shape)[:1] != (len(fields[0]),):
                    raise ValueError(
                        f"there are {len(fields[0]):,} positions, but array {number} has the shape "
                        f"{shape}"
                    )
        if self._kept is not None and self._kept.home is None:
            return fields
        self._kept = None
        inside = self._domain.wrap(fields[0])
        moved = self._domain.migrate(inside).forward(inside, *fields[1:])
        moved = moved if fields[1:] else (moved,)
        self._keep(moved[0], None, moved[0])
        return moved
