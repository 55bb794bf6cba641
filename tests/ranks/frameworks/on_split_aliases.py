"""Views of split tensors and writes to them, across the edges of compiled graphs and of blocks."""

import os

import pytest
from launching import world

torch = pytest.importorskip("torch")
from like_one_process import assert_close, random, split, whole  # noqa: E402

import dunnage.torch as dt  # noqa: E402

BACKEND = os.environ.get("DUNNAGE_TEST_COMPILER", "aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def break_on_rank_0():
    if world.rank == 0:
        torch._dynamo.graph_break()


def local(x):
    return x.to_local() if isinstance(x, dt.SplitTensor) else x


def view_of_an_input(x, compiled):
    y, view = x * 2, compiled(lambda y: y[1:].t().unsqueeze(0))
    view(y[:, 1:]).mul_(3)
    return y + view(y[:, :2]).sum()


def views_of_a_result(x, compiled):
    def function(x):
        y = (x * 2).unsqueeze_(0).transpose_(1, 2)
        return y, y[0, 1], y[0, :, 2:]

    y, row, part = compiled(function)(x)
    part.mul_(2)
    return y + row


def complex_views(x, compiled):
    z = compiled(lambda y: torch.view_as_complex(y))(x[:, :2] * 2)
    return compiled(lambda z: z.imag)(z * 2)


def inputs_that_overlap(x, compiled):
    y = x * 2
    return compiled(lambda a, b: (b.add_(1), a * 2)[1])(y, y[2:7])


def inputs_with_no_common_base(x, compiled):
    y = x * 2
    return compiled(lambda a, b: (a.add_(1), b * 2)[1])(y, y.detach()) + x


def input_beside_its_block(x, compiled):
    y = x.detach() * 2
    return compiled(lambda a, b: (b.add_(1), a * 2)[1])(y, local(y)) + x


def view_across_a_break(x, compiled):
    def function(x):
        part = (y := x * 2)[2:7]
        torch._dynamo.graph_break()
        part.mul_(3)
        return y + 1

    return compiled(function)(x)


def write_after_one_ranks_break(x, compiled):
    def function(x):
        y = x * 2
        skipped = y.roll(1, 0)
        break_on_rank_0()
        return y.relu_(), skipped * x

    return sum(compiled(function)(x))


def write_that_some_ranks_have_no_part_in(x, compiled):
    def function(a, b):
        a.mul_(b)
        a[1:3].add_(1)

    step = compiled(function)
    step(y := x * 2, x)
    step(y[:], x)
    return y


def result_that_is_broadcast(x, compiled):
    return compiled(lambda x: x.t().reshape(-1))(x)[:3] + x


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        view_of_an_input,
        views_of_a_result,
        complex_views,
        inputs_that_overlap,
        inputs_with_no_common_base,
        input_beside_its_block,
        view_across_a_break,
        write_after_one_ranks_break,
        write_that_some_ranks_have_no_part_in,
        result_that_is_broadcast,
    ],
)
def test_a_compiled_program_is_that_of_one_process(program, gradient, platform):
    x = random(8, 3, device=platform).requires_grad_(gradient)
    results = whole(program(split(x, 0), compiled)), program(x, lambda function: function)
    assert_close(*results)
    if gradient:
        assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in results))


def test_one_rank_alone_may_compile_a_write(platform):
    def function(a, b):
        a.mul_(b)[1:].add_(1)

    x = random(8, 3, device=platform)
    ours, theirs = split(x, 0), x.clone()
    own = function if world.rank else torch.compile(function, fullgraph=True, backend=BACKEND)
    for rows in (slice(0, 1), slice(2, 3)):
        own(ours[:, rows], split(x, 0)[:, rows])
        function(theirs[:, rows], x[:, rows])
        assert_close(ours.sum(), theirs.sum())


def add_to_first(a, b):
    a.add_(1)
    return b * 2


def add_to_second(a, b):
    b.add_(1)
    return a * 2


def add_to_block(a, b):
    before = b * 2
    a.to_local().add_(1)
    return before + b * 2


def add_to_data(a, b):
    before = a * 2
    b.data.add_(1)
    return before + a * 2


@pytest.mark.parametrize("function", [add_to_first, add_to_second, add_to_block, add_to_data])
@pytest.mark.parametrize("alias", [torch.Tensor.detach, local, lambda x: joined(local(x))])
def test_a_graph_for_separate_inputs_is_not_taken_for_aliases(function, alias, platform):
    x = split(torch.zeros(8, device=platform), 0)
    step = torch.compile(function, backend=BACKEND)
    assert step(x.clone(), alias(x.clone())).amax() == 0
    assert step(x, alias(x)).amin() == 2
    # The first graph is still on disk.
    torch.compiler.reset()
    assert torch.compile(function, backend=BACKEND)(x.zero_(), alias(x)).amin() == 2


@pytest.mark.parametrize("function", [add_to_second, add_to_block])
@pytest.mark.parametrize("made_inside", [False, True])
def test_a_write_to_an_alias_is_seen_in_inference_mode(function, made_inside, platform):
    with torch.inference_mode(made_inside):
        x, y = (split(torch.zeros(8, device=platform), 0) for _ in range(2))
    step = torch.compile(function, backend="aot_eager")
    with torch.inference_mode():
        assert step(y, x.clone()).amax() == 0
        assert step(x, x.detach()).amin() == 2


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_is_seen_through_a_numpy_alias(written, as_tensor):
    def function(*pair):
        target, other = pair[written], pair[1 - written]
        before = other * 2
        target += 1
        return before + other * 2

    x = joined(torch.zeros(3))
    step = torch.compile(function, backend="aot_eager")
    for source, wanted in ((x.clone(), 0), (x, 2)):
        alias = local(source).numpy()[1:]
        result = step(x.zero_(), torch.from_numpy(alias) if as_tensor else alias)
        assert result.max() == wanted


def test_a_graph_sees_writes_to_a_block_that_a_module_keeps(platform):
    class Counter(torch.nn.Module):
        def forward(self, x):
            self.counts["all"].add_(1)
            return x * 2

    x, model = split(torch.zeros(8, device=platform), 0), Counter()
    step = torch.compile(model, backend=BACKEND)
    for block, wanted in ((local(x).clone(), 0), (local(x), 2)):
        model.counts = {"all": block}
        assert step(x).amax() == wanted


@pytest.mark.parametrize(("order", "mode"), [(-1, torch.no_grad), (1, torch.inference_mode)])
def test_inputs_that_are_only_read_may_overlap_in_one_graph(order, mode, platform):
    def function(a, b, block, count):
        count.add_(1)
        return a[1:] + b[1:], block * 2

    step = torch.compile(function, fullgraph=True, backend=BACKEND)
    values, count = random(8, 3, device=platform), torch.zeros((), device=platform)
    with mode():
        x = split(values / 2, 0).mul_(2)
        others = [(x.clone(), local(x) + 0), (x[:], local(x) + 0), (x.clone(), local(x))]
        for n, (b, block) in enumerate(others[::order]):
            with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
                assert_close(step(x, b, block, count), (2 * values[1:], 2 * local(x)))
    assert count == 3


@pytest.mark.parametrize("write", [lambda f: f, compiled])
def test_a_compiled_functions_copied_view_is_never_stale(write, platform):
    x = split(random(6, 6, device=platform), 0)
    y, diagonal = compiled(lambda x: (y := x * 2, y.diagonal()))(x)
    assert_close(diagonal + 0, whole(y).diagonal())
    with pytest.raises(RuntimeError, match="written since"):
        write(lambda y, diagonal: (y.add_(1), diagonal * 2))(y, diagonal)


def test_views_of_an_ordinary_tensor_in_inference_mode(platform):
    def program(x):
        with torch.inference_mode():
            return x[1:] * 2, x.t()[0] + 1, x.chunk(2)[1] + 1, x.view(-1) + 1

    x = random(8, 3, device=platform)
    assert_close(program(split(x, 0)), program(x))


def joined(block):
    return dt.SplitTensor.from_local(block, 0, world.comm)


@pytest.mark.parametrize(
    ("save", "write"),
    [
        (compiled(torch.square), lambda x, y: x.add_(1)),
        (lambda x: compiled(torch.square)(x[1:]), lambda x, y: x.add_(1)),
        (compiled(torch.square), lambda x, y: compiled(lambda x: x.add_(1))(x.detach())),
        (compiled(torch.tanh), lambda x, y: y[1:].add_(1)),
        (lambda x: x.to_local().square(), lambda x, y: x.detach().add_(1)),
        (torch.square, lambda x, y: x.to_local().detach().add_(1)),
    ],
)
def test_a_write_to_what_a_gradient_needs_is_refused(save, write, platform):
    x = split(random(8, device=platform).requires_grad_(), 0) * 2
    write(x, y := save(x))
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        y.sum().backward()


@pytest.mark.parametrize("saved", [0, 1])
def test_a_block_and_the_tensor_that_it_has_joined_have_one_version(saved, platform):
    block = random(3, device=platform).requires_grad_()
    pair = block, joined(block)
    y = pair[saved].square()
    pair[1 - saved].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
