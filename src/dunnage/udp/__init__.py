"""Arrays as frames over UDP, with error correction in place of resending."""

from ..memory import publish
from .addresses import Address as Address, parse_address as parse_address
from .assembly import Stats
from .delivery import Frame
from .frames import Json as Json
from .receiver import Receiver
from .sender import Sender
from .video import Video, check_picture as check_picture

# Only these are public. The other names are for the packages above.
__all__ = ["Frame", "Receiver", "Sender", "Stats", "Video"]

publish(__name__)
