"""From a framework's arguments to an operator. torch.compile traces these functions."""

from typing import Any

from .boundaries import Boundary
from .fields import Field
from .halo import Halo
from .operators.handles import Handle
from .route import Route


def handle_of(owner: object, name: str) -> Handle:
    """The handle of the operator behind "pad", "fold", "forward" or "reverse"."""
    kind = Halo if name in ("pad", "fold") else Route
    if not isinstance(owner, (Halo, Route)) or not isinstance(owner, kind):
        raise TypeError(f"{name} first takes a {kind.__name__}, not a {type(owner).__name__}")
    if owner._handle is None:
        raise ValueError("a halo from lists does not know which points are owned; use from_ids")
    return owner._handle


def field_parts(x: Any, boundary: Boundary, axis: int) -> tuple[Any, int, tuple[Any, ...]]:
    """The array, the axis, and the first arguments of `settings_text`."""
    if not isinstance(x, Field):
        return x, axis, (boundary, (), None)
    return x.array, x.axis, (boundary if x.boundary is None else x.boundary, x.stagger, x.dtype)
