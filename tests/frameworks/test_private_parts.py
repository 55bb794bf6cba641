"""A framework that lacks a private part breaks no import and no plain call."""

import pytest
from processes import output_of

PLAIN = """
x = torch.arange(4.0)
for _ in range(3):
    dn.unpack(dn.pack(x + 1), x)
assert (x.tolist(), x._version) == ([3, 4, 5, 6], 3)
"""


@pytest.mark.parametrize(
    "removal",
    [
        "del torch._C._len_torch_dispatch_stack, torch._C._DisableTorchDispatch",
        "del torch._C._get_tracing_state, torch._C._dynamo.eval_frame._FrameAction",
        "bump = torch._C._increment_version; del torch._C._increment_version; "
        "torch.autograd.graph.increment_version = bump",
    ],
)
def test_plain_calls_need_none(removal):
    pytest.importorskip("torch")
    assert output_of(f"import torch, dunnage as dn\n{removal}\n{PLAIN}print('fine')") == "fine"


def test_the_compiler_is_imported_and_right_without_the_switch_that_hides_our_frames():
    pytest.importorskip("torch")
    code = """
        import dunnage as dn, torch
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        del frames._FrameAction

        class Restore:
            @staticmethod
            def find_spec(name, *rest):
                if name.startswith("torch._dynamo."):
                    frames._FrameAction = action

        import sys
        sys.meta_path.insert(0, Restore)
        import torch._dynamo

        halo = dn.Halo.grid((4,), 1, periodic=True)

        @torch.compile(backend="eager")
        def exchange(x):
            halo.exchange(p := torch.nn.functional.pad(x * 2, (1, 1)))
            return p + 1

        print([exchange(torch.arange(4.0) + n).tolist()[0] for n in range(3)])
    """
    assert output_of(code) == "[7.0, 9.0, 11.0]"


@pytest.mark.parametrize(
    ("framework", "removal", "versions"),
    [
        ("torch", "del torch._C._after_autograd_keyset", "PyTorch 2.11 to"),
        ("jax", "del jax._src.effects.remat_allowed_effects", "JAX 0.10 to"),
    ],
)
def test_the_first_call_names_the_versions_that_work(framework, removal, versions):
    pytest.importorskip(framework)
    code = f"""
        import {framework}
        {removal}
        import dunnage as dn, dunnage.{framework} as ours
        try:
            ours.pad(dn.Halo.split(3, 1), None)
        except RuntimeError as error:
            print(error)
    """
    assert f"dunnage.{framework} works with {versions}" in output_of(code)
