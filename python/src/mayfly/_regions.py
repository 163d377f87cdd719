"""Which region work goes to. It is given one before any region can admit it, and keeps it through every
retry, so that a lost reply never has it run in two.

send it as unplaced ─► the fleet's only region serves it
   └─ refused unread, as there are several ─► ChooseRegion ─► send it with that region's name
"""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ._errors import ConfigError, Refused
from ._fleet import UNPLACED, Fleet, Unplaced
from ._proto.public_pb2 import Choice, ChoiceRequest, Wish
from ._spool import Spool

T = TypeVar("T")

HEADER = "mayfly-region"
# The region of ids that have no suffix.
UNNAMED = "home"


def wish_of(region: str | Sequence[str] | None, spill: bool) -> Wish:
    """A last `*` stands for any other region."""
    if region is None:
        region = os.environ.get("MAYFLY_REGION") or []
    names = [name.strip() for name in (region.split(",") if isinstance(region, str) else region)]
    if names[-1:] == ["*"]:
        names, spill = names[:-1], True
    for name in names:
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,18}[a-z0-9])?", name):
            raise ConfigError(f"{name!r} is not a region's name")
    return Wish(regions=names, spill=spill)


def region_of(id: str) -> str:
    """For a task, a sandbox or a batch."""
    return id.partition("-")[2] or UNNAMED


class Regions:
    """What one client wishes for, and what it has learned."""

    def __init__(self, fleet: Fleet, wish: Wish) -> None:
        self.fleet = fleet
        self.wish = wish
        self.are_several = False
        self._pinned: Fleet | None = None

    def near(self, id: str) -> Fleet:
        """For the blobs of this task or batch."""
        return self.fleet.marked(HEADER, region_of(id))

    async def choose(self, request: ChoiceRequest) -> Fleet:
        if self._pinned:
            return self._pinned
        try:
            choice = await self.fleet.call("ChooseRegion", request, Choice)
        except Refused as refusal:
            if refusal.code == "UNIMPLEMENTED":
                raise ConfigError("this fleet's release has no regions; name none, or upgrade it") from None
            raise
        chosen = self.fleet.marked(HEADER, choice.region)
        # Even a pin is asked about once, since an older release would ignore its header.
        if len(self.wish.regions) == 1 and not self.wish.spill:
            self._pinned = chosen
        return chosen


class Placing:
    """The region of one task or batch. A key that `is_lasting` may come again from another process."""

    def __init__(self, regions: Regions, spool: Spool, key: str, is_lasting: bool) -> None:
        self._regions = regions
        self._key = key
        self._request = ChoiceRequest(
            wish=regions.wish, shapes=spool.shapes, tasks=spool.count, lasting_key=is_lasting
        )
        self._chosen: Fleet | None = None

    async def attempt(self, call: Callable[[Fleet], Awaitable[T]]) -> T:
        regions = self._regions
        if not (self._chosen or regions.are_several or regions.wish.regions):
            self._request.sent_key = self._key
            try:
                return await call(regions.fleet.marked(UNPLACED, "1"))
            except Unplaced:
                regions.are_several = True
        self._chosen = self._chosen or await regions.choose(self._request)
        return await call(self._chosen)
