"""Datatypes and the normal form. Nothing here touches hardware."""

from .absolute import split_among
from .arrays import array_layout, axes_layout, dtype_layout, value_type
from .casts import cast_layout, drops_imaginary, number
from .combining import COMBINATIONS, combining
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
from .cutting import pieces, through, within
from .datatype import (
    MOST_NESTING,
    Datatype,
    check_type,
    data_span,
    recipe_of,
    signature_of,
    type_layout,
)
from .dtypes import from_numpy
from .index import Index, IndexTable, Integers, Step, listed
from .integers import integer, integer_list, integers, real
from .layouts import Layout
from .lazy import lazy
from .moves import Item, Level, Move, Run, item_sizes
from .named import NAMED, numpy_code
from .normal_form import enclose, normalise
from .overlap import first_meeting, repeats_a_byte, sets_meet, share_a_byte
from .pairing import pair
from .regions import clusters
from .scalars import BYTE, Datarep, Scalar, check_datarep
from .tiling import DST, SRC, Tile, grown, one_item

__all__ = [
    "BYTE",
    "COMBINATIONS",
    "DST",
    "MOST_NESTING",
    "NAMED",
    "SRC",
    "Datarep",
    "Datatype",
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
    "check_datarep",
    "check_type",
    "clusters",
    "combining",
    "contiguous",
    "darray",
    "data_span",
    "drops_imaginary",
    "dtype_layout",
    "enclose",
    "first_meeting",
    "from_numpy",
    "grown",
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
    "listed",
    "normalise",
    "number",
    "numpy_code",
    "one_item",
    "pair",
    "pieces",
    "real",
    "recipe_of",
    "repeats_a_byte",
    "resized",
    "sets_meet",
    "share_a_byte",
    "signature_of",
    "split_among",
    "struct",
    "subarray",
    "through",
    "type_layout",
    "value_type",
    "vector",
    "within",
]
