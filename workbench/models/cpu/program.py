"""A recorded computation: Python steps, and runs of kernel calls that need no Python between them.

Steps pass values through numbered slots. Kernels work in one arena, allocated afresh for each
run, so a program holds no state and kernels never write to memory that MLX knows of.
"""

import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.models.cpu.kernels import threads
from workbench.models.cpu.kernels.native import NUMBERS, OPERAND_WORDS, address_of

ARENA = 0  # The slot of the arena. Those of the program's inputs follow.

_NUMBERS, _OPERAND = struct.Struct(f"{NUMBERS}d"), struct.Struct(f"{OPERAND_WORDS}q")
_ABSENT = bytes(_OPERAND.size)
_PARALLEL_WORK = 4_000_000  # Multiplications. Less is over before a helper has woken.


class Instruction(NamedTuple):
    """A step: `function` of the values in the slots `reads`. With a slice, it returns several."""

    function: Callable[..., Any]
    reads: Sequence[int]
    writes: int | slice
    frees: list[int]


@dataclass
class Program:
    """`guards` run first: each is a step, a way to classify its value, and the class expected."""

    guards: list[tuple[Instruction, Callable[[Any], Hashable], Hashable]] = field(
        default_factory=list
    )
    steps: list[Instruction] = field(default_factory=list)
    slots: int = 1
    arena_bytes: int = 0

    def start(self, inputs: list[Any]) -> list[Any] | None:
        """The slots for a run, or None if the recording does not apply to `inputs`."""
        values = [None, *inputs] + [None] * (self.slots - len(inputs) - 1)
        for (function, reads, writes, _), classify, expected in self.guards:
            values[writes] = function(*[values[slot] for slot in reads])
            if classify(values[writes]) != expected:
                return None
        return values

    def finish(self, values: list[Any]) -> Any:
        """Run the steps and give the value of the last."""
        memory = np.empty(self.arena_bytes + 64, np.uint8)
        values[ARENA] = memory[-address_of(memory) % 64 :]
        for function, reads, writes, frees in self.steps:
            values[writes] = function(*[values[slot] for slot in reads])
            for slot in frees:  # MLX updates a cache in place only if nothing else holds it.
                values[slot] = None
        return values[-1]


class _RunningPass(threading.local):
    recorder: "Recorder | None" = None  # Set while this thread is recording.
    root: Any = None  # The module whose forward pass it is running,
    keep: int = 0  # and how many positions that wants logits for.
    tap: Any = None  # Its TappedPass, if it is tapped.
    in_place = False  # Whether its cache is `AsWritten`.


state = _RunningPass()


class Block:
    """Part of the arena, which is free for later results once nothing refers to it."""

    def __init__(self, offset: int, pool: list[int]) -> None:
        self.offset, self._pool = offset, pool

    def __del__(self) -> None:
        self._pool.append(self.offset)


class Region(NamedTuple):
    """A float32 array in the arena. `layout` is never read: NumPy only works out its strides."""

    block: Block
    layout: np.ndarray
    start: int = 0

    def viewed(self, layout: np.ndarray, moved: bool = False) -> "Region":
        """This memory as `layout`, a view of this one, which has `moved` if it starts later."""
        shift = address_of(layout) - address_of(self.layout) if moved else 0
        return Region(self.block, layout, self.start + shift)

    def reader(self, kind: type = np.float32) -> Callable[[np.ndarray], np.ndarray]:
        """A function from a run's arena to this array, or to its bits as another `kind`."""
        shape, offset, strides = self.layout.shape, self.offset, self.layout.strides
        return lambda arena: np.ndarray(shape, kind, arena, offset, strides)

    @property
    def offset(self) -> int:
        return self.block.offset + self.start


class Constant:
    """An array that kernels read where it lies."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.operand = array, _describe(array, address_of(array))


# An int names the slot that will hold a NumPy array or None.
Argument = Region | Constant | int | None


class Recorder:
    """Builds a Program. Kernel calls are held back until a step needs their results."""

    def __init__(self, operations: Mapping[str, Callable[..., Any]]) -> None:
        self.operations = operations  # What kernels can do, by MLX's name for it.
        self.program = Program()
        self.fallbacks: set[str] = set()  # Of the layer being recorded: what MLX does for it.
        self._calls = _Calls()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._waiting: list[tuple[Callable[..., None], Sequence[int], Any]] = []
        self._shared: dict[Hashable, int] = {}
        self._layouts = cache(partial(np.empty, dtype=np.float32))

    def slot(self, count: int = 1) -> int:
        """The first of `count` new slots."""
        self.program.slots += count
        return self.program.slots - count

    def step(self, function: Callable[..., Any], *reads: int, results: int | None = None) -> int:
        """Add a step, and give the slot of its value or of the first of its `results`."""
        slot = self.slot(results or 1)
        writes = slot if results is None else slice(slot, slot + results)
        self.program.steps.append(Instruction(function, reads, writes, []))
        return slot

    def shared_step(self, function: Callable[..., Any], args: tuple[Any, ...], read: int) -> int:
        """As `step` of `function(*args, value)`, but added only once for the same arguments."""
        if (key := (function, args, read)) not in self._shared:
            self._shared[key] = self.step(partial(function, *args), read)
        return self._shared[key]

    def guard(self, function: Any, read: int, classify: Any, expected: Hashable) -> int:
        """Add a step without side effects whose kind of value the recording depends on."""
        slot = self.slot()
        self.program.guards.append((Instruction(function, [read], slot, []), classify, expected))
        return slot

    def allocate(self, shape: tuple[int, ...], for_step: bool = False) -> Region:
        """Room for a result. A step runs before the held calls, so it cannot reuse their room."""
        size = -(-4 * prod(shape) // 64) * 64 + 64
        pool = self._free[size]
        if pool and not (for_step and self._calls.schedule):
            offset = pool.pop()
        else:
            offset = self.program.arena_bytes
            self.program.arena_bytes += size
        return Region(Block(offset, pool), self._layouts(shape))

    def call(
        self,
        kernel: Any,
        tasks: int,
        work: int,
        numbers: Sequence[float],
        out: Region,
        *inputs: Argument,
    ) -> None:
        """Add a kernel call of `tasks` shares and about `work` multiplications."""
        self._calls.add(kernel.address, tasks, work, numbers, out, inputs)

    def flush(self, meanwhile: Callable[..., None] | None = None, *reads: int) -> None:
        """Make the results of all calls so far available to later steps.

        `meanwhile` is a step that needs none of them, to run while helpers make a start.
        """
        calls, self._calls = self._calls, _Calls()
        if calls.schedule:
            self.step(calls.runner(meanwhile), ARENA, *calls.bound.values(), *reads)
        elif meanwhile:
            self.step(meanwhile, ARENA, *reads)
        for function, slots, _ in self._waiting:
            self.step(function, *slots)
        self._waiting.clear()

    def after_calls(
        self, function: Callable[..., None], reads: Sequence[int], regions: Sequence[Region]
    ) -> None:
        """Add a step that reads `regions`, without ending the run of calls: it follows that run."""
        self.secure()
        self._waiting.append((function, reads, regions))

    def secure(self) -> None:
        """The calls so far must run, even if the result of the pass is not wanted."""
        self._calls.secured = len(self._calls.schedule)

    def drop_unsecured(self) -> None:
        """Leave out the held calls since `secure`. Their results will hold garbage."""
        del self._calls.schedule[self._calls.secured :]

    def is_independent_of(self, regions: list[Region]) -> bool:
        """Whether the held calls neither write to `regions` nor read any slot, such as a cache."""
        written = any(region.block.offset in self._calls.targets for region in regions)
        return not written and not self._calls.bound

    def close(self) -> Program:
        """The program, whose value is that of the last step."""
        last_reader = {slot: step for step in self.program.steps for slot in step.reads}
        for slot, step in last_reader.items():
            step.frees.append(slot)
        return self.program


class _Calls:
    """Consecutive kernel calls, encoded for `threads.run`."""

    def __init__(self) -> None:
        self.schedule: list[tuple[int, int, int, int, int]] = []
        self.bound: dict[int, int] = {}  # Offset in the arguments -> slot.
        self.targets: set[int] = set()
        self.secured = 0  # Calls, from the first.
        self._arguments = bytearray()
        self._in_arena: list[int] = []  # The words of the arguments that are arena offsets.
        self._constants: list[Constant] = []
        self._tasks = self._work = self._barrier = 0
        self._read: set[int] = set()  # Blocks in use since the last barrier.
        self._written: set[int] = set()

    def add(
        self,
        kernel: int,
        tasks: int,
        work: int,
        numbers: Sequence[float],
        out: Region,
        inputs: Sequence[Argument],
    ) -> None:
        reads = {source.block.offset for source in inputs if type(source) is Region}
        target = out.block.offset
        if reads & self._written or target in self._read or target in self._written:
            self._barrier, self._read, self._written = self._tasks, set(), set()
        self._read |= reads
        self._written.add(target)
        self.targets.add(target)

        code = self._arguments
        self.schedule.append((kernel, len(code), self._tasks, self._tasks + tasks, self._barrier))
        self._tasks += tasks
        self._work += work
        code += _NUMBERS.pack(*numbers, *[0] * (NUMBERS - len(numbers)))
        for argument in (out, *inputs):
            if type(argument) is Region:
                self._in_arena.append(len(code) // 8)
                code += _describe(argument.layout, argument.offset)
            elif type(argument) is Constant:
                self._constants.append(argument)
                code += argument.operand
            else:
                if type(argument) is int:
                    self.bound[len(code)] = argument
                code += _ABSENT

    def runner(self, meanwhile: Callable[..., None] | None) -> Callable[..., None]:
        """The step: its values are the arena, those of `bound`, and any for `meanwhile`."""
        schedule, in_arena = np.array(self.schedule, np.int64), np.array(self._in_arena)
        template, places = bytes(self._arguments), list(self.bound)
        parallel = self._work >= _PARALLEL_WORK

        def run(arena: np.ndarray, *values: Any, _alive: Any = self._constants) -> None:
            code = bytearray(template)
            described = {id(None): _ABSENT}  # Every layer is given the same rotary angles.
            for place, array in zip(places, values, strict=False):
                if id(array) not in described:
                    described[id(array)] = _describe(array, address_of(array))
                code[place : place + _OPERAND.size] = described[id(array)]
            arguments = np.frombuffer(code, np.int64)
            arguments[in_arena] += address_of(arena)
            other_work = meanwhile and partial(meanwhile, arena, *values[len(places) :])
            threads.run(schedule, arguments, parallel, other_work)

        return run


def _describe(array: np.ndarray, address: int) -> bytes:
    missing = 4 - array.ndim
    return _OPERAND.pack(address, *(1,) * missing, *array.shape, *(0,) * missing, *array.strides)
