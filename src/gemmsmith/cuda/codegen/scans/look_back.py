"""How a block learns the total of the chunks before its own.

Chunks are the leaves of a tree, whose nodes have a child for each thread of a line. A block
publishes its chunk's total, and that of each node whose last leaf it is. Its prefix is made of the
earlier siblings of its leaf and of each ancestor. So every sum has a shape that its place alone
decides, and a block waits through at most one other block for each level.

A value passes as two words, each with half of it and a mark that it has been written. An aligned
word is read and written whole, and nothing else depends on it, so relaxed accesses need no fence.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import STATE_BYTES
from gemmsmith.cuda.codegen.scans.threads import Partial, Threads
from gemmsmith.cuda.codegen.warps import MOST_POLLS
from gemmsmith.ir import I64, U32, U64, Int, Type, Value, Variable, gpu, when
from gemmsmith.kernel.scan_operators import Running, State, chosen

COUNTER_BYTES = 128
"""The counter has a cache line to itself."""

PAUSE_NANOSECONDS = 200
"""Hundreds of blocks poll the same few lines of L2, which would delay the writes they wait for."""


def state_count(chunks: int, children: int) -> int:
    """How many nodes the tree of one line has."""
    return chunks + (state_count(-(-chunks // children), children) if chunks > 1 else 0)


def ticket(threads: Threads, counter: Value) -> Value:
    """Blocks are numbered as they start, so that none waits for one that cannot start."""
    with threads.broadcast() as words:
        is_first = threads.number == 0
        words += gpu.instruction("atom.global.add.u64", "$, [$], 1", [I64], counter, guard=is_first)
    return words[0]


def look_back(
    threads: Threads,
    buffer: Value,
    strip: Int,
    chunks: ir.Span,
    own: Partial,
    is_wanted: Value | bool = True,
) -> State:
    """Publish a chunk's total, and if it `is_wanted` give what its first segment has before it.

    `chunks` are those that hold the earlier values of that segment. They stop at this block's.
    """
    config, tile, combine = threads.config, threads.tile, threads.config.operator.combine
    node_bytes, shift = tile.lines * config.state_bytes, tile.parts.bit_length() - 1
    first, node, nodes = (
        Variable(ir.as_value(x).to(U32)) for x in (chunks.start, chunks.stop, config.walk.chunks)
    )
    level = Variable(leaves(threads, buffer, strip))
    prefix, total, is_last = Running(threads.nothing.value), Running(own.value), Variable(True)

    def address(number: Value) -> Value:
        return level.value + number.to(I64) * node_bytes

    with ir.repeat() as leave_if:
        for i, word in enumerate(total.state):
            publish(
                address(node.value) + i * STATE_BYTES, word, is_last.value & (threads.part == 0)
            )
        older = node.value % tile.parts
        is_last.value &= older == tile.parts - 1
        with when((is_last.value | is_wanted) & (older > 0) & (first.value < node.value)):
            sibling, found = node.value - older + threads.part, Running(threads.nothing.value)
            with when((sibling >= first.value) & (sibling < node.value)):
                places = (address(sibling) + i * STATE_BYTES for i in range(len(own.value)))
                found.state = tuple(awaited(place, config.wide) for place in places)
            warps.barrier()  # the warps' earlier totals have been read
            before = threads.scan(Partial(found.state))[1].value
            prefix.state = combine(before, prefix.state)
            total.state = chosen(own.restarts, total.state, combine(before, total.state))
        level.value = address(nodes.value)
        nodes.value = (nodes.value + (tile.parts - 1)) >> shift
        first.value, node.value = first.value >> shift, node.value >> shift
        leave_if(~(is_last.value | ((first.value < node.value) & is_wanted)))
    return prefix.state


def leaves(threads: Threads, buffer: Value, strip: Int) -> Value:
    """The address of the first chunk's state, for this thread's line."""
    config = threads.config
    number = strip * config.states * threads.tile.lines + threads.line.to(I64)
    return buffer + COUNTER_BYTES + number * config.state_bytes


def publish(address: Value, value: Value, guard: Value) -> None:
    """By atomics, into zeros. With plain stores, a whole scan takes a tenth longer."""
    for i in (0, 1):
        inputs = address + i * ir.WORD, value.view(U32)[i].to(U64) | 1 << 32
        gpu.instruction("red.relaxed.gpu.global.or.b64", "[$], $", (), *inputs, guard=guard)


def awaited(address: Value, type: Type) -> Value:
    polls = Variable(ir.constant(0, U32))
    with ir.repeat() as leave_if:
        words = gpu.instruction("ld.relaxed.gpu.global.v2.b64", "{$, $}, [$]", [U64] * 2, address)
        leave_if((words[0] & words[1]) >> 32 != 0)
        polls.value += 1
        gpu.instruction("trap", guard=polls.value > MOST_POLLS)
        gpu.instruction("nanosleep.u32", str(PAUSE_NANOSECONDS))
    return ir.join([word.to(U32) for word in words]).view(type)
