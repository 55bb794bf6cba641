"""A group of ranks (one process, mpi4py or torch.distributed), and the transports between them."""

from .connections import Connections, OutgoingMessages, chosen_transport
from .groups import Group
from .opening import Comm, WrappedComm, abort_all, attached, launched_comm, native, open_group
from .orphan_requests import keep_for_good
from .sparse_exchange import announce, deliver, split, transfer
from .streams import StreamLinks, stream_transports
from .transports.interface import CAPTURED, FAILED, FOLLOWS, MESSAGES, TURNS, Header, Queued
from .transports.mpi import check_comm, is_gpu_aware, is_mpi, largest_tag, mpi, with_bytes
from .transports.nccl import version as nccl_version
from .waiting import bad_timeout, poll, timeout

__all__ = [
    "CAPTURED",
    "FAILED",
    "FOLLOWS",
    "MESSAGES",
    "TURNS",
    "Comm",
    "Connections",
    "Group",
    "Header",
    "OutgoingMessages",
    "Queued",
    "StreamLinks",
    "WrappedComm",
    "abort_all",
    "announce",
    "attached",
    "bad_timeout",
    "check_comm",
    "chosen_transport",
    "deliver",
    "is_gpu_aware",
    "is_mpi",
    "keep_for_good",
    "largest_tag",
    "launched_comm",
    "mpi",
    "native",
    "nccl_version",
    "open_group",
    "poll",
    "split",
    "stream_transports",
    "timeout",
    "transfer",
    "with_bytes",
]
