"""Datatypes and the normal form. Nothing here touches hardware."""

from .absolute import split_among
from .arrays import array_layout, axes_layout, dtype_layout, records_in, value_type
from .blocks import place_blocks
from .casts import cast_layout, cast_scalar, drops_imaginary
from .combining import COMBINATIONS, combined_scalar, combining
from .constructors import (
    contiguous,
    darray,
    hindexed,
    hindexed_block,
    hvector,
    indexed,
    indexed_block,
    resized,
    struct,
    subarray,
    vector,
)
from .cutting import cut_to_size, message_part, through_buffer
from .datatype import (
    MOST_NESTING,
    Datatype,
    check_type,
    data_span,
    recipe_of,
    signature_of,
    type_layout,
)
from .distributions import Distribution
from .dtypes import from_numpy
from .index import Index, IndexTable, Integers, Step, step_of_list
from .integers import integer, integer_list, integers, real
from .layouts import Layout
from .lazy import lazy
from .moves import Item, Level, Move, Run, item_sizes
from .named import NAMED, numpy_code
from .normal_form import enclose, normalise
from .overlap import first_meeting, repeats_a_byte, sets_meet, share_a_byte
from .pairing import pair_layouts
from .regions import clusters
from .scalars import BYTE, Datarep, Scalar, check_datarep
from .tiling import DST, SRC, Tile, grow_tile, one_item_tile

__all__ = [
    "BYTE",
    "COMBINATIONS",
    "DST",
    "MOST_NESTING",
    "NAMED",
    "SRC",
    "Datarep",
    "Datatype",
    "Distribution",
    "Index",
    "IndexTable",
    "Integers",
    "Item",
    "Layout",
    "Level",
    "Move",
    "Run",
    "Scalar",
    "Step",
    "Tile",
    "array_layout",
    "axes_layout",
    "cast_layout",
    "cast_scalar",
    "check_datarep",
    "check_type",
    "clusters",
    "combined_scalar",
    "combining",
    "contiguous",
    "cut_to_size",
    "darray",
    "data_span",
    "drops_imaginary",
    "dtype_layout",
    "enclose",
    "first_meeting",
    "from_numpy",
    "grow_tile",
    "hindexed",
    "hindexed_block",
    "hvector",
    "indexed",
    "indexed_block",
    "integer",
    "integer_list",
    "integers",
    "item_sizes",
    "lazy",
    "message_part",
    "normalise",
    "numpy_code",
    "one_item_tile",
    "pair_layouts",
    "place_blocks",
    "real",
    "recipe_of",
    "records_in",
    "repeats_a_byte",
    "resized",
    "sets_meet",
    "share_a_byte",
    "signature_of",
    "split_among",
    "step_of_list",
    "struct",
    "subarray",
    "through_buffer",
    "type_layout",
    "value_type",
    "vector",
]
