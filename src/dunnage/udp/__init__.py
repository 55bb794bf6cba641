"""Arrays as frames over UDP, with error correction in place of resending."""

from ..memory import publish
from .addresses import parse_address as parse_address
from .assembly import Stats
from .receiver import Frame, Receiver
from .sender import Sender

# Only these are public. The other names are for the packages above.
__all__ = ["Frame", "Receiver", "Sender", "Stats"]

publish(__name__)
