"""A group of ranks (one process, mpi4py or torch.distributed), and the transports between them."""

from .collectives.combining import combiner
from .collectives.teams import ADDRESSES, DIFFERING, Reduction, Team
from .connections import Connections, OutgoingMessages, chosen_transport
from .deadlocks import OutOfStepError, dispatched_calls
from .ending import abort_job, failure_status
from .groups import Group
from .launching import launched_comm
from .opening import Comm, WrappedComm, attached, native, open_group, open_group_on, split_native
from .orphan_requests import keep_for_good
from .sparse_exchange import announce, deliver, split, transfer
from .streams import StreamLinks, stream_transports, watch_runs
from .transports.interface import CAPTURED, FAILED, FOLLOWS, MESSAGES, TURNS, Header, Queued
from .transports.mpi import (
    check_comm,
    has_ended,
    is_gpu_aware,
    is_mpi,
    largest_tag,
    mpi,
    with_bytes,
    world_ranks,
)
from .transports.nccl import version as nccl_version
from .waiting import bad_timeout, poll, timeout, watch_for_end
from .wires import open_wires

__all__ = [
    "ADDRESSES",
    "CAPTURED",
    "DIFFERING",
    "FAILED",
    "FOLLOWS",
    "MESSAGES",
    "TURNS",
    "Comm",
    "Connections",
    "Group",
    "Header",
    "OutOfStepError",
    "OutgoingMessages",
    "Queued",
    "Reduction",
    "StreamLinks",
    "Team",
    "WrappedComm",
    "abort_job",
    "announce",
    "attached",
    "bad_timeout",
    "check_comm",
    "chosen_transport",
    "combiner",
    "deliver",
    "dispatched_calls",
    "failure_status",
    "has_ended",
    "is_gpu_aware",
    "is_mpi",
    "keep_for_good",
    "largest_tag",
    "launched_comm",
    "mpi",
    "native",
    "nccl_version",
    "open_group",
    "open_group_on",
    "open_wires",
    "poll",
    "split",
    "split_native",
    "stream_transports",
    "timeout",
    "transfer",
    "watch_for_end",
    "watch_runs",
    "with_bytes",
    "world_ranks",
]
