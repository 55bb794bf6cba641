"""Lists of devices, flat or nested, and their spelling as text."""

import os
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from ...memory import parse_device

MOST_SHARDS = 1024

_DEEPEST = 16
_TOKEN = re.compile(r"[\[\](),=]|[^\s\[\](),=]+")
_WEIGHT = re.compile(r"(?:[0-9]{1,18}\.?[0-9]{0,18}|\.[0-9]{1,18})(?:[eE][+-]?[0-9]{1,2})?")
_CLOSERS = {"(": ")", "[": "]"}


class Branch(NamedTuple):
    """A device or a group of them, with its weight among its siblings."""

    content: "str | tuple[Branch, ...]"
    weight: Fraction | None = None


Tree = tuple[Branch, ...]


def leaves(tree: Tree) -> Iterator[str]:
    for content, _ in tree:
        yield from [content] if isinstance(content, str) else leaves(content)


def device_tree(devices: object) -> Tree:
    """Checked devices. None stands for DUNNAGE_DEVICES, or else for the host."""
    if devices is None:
        text = os.environ.get("DUNNAGE_DEVICES", "").strip() or "cpu"
        try:
            return device_tree(text)
        except ValueError as error:
            raise ValueError(f"DUNNAGE_DEVICES: {error}") from None
    if isinstance(devices, str):
        tree = _parse(devices)
    else:
        tree = _from_list(devices if isinstance(devices, (list, tuple)) else [devices], 0)
    count = sum(1 for _ in leaves(tree))
    if count > MOST_SHARDS:
        raise ValueError(f"a process may hold {MOST_SHARDS:,} shards, not {count:,}")
    return tree


def _from_list(devices: Sequence[object], depth: int) -> Tree:
    if not devices:
        raise ValueError(
            "a list of devices is empty; a device that should hold nothing gets weight 0"
        )
    if depth > _DEEPEST:
        raise ValueError(f"lists of devices may be nested {_DEEPEST} deep at most")
    return tuple(
        Branch(_from_list(d, depth + 1) if isinstance(d, (list, tuple)) else parse_device(d).name)
        for d in devices
    )


def _parse(text: str) -> Tree:
    tokens = ["", *reversed(_TOKEN.findall(text))]

    def refuse(wanted: str, found: str) -> ValueError:
        return ValueError(
            f"cannot read the devices {text!r:.200}: {wanted} should stand where there is "
            f"{repr(found) if found else 'nothing'}. An example is 'cpu=1,(cuda:0,cuda:1)=8'"
        )

    def group(closer: str, depth: int) -> Tree:
        if depth > _DEEPEST:
            raise ValueError(f"lists of devices may be nested {_DEEPEST} deep at most")
        branches = []
        while True:
            token = tokens.pop()
            if token in _CLOSERS:
                branch = Branch(group(_CLOSERS[token], depth + 1))
            elif token in ("", ",", "=", ")", "]"):
                raise refuse("a device", token)
            else:
                branch = Branch(parse_device(token.strip("'\"")).name)
            if (token := tokens.pop()) == "=":
                if not _WEIGHT.fullmatch(token := tokens.pop()):
                    raise refuse("a weight of 0 or more", token)
                branch, token = branch._replace(weight=Fraction(token)), tokens.pop()
            branches.append(branch)
            if token == closer:
                return tuple(branches)
            if token != ",":
                raise refuse(f"a comma or {repr(closer) if closer else 'the end'}", token)

    tree = group("", 0)
    # Brackets round the whole are no level of their own, which matters between ranks.
    content, weight = tree[0]
    return content if len(tree) == 1 and weight is None and isinstance(content, tuple) else tree
