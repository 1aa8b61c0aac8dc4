"""How a block learns the total of the chunks before its own.

Chunks are the leaves of a tree, whose nodes have a child for each thread of a line. A block
publishes its chunk's total, and that of each node whose last leaf it is. Its prefix is made of the
earlier siblings of its leaf and of each ancestor. So every sum has a shape that its place alone
decides, and a block waits through at most one other block for each level.

A state is two words, each with half of the value and a mark that it has been written. An aligned
word is read and written whole, and nothing else depends on it, so relaxed accesses need no fence.
"""

from __future__ import annotations

from gemmsmith import ir
from gemmsmith.cuda.codegen import warps
from gemmsmith.cuda.codegen.scans.config import STATE_BYTES
from gemmsmith.cuda.codegen.scans.threads import Partial, Threads
from gemmsmith.cuda.codegen.warps import MOST_POLLS
from gemmsmith.ir import I64, U32, U64, Int, Type, Value, Variable, gpu, when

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
) -> Value:
    """Publish a chunk's total, and if it `is_wanted` give what its first segment has before it.

    `chunks` are those that hold the earlier values of that segment. They stop at this block's.
    """
    config, tile, combine = threads.config, threads.tile, threads.config.operator.combine
    node_bytes, shift = tile.lines * STATE_BYTES, tile.parts.bit_length() - 1
    first, node, nodes = (
        Variable(ir.as_value(x).to(U32)) for x in (chunks.start, chunks.stop, config.walk.chunks)
    )
    tree = buffer + COUNTER_BYTES + strip * config.states * node_bytes
    level = Variable(tree + threads.line.to(I64) * STATE_BYTES)
    prefix, total, is_last = Variable(threads.nothing.value), Variable(own.value), Variable(True)

    def address(number: Value) -> Value:
        return level.value + number.to(I64) * node_bytes

    with ir.repeat() as leave_if:
        _publish(address(node.value), total.value, is_last.value & (threads.part == 0))
        older = node.value % tile.parts
        is_last.value &= older == tile.parts - 1
        with when((is_last.value | is_wanted) & (older > 0) & (first.value < node.value)):
            sibling, state = node.value - older + threads.part, Variable(threads.nothing.value)
            with when((sibling >= first.value) & (sibling < node.value)):
                state.value = _awaited(address(sibling), config.wide)
            warps.barrier()  # the warps' earlier totals have been read
            before = threads.scan(Partial(state.value))[1].value
            prefix.value = combine(before, prefix.value)
            total.value = ir.select(own.restarts, total.value, combine(before, total.value))
        level.value = address(nodes.value)
        nodes.value = (nodes.value + (tile.parts - 1)) >> shift
        first.value, node.value = first.value >> shift, node.value >> shift
        leave_if(~(is_last.value | ((first.value < node.value) & is_wanted)))
    return prefix.value


def _publish(address: Value, value: Value, guard: Value) -> None:
    words = [value.view(U32)[i].to(U64) | 1 << 32 for i in (0, 1)]
    gpu.instruction("st.relaxed.gpu.global.v2.b64", "[$], {$, $}", (), address, *words, guard=guard)


def _awaited(address: Value, type: Type) -> Value:
    polls = Variable(ir.constant(0, U32))
    with ir.repeat() as leave_if:
        words = gpu.instruction("ld.relaxed.gpu.global.v2.b64", "{$, $}, [$]", [U64] * 2, address)
        leave_if((words[0] & words[1]) >> 32 != 0)
        polls.value += 1
        gpu.instruction("trap", guard=polls.value > MOST_POLLS)
        gpu.instruction("nanosleep.u32", str(PAUSE_NANOSECONDS))
    return ir.join([word.to(U32) for word in words]).view(type)
