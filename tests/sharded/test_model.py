import tempfile
from pathlib import Path

from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from sharding import Model


def test_it_behaves_as_a_numpy_array_whatever_is_done_to_it(gpu):
    class Machine(RuleBasedStateMachine):
        @initialize(rng=st.randoms(use_true_random=True))
        def create(self, rng):
            self.rng = rng
            self.model = Model(rng, ["cpu", "pinned", gpu, gpu, "sim:1", "sim-managed:2"])

        @rule(name=st.sampled_from(["read", "write"]))
        def index(self, name):
            for _ in range(3):
                getattr(self.model, name)(self.rng)

        @rule(name=st.sampled_from(["reshard", "assign_to_another", "adopt", "gather"]))
        def move(self, name):
            getattr(self.model, name)(self.rng)

        @rule()
        def exchange(self):
            self.model.exchange(self.rng)

        @rule()
        def restart(self):
            with tempfile.TemporaryDirectory() as folder:
                self.model.restart(self.rng, Path(folder, "a.npy"))

        @invariant()
        def shards_hold_their_parts(self):
            self.model.check_shards()

    examples = settings().max_examples // 3
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=12)
    )
