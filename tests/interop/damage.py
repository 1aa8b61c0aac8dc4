"""Changes the text of real programs at random. Each must raise an error or run, and never crash.

python -m tests.interop.damage 0 20000     # the first seed and the last
pytest -p tests.interop.damage tests/...   # every graph of those tests is written and read again
"""

import faulthandler
import json
import random
import sys
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gemmsmith as gs
import gemmsmith.torch
from gemmsmith.dispatch.calls import Call
from gemmsmith.graph.nodes import in_order, substituted
from gemmsmith.interop.torch.recording import text
from gemmsmith.interop.torch.recording.programs import TENSOR, Program
from tests.interop import tools

FUSED = torch.ops.gemmsmith.fused.default
_VALUES = (None, True, False, -1, 0, 1, 2, 3, 7, 64, 2**31, 2**70, 0.5, "", [], {}, {"size": 0})


class Uses(TorchDispatchMode):
    """The text and the operands of each use of the operator."""

    def __init__(self):
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is FUSED:
            self.found.append((args[0], [x.detach() for x in args[1]]))
        return operator(*args, **kwargs or {})


@cache
def examples(*names):
    with Uses() as uses, gs.Handle(provider="reference"):
        for function, *shapes in map(tools.CALLS.get, names or tools.CALLS):
            tools.with_gradients(function, tools.arguments(shapes, 5, "cpu"))
    return uses.found


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _places(value)


def damaged(written, seed):
    """With a checksum that is right."""
    chance, body = random.Random(seed), json.loads(written.split(" ", 3)[3])
    for _ in range(chance.choice((1, 1, 1, 2, 3))):
        places = list(_places(body))
        holder, key = chance.choice(places)
        old, way = holder[key], chance.random()
        if way < 0.1 and holder is not body:
            del holder[key]
        elif way < 0.4 and type(old) is int:
            holder[key] = old + chance.choice((-2, -1, 1, 2, 1000))
        elif way < 0.7:
            alike = [each[i] for each, i in places if type(each[i]) is type(old)]
            holder[key] = json.loads(json.dumps(chance.choice(alike)))
        else:
            holder[key] = chance.choice(_VALUES)
    return text.sealed(json.dumps(body))


def pytest_configure():
    make = Call.__init__

    def make_and_check(self, *args):
        make(self, *args)
        inputs, results = self.graph.inputs, self.graph.results
        orders = tuple(tuple(range(x.ndim)) for x in results)
        program = Program("test", inputs, (TENSOR,) * len(inputs), results, orders)
        read = text.read(text.write(program)[0], ())
        given = dict(zip(read.inputs, inputs, strict=True))
        assert in_order(substituted(read.results, given, lambda _: False)) == in_order(results)

    Call.__init__ = make_and_check


def main(first, last):
    faulthandler.enable()
    examples()
    runs = 0
    for seed in range(first, last):
        written, operands = random.Random(seed).choice(examples())
        print(f"\rseed {seed}", end="", flush=True)
        faulthandler.dump_traceback_later(30, exit=True)
        try:
            FUSED(damaged(written, seed), operands, [])
            runs += 1
        except ValueError:
            pass
        except Exception as error:
            print(f": {type(error).__name__}: {error!s:.100}")
    print(f"\n{runs} ran, and the others were refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
