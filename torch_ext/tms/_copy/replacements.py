"""Finding out whether the modules behind a handle still have the tensors that were shared.

Torch has no hook that sees every way to replace a tensor. So each copy asks the owner, where a
thread searches the modules again. The question has all that the owner needs, so the owner keeps
only weak references.
"""

import functools
import itertools
import json
import os
import secrets
import socket
import socketserver
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from .._base.tensors import Named, Search
from .other_state import held_tensors
from .state import State, view_of

PATIENCE = 10
"""The seconds for which a reader waits for an owner's thread, which needs the GIL."""

_Tree = list[tuple[str, int]]
"""The names and numbers of a module, an optimizer or a pipeline, and then of its parts."""

_holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
"""The modules, optimizers and pipelines that have been shared, by numbers that are never reused."""
_numbers: dict[int, int] = {}
"""The last number that was given to each id."""
_unused_numbers = itertools.count()


class Question(NamedTuple):
    address: str
    text: bytes


def question_about(state: State) -> Question | None:
    """None if the state has only tensors that were given one by one."""
    if not state.holders:
        return None
    holders = [[(name, _number_of(holder)) for name, holder in tree] for tree in state.holders]
    parts = (part for tree in state.holders for part in tree[1:])
    held = itertools.chain.from_iterable(itertools.starmap(held_tensors, parts))
    others = [name for name, tensor in held if id(tensor) in state.weights_of]
    text = json.dumps([holders, others, _views(holders, set(others))])
    return Question(_address_in(os.getpid()), text.encode() + b"\n")


@contextmanager
def asked(question: Question) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for the answer, and raises if a tensor has been replaced."""

    @functools.cache
    def require_no_change() -> None:
        try:
            change = json.loads(answers.readline())
        except (OSError, ValueError):
            raise RuntimeError(
                "tms: nothing was copied, because the owner has not said whether its module still "
                f"has the shared tensors. If it holds the GIL for {PATIENCE} s at a time, share "
                "the module's state_dict() instead"
            ) from None
        if change:
            raise RuntimeError(
                f"tms: nothing was copied, because the owner has {change}; call share_state again"
            )

    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answers:
        line.settimeout(PATIENCE)
        with suppress(OSError):  # It shows as a missing answer.
            line.connect(question.address)
            line.sendall(question.text, socket.MSG_NOSIGNAL)
        yield require_no_change


def _number_of(holder: object) -> int:
    if _holders.get(number := _numbers.get(id(holder), -1)) is not holder:
        number = _numbers[id(holder)] = next(_unused_numbers)
        _holders[number] = holder
    return number


def _roots(tree: _Tree) -> Iterator[tuple[object, str]]:
    """Parts take the place of a holder that has gone, as a temporary wrapper does at once."""
    covered: tuple[str, ...] = ()
    for name, number in tree:
        if not f"{name}.".startswith(covered) and (holder := _holders.get(number)) is not None:
            covered = (f"{name}." if name else "",)
            yield holder, name


def _views(holders: list[_Tree], others: set[str]) -> dict[str, int]:
    """A hash of where each tensor is. It calls no `state_dict`, which could wait for a switch."""

    def other_state(prefix: str, part: torch.nn.Module) -> Named:
        return (entry for entry in held_tensors(prefix, part) if entry[0] in others)

    search = Search(host_counters=True, other_state=other_state if others else lambda *_: ())
    found = (entry for tree in holders for root in _roots(tree) for entry in search(*root))
    return {name: hash(view_of(tensor)) for name, tensor in found}


def _change(holders: list[_Tree], others: list[str], shared: dict[str, int]) -> str:
    """A change has to show in each of three searches, since FSDP2 may swap weights during one."""
    changed = set[str]()
    for _ in range(3):
        views = _views(holders, set(others))
        differing = {name for name, _ in views.items() ^ shared.items()}
        if not (changed := differing & (changed or differing)):
            return ""
    name = next(name for name in shared | views if name in changed)
    verb = "added" if name not in shared else "replaced" if name in views else "removed"
    return f'{verb} "{name}"' + " and changed others" * (len(changed) > 1)


class _Answer(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        peer = self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        with suppress(OSError, json.JSONDecodeError):  # The reader has gone.
            if struct.unpack("iII", peer)[1] in (0, os.geteuid()):
                answer = json.dumps(_change(*json.loads(self.rfile.readline())))
                self.request.sendall(answer.encode() + b"\n", socket.MSG_NOSIGNAL)


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


@functools.cache
def _address_in(process: int) -> str:
    """Starts the process's server. A forked child has none of its parent's threads."""
    server = _Server(address := f"\0tms-{secrets.token_hex(16)}", _Answer)
    threading.Thread(target=server.serve_forever, args=[None], name="tms", daemon=True).start()
    return address
