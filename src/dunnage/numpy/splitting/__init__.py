"""From fused loops to each part's kernels and exchanges. Nothing here communicates."""

from .aligning import usual_placement
from .drifts import Drifts
from .outlines import Outline
from .placements import (
    EVERY_PART,
    BlockPlacement,
    Box,
    Parts,
    box_of,
    counted,
    cut_at,
    dense_strides,
    edges_of,
    filled,
    permuted,
    placement_of,
    spread,
    whole,
)
from .plans import Setting, SplitPlan, margins
from .programs import End, PartProgram, Transfer
from .reaches import Footprint, localised, margins_for, reach_of, share_for
from .regions import Strided, by_owner, located

__all__ = [
    "EVERY_PART",
    "BlockPlacement",
    "Box",
    "Drifts",
    "End",
    "Footprint",
    "Outline",
    "PartProgram",
    "Parts",
    "Setting",
    "SplitPlan",
    "Strided",
    "Transfer",
    "box_of",
    "by_owner",
    "counted",
    "cut_at",
    "dense_strides",
    "edges_of",
    "filled",
    "localised",
    "located",
    "margins",
    "margins_for",
    "permuted",
    "placement_of",
    "reach_of",
    "share_for",
    "spread",
    "usual_placement",
    "whole",
]
