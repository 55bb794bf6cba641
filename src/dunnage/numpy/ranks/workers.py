"""What each rank does: it holds blocks, and carries out commands. Each command is a method."""

import operator
import pickle
import traceback
from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from ...comm import Commands, Group, OutOfStepError
from ...memory import LEGACY_STREAM, Buffer, buffer_size, is_interrupt
from ...profiling import timed
from ...routes import PeerError
from ..recording.jobs import EARLIER, Line
from ..recording.transfers import uploaded
from ..splitting import BlockPlacement, Outline, PartProgram, Parts
from .exchanges import Exchange, Peers, uncounted
from .parts import tapes_of

# By part, the buffers of one storage on this rank.
Blocks = dict[int, Buffer]
# It takes each part's words.
Step = Callable[[dict[int, bytes]], None]


class Failure(NamedTuple):
    """An error on some rank. It is `secondary` if it was only caused by another rank's error."""

    secondary: bool
    rank: int
    kind: type[Exception]
    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        known = (k for k in type(error).__mro__ if k.__module__.partition(".")[0] in _KNOWN)
        kind = next((k for k in known if issubclass(k, Exception) and _takes_text(k)), RuntimeError)
        secondary = isinstance(error, (OutOfStepError, PeerError))
        trace = "".join(traceback.format_exception(error, limit=-8))
        return cls(secondary, rank, kind, str(error) or type(error).__name__, trace)

    def error(self, ranks: int) -> Exception:
        error = self.kind(f"on rank {self.rank}: {self.message}" if ranks > 1 else self.message)
        if not isinstance(error, (MemoryError, OSError)):
            error.add_note(f"On rank {self.rank}:\n{self.trace}")
        return error


# Rank 0 can import the exception classes of these packages.
_KNOWN = ("builtins", "dunnage", "numpy")


def _takes_text(kind: type) -> bool:
    try:
        return str(kind("?")) == "?"
    except Exception:
        return False


class LoadedPlan:
    """This rank's programs for an outline. The constructor is collective."""

    def __init__(self, outline: Outline, peers: Peers) -> None:
        self.outline, self._tapes = outline, tapes_of(outline.parts, peers.group.rank)
        self._programs = programs = {
            part: PartProgram(outline, part, tape.gpu) for part, tape in self._tapes.items()
        }
        asked: dict[int, list[Any]] = {}
        for program in programs.values():
            for stage, transfers in program.transfers.items():
                asked.setdefault(stage, []).extend(transfers)
        stages = {3 * task.fetched for task in outline.tasks if task.fetched >= 0}
        stages |= {3 * n + 2 for n, t in enumerate(outline.tasks) if any(t.ways[t.loop.loads :])}
        self._exchanges = peers.agreed(asked, sorted(stages), outline.parts)
        for part, program in programs.items():
            listed = self._exchanges.items()
            touched = {n: {base for at, base in each.slots if at == part} for n, each in listed}
            program.finish({stage: bases for stage, bases in touched.items() if bases})
        for exchange in self._exchanges.values():
            gpus = [self._tapes[part].gpu for part, _ in exchange.slots]
            exchange.bind(gpus, [programs[part].nbytes[base] for part, base in exchange.slots])
        self._steps: dict[bool, list[tuple[int, Step]]] = {}
        self._repeated = False

    def _made_steps(self, apart: bool) -> Iterator[tuple[int, Step]]:
        """The steps, each with its first stage. Unless `apart`, consecutive loops are one step."""
        stages = sorted(
            {*self._exchanges, *(n for p in self._programs.values() for n in p.launches)}
        )
        for _, same in groupby(stages, lambda n: n if apart or n in self._exchanges else None):
            first, *_ = together = tuple(same)
            if first in self._exchanges:
                yield first, self._exchanging(first, self._exchanges[first])
                continue
            # Start the GPUs first: they only queue their work, which then overlaps with the host's.
            for part in sorted(self._programs, key=lambda part: self._tapes[part].gpu is None):
                program = self._programs[part]
                if own := tuple(stage for stage in together if stage in program.launches):
                    start = program.program(own)
                    yield first, lambda words, start=start, part=part: start(words[part])()  # type: ignore[misc]

    def _exchanging(self, stage: int, exchange: Exchange) -> Step:
        starts = [(n, 8 * self._programs[n].words[stage][base]) for n, base in exchange.slots]
        places = [(part, slice(start, start + 8)) for part, start in starts]
        return lambda words: exchange.run(b"".join([words[part][at] for part, at in places]))

    def run(
        self, constants: bytes, given: list[Blocks], lines: dict[int, Line] | None
    ) -> list[Blocks]:
        """Returns the blocks of the kept bases.

        With `lines`, each step is timed for its source line.
        """
        outline, words, kept = self.outline, {}, [Blocks() for _ in self.outline.kept]
        held = []
        for part, program in self._programs.items():
            pairs = zip(outline.given, given, strict=True)
            buffers = [blocks[part] for base, blocks in pairs if base in program.given]
            if program.sizes:
                buffers += self._tapes[part].arena.take(program.sizes, repeated=self._repeated)
            words[part] = constants + pack(f"{len(buffers)}q", *[each.address for each in buffers])
            held.append(buffers)
            last = program.words[3 * len(outline.tasks)]
            for base, blocks in zip(outline.kept, kept, strict=True):
                if base in last:
                    blocks[part] = buffers[last[base] - outline.constants]
        self._repeated, apart = True, lines is not None
        if apart not in self._steps:
            self._steps[apart] = list(self._made_steps(apart))
        for stage, step in self._steps[apart]:
            if lines is None:
                step(words)
                continue
            with timed(lines.get(outline.tasks[stage // 3].statement, EARLIER), inner=True):
                step(words)
                for gpu in filter(None, (tape.gpu for tape in self._tapes.values())):
                    gpu.synchronize(LEGACY_STREAM)
        return kept


class Worker:
    """Its `objects` are keyed by the numbers that rank 0 gives them.

    After a `failure` it skips all commands, until rank 0 finds out and tells it to `recover`.
    """

    def __init__(self, control: Group) -> None:
        self.control, self.rank = control, control.rank
        self.commands, self.peers = Commands(control), Peers(control.child("dunnage run"))
        self.objects: dict[int, Any] = {}
        self.failure: Failure | None = None
        # On rank 0, while a profile is open.
        self.lines: dict[int, Line] | None = None

    def serve(self) -> None:
        while text := self.commands.receive():
            self.carry_out(*pickle.loads(text))

    def carry_out(self, name: str, dropped: bytes, *arguments: Any) -> Any:
        for number in array("q", dropped):
            self.objects.pop(number, None)
        if name == "recover":
            return self.recover()
        try:
            return None if self.failure else getattr(self, name)(*arguments)
        except BaseException as error:
            self.failure = Failure.of(error, self.rank)
            self.peers.group.abandon(error)
            if is_interrupt(error):
                raise

    def recover(self) -> Failure:
        """Start a new working group. Returns the original failure, from whichever rank had it."""
        own = [self.failure] if self.failure else []
        (cause,) = self.control.reduce(own, lambda a, b: sorted(a + b, key=lambda f: f[:2])[:1])
        self.peers, self.failure = Peers(self.control.child("dunnage run")), None
        return cause

    def ask(self, function: Callable[..., dict[int, Any]], *arguments: Any) -> Any:
        """All ranks' answers to function(worker, ...), with any failures under negative keys.

        The function must not communicate, so that an error leaves the ranks in step.
        """
        try:
            answers: dict[int, Any] = function(self, *arguments)
        except Exception as error:
            if is_interrupt(error):
                raise
            answers = {-1 - self.rank: Failure.of(error, self.rank)}
        with uncounted():
            return self.peers.group.reduce(answers, operator.or_)

    def do(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call function(worker, ...). Rank 0 does not wait for the other ranks."""
        function(self, *arguments)

    def load(self, number: int, outline: Outline) -> None:
        with uncounted():
            self.objects[number] = LoadedPlan(outline, self.peers)

    def run(self, numbers: bytes, constants: bytes) -> None:
        """`numbers` names the plan, then its given bases, then the bases that it keeps."""
        objects, (first, *others) = self.objects, array("q", numbers)
        plan: LoadedPlan = objects[first]
        count = len(plan.outline.given)
        # Only rank 0 knows of the script's plain arrays.
        kept = plan.run(constants, [objects.get(n, {}) for n in others[:count]], self.lines)
        for number in others[:count]:
            objects.pop(number, None)
        objects.update(zip(others[count:], kept, strict=True))

    def allocate(self, number: int, placement: BlockPlacement, parts: Parts) -> dict[int, Any]:
        self.objects[number] = {
            part: tape.arena.take([buffer_size(nbytes)], repeated=True)[0]
            for part, tape in tapes_of(parts, self.rank).items()
            if (nbytes := placement.nbytes(part))
        }
        return {}

    def replicate(self, number: int, values: bytes, parts: Parts) -> None:
        self.objects[number] = blocks = Blocks()
        for part, tape in tapes_of(parts, self.rank).items():
            # Fill a buffer of the usual size, since a plan may reuse it once this operand is gone.
            whole = np.frombuffer(values.ljust(buffer_size(len(values)), b"\0"), np.uint8)
            blocks[part] = uploaded(whole, tape)._storage.memory  # type: ignore[assignment]

    def wait(self, parts: Parts) -> dict[int, Any]:
        for gpu in filter(None, (tape.gpu for tape in tapes_of(parts, self.rank).values())):
            gpu.synchronize(LEGACY_STREAM)
        return {}

    def nothing(self) -> dict[int, Any]:
        return {}

    def describe(self, parts: Parts) -> dict[int, Any]:
        """Each part's device name and memory size. This also opens the devices."""
        tapes = tapes_of(parts, self.rank)
        return {part: (tapes[part].device, tapes[part].room()) for part in parts.of_rank(self.rank)}
