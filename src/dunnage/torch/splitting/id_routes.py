"""Reading and writing rows of a split tensor by index, as two registered operations.

Each rank requests a row once, however often its index names it. The route is cached while the index
stays the same, as a graph's edges do.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...routes import Route
from .exchanges import NO_SETTINGS, registered_exchange, run_operator
from .meshes import RankMesh, mismatch

_MOST_ROUTES = 16


class _IndexRoute(NamedTuple):
    """The route for an index.

    `inverse` maps each entry to its distinct row. `served` lists the rows of this rank's block that
    the ranks ask for.
    """

    index: Tensor
    edges: tuple[int, ...]
    inverse: Tensor
    served: Tensor
    route: Route


def _moved(route: Route, x: Tensor, *, back: bool = False) -> Tensor:
    result = x.new_empty((*(route.source_shape if back else route.target_shape), *x.shape[1:]))
    run_operator(route._handle.operator, x, result, 0, NO_SETTINGS, back)
    return result


def _route_for(mesh: RankMesh, history: int, index: Tensor, edges: Sequence[int]) -> _IndexRoute:
    kept: list[_IndexRoute] = mesh.kept.setdefault(_IndexRoute, [])
    alike = ((n, each) for n, each in enumerate(kept) if each.edges == tuple(edges))
    same = {
        n
        for n, each in alike
        if each.index.device == index.device
        and each.index.dtype == index.dtype
        and torch.equal(each.index, index)
    }
    with mesh.group:
        agreed = mesh.group.reduce(same, operator.and_)
    kept.append(kept.pop(max(agreed)) if agreed else _new_route(mesh, index, edges))
    if len(kept) > _MOST_ROUTES:
        kept.pop(0).route.close()
    kept[-1].route._handle.operator.runner.links.set_salt(history)
    return kept[-1]


def _new_route(mesh: RankMesh, index: Tensor, edges: Sequence[int]) -> _IndexRoute:
    rows, inverse = index.long().unique(return_inverse=True)
    with mesh.group.together():
        if len(rows) and not 0 <= rows[0] <= rows[-1] < edges[-1]:
            raise IndexError(f"an index is out of bounds for a dimension of size {edges[-1]}")
    owners = torch.bucketize(rows.cpu(), torch.tensor(edges[1:]), right=True)
    route = Route.to_ranks(owners.numpy(), comm=mesh.comm)
    served = torch.from_numpy(route.forward(rows.cpu().numpy())).to(index.device) - edges[mesh.rank]
    route._handle.operator.runner.mismatch = mismatch
    return _IndexRoute(index.clone(), tuple(edges), inverse, served, route)


def _take(x: Tensor, mesh: RankMesh, history: int, index: Tensor, edges: Sequence[int]) -> Tensor:
    known = _route_for(mesh, history, index, edges)
    rows = x.index_select(0, known.served)
    # The reverse direction sums, with one term for each row. Summing bytes preserves even -0.0.
    raw = rows.reshape(len(rows), x.shape[1:].numel()).contiguous().view(torch.uint8)
    distinct = _moved(known.route, raw, back=True)
    return distinct.view(x.dtype).view(len(distinct), *x.shape[1:]).index_select(0, known.inverse)


def _combined(target: Tensor, index: Tensor, values: Tensor, how: str, with_target: bool) -> Tensor:
    if how == "sum":
        return (target if with_target else target.index_fill_(0, index, 0)).index_add_(
            0, index, values
        )
    if how == "copy":
        # The last value for a row stays.
        numbers = torch.arange(len(index), device=index.device)
        last = numbers.new_zeros(len(target)).scatter_reduce_(0, index, numbers, "amax")
        return target.index_copy_(0, index, values.index_select(0, last[index]))
    spread = index.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    return target.scatter_reduce_(0, spread, values, how, include_self=with_target)


def _put(
    x: Tensor,
    mesh: RankMesh,
    history: int,
    index: Tensor,
    values: Tensor,
    edges: Sequence[int],
    how: str,
    with_target: bool,
) -> Tensor:
    known = _route_for(mesh, history, index, edges)
    distinct = values.new_zeros((*known.route.source_shape, *values.shape[1:]))
    arrived = _moved(known.route, _combined(distinct, known.inverse, values, how, how == "sum"))
    return _combined(
        x.clone(memory_format=torch.contiguous_format), known.served, arrived, how, with_target
    )


take_rows = registered_exchange(
    "take_rows",
    "Tensor index, int[] edges",
    _take,
    lambda x, index, *_: x.new_empty((len(index), *x.shape[1:])),
)
put_rows = registered_exchange(
    "put_rows",
    "Tensor index, Tensor values, int[] edges, str how, bool with_target",
    _put,
    lambda x, *_: x.new_empty(x.shape),
)
