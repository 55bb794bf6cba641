"""Graphs of scalar operations, and their translation into the kernel language."""

from . import tracing
from .derivatives import gradients_of, rebuilt, tangents_of
from .graphs import Evaluation, Node, TypedGraph, component_type, cost_of, has_operation
from .real_operations import real_operation
from .reductions import REDUCTIONS, Accumulator
from .tracing import LEAVES, Graph, Scalar, Signed, Vector, components

__all__ = [
    "LEAVES",
    "REDUCTIONS",
    "Accumulator",
    "Evaluation",
    "Graph",
    "Node",
    "Scalar",
    "Signed",
    "TypedGraph",
    "Vector",
    "component_type",
    "components",
    "cost_of",
    "gradients_of",
    "has_operation",
    "real_operation",
    "rebuilt",
    "tangents_of",
    "tracing",
]
