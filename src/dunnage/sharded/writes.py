"""`a[key] = value`."""

from typing import Any

from ..comm import Meeting
from ..layout import value_type
from ..memory import pass_interrupt
from ..routes import PeerError
from .copying.checksums import check_same
from .copying.keys import parse_key
from .copying.parts import copy_within
from .copying.values import Assigned
from .storage import ShardStorage


def write(target: ShardStorage, key: Any, value: Any) -> None:
    """`value` may be another array's storage."""
    group, problem = target.group, None
    sharded = isinstance(value, ShardStorage)
    try:
        target.check_open()
        if sharded:
            _check_copy(target, value, key)
        else:
            parsed = parse_key(key, target.shape, target.distribution.axes)
            parsed.check_no_repeats()
            assigned = Assigned(value, parsed, target.dtype, group.size)
            pairs = target.own_pairs(parsed, assigned.part)
        target.check_writable()
    except Exception as error:
        pass_interrupt(error)
        problem = error
    if problem is None and sharded and value is not target and target.repeat_copy(value):
        return
    try:
        target.decline()
    except PeerError:
        # The peers are in `repeat_copy`, so they would not join the meeting below.
        if problem is not None:
            raise problem from None
        raise
    with Meeting(group, "a write to a ShardedArray") as meeting:
        if problem is not None:
            raise problem
        if sharded:
            target.check_apart(value)
        if group.size > 1:
            source = f"array {value.group.number}" if sharded else parsed.digest()
            meeting.agreed["the index written, or the array assigned,"] = source
    if not sharded:
        check_same(group, assigned.value, "the value assigned", assigned.whole)
        with group.together():
            target.begin_write()
            copy_within(pairs)
    elif value is not target:
        target.copy_from(value, meeting)


def _check_copy(target: ShardStorage, source: ShardStorage, key: Any) -> None:
    parsed = None if key is ... else parse_key(key, target.shape, target.distribution.axes)
    if parsed is not None and parsed.digest() != target.whole().digest():
        raise IndexError(
            "assigning a ShardedArray to part of another is not supported; a[...] = b is, "
            "and a[key] = b[...] gathers b first"
        )
    if source.group.fault is not None:
        raise ValueError("a call on the array assigned was interrupted or timed out")
    source.check_open()
    if source.group.wire is not target.group.wire:
        raise ValueError("the two arrays belong to different communicators")
    if source.shape != target.shape:
        raise ValueError(f"cannot copy shape {source.shape} to shape {target.shape}")
    if source.dtype != target.dtype and value_type(source.dtype) != value_type(target.dtype):
        raise TypeError(f"cannot copy {source.dtype} to {target.dtype}: shards are never cast")
