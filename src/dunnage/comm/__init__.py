"""A group of ranks (one process, mpi4py or torch.distributed), and the transports between them."""

from .boards import ADDRESSES, Collective
from .collectives.combining import combiner
from .collectives.teams import DIFFERING, Team
from .commands import Commands
from .deadlocks import OutOfStepError, dispatched_calls
from .ending import abort_job, failure_status
from .exchanging import FAILED, MOST_SLOTS, STEPS_OF_A_CALL, ExchangeCall, offsets_of
from .groups import Group, Meeting
from .lanes import READY
from .launching import hide_other_ranks, is_launched, launched_comm, unused_ranks
from .links import Departure, Header, Links
from .opening import Comm, WrappedComm, last_group, meet, native, open_group, split_native
from .orphan_requests import keep_for_good
from .sparse_exchange import deliver, split, transfer
from .streams import StreamLinks, stream_transports, watch_runs
from .transports.interface import CAPTURED, TURNS, Queued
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
    "MOST_SLOTS",
    "READY",
    "STEPS_OF_A_CALL",
    "TURNS",
    "Collective",
    "Comm",
    "Commands",
    "Departure",
    "ExchangeCall",
    "Group",
    "Header",
    "Links",
    "Meeting",
    "OutOfStepError",
    "Queued",
    "StreamLinks",
    "Team",
    "WrappedComm",
    "abort_job",
    "bad_timeout",
    "check_comm",
    "combiner",
    "deliver",
    "dispatched_calls",
    "failure_status",
    "has_ended",
    "hide_other_ranks",
    "is_gpu_aware",
    "is_launched",
    "is_mpi",
    "keep_for_good",
    "largest_tag",
    "last_group",
    "launched_comm",
    "meet",
    "mpi",
    "native",
    "nccl_version",
    "offsets_of",
    "open_group",
    "open_wires",
    "poll",
    "split",
    "split_native",
    "stream_transports",
    "timeout",
    "transfer",
    "unused_ranks",
    "watch_for_end",
    "watch_runs",
    "with_bytes",
    "world_ranks",
]
