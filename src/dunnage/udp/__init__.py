"""Arrays as frames over UDP, with error correction in place of resending."""

from .addresses import parse_address
from .assembly import Stats
from .receiver import Frame, Receiver
from .sender import DEFAULT_RATE, Sender

__all__ = ["DEFAULT_RATE", "Frame", "Receiver", "Sender", "Stats", "parse_address"]
