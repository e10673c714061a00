"""Asking an owner whether its modules still have the shared tensors, and are between two steps.

Torch has no hook that sees every way to replace a tensor. So each copy asks the owner, where a
thread searches the modules again. The request has all that the owner needs, so the owner keeps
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
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import torch

from .._base.fsdp import is_dtensor
from .._base.tensors import Named, Search
from . import steps
from .other_state import held_tensors
from .state import WRAPPING, State, unsaved_buffers, view_of

PATIENCE = 10
"""The seconds for which a reader waits for an owner's thread, which needs the GIL."""

_Tree = list[tuple[str, int]]
"""The names and numbers of a module, an optimizer or a pipeline, and then of its parts."""

_holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
"""The modules, optimizers and pipelines that have been shared, by numbers that are never reused."""
_numbers: dict[int, int] = {}
"""The last number that was given to each id."""
_unused_numbers = itertools.count()


class CheckRequest(NamedTuple):
    address: str
    text: bytes


def check_request_for(state: State) -> CheckRequest | None:
    """None if the state has only tensors that were given one by one."""
    if not state.holders:
        return None
    holders = [[(name, _number_of(holder)) for name, holder in tree] for tree in state.holders]
    parts = (part for tree in state.holders for part in tree[1:])
    held = itertools.chain.from_iterable(itertools.starmap(held_tensors, parts))
    others = [name for name, tensor in held if id(tensor) in state.weights_of]
    names = {WRAPPING.sub("", name) for name in state.tensors}
    tensors = _tensors(holders, set(others), names)
    if counts := {name: steps.count_of(own) for name, own in tensors.items() if _has_peers(own)}:
        steps.count_while_alive(holder for tree in state.holders for _, holder in tree)
    text = json.dumps([holders, others, _views(tensors), counts])
    return CheckRequest(_address_in(os.getpid()), text.encode() + b"\n")


def _has_peers(tensor: Any) -> bool:
    return is_dtensor(tensor) and tensor.device_mesh.size() > 1


@contextmanager
def checking(requests: Iterable[CheckRequest]) -> Iterator[Callable[[], None]]:
    """Gives a function that waits for the owners' answers, and raises if they show an obstacle."""

    def require_no_obstacle() -> None:
        first: dict[str, int] = {}
        for counts in map(_step_counts, answers):
            for name, count in counts.items():
                if first.setdefault(name, count) != count:
                    raise RuntimeError(
                        f'tms: nothing was copied, because some ranks have stepped "{name}" and '
                        "others have not; copy once all have, or else call share_state again"
                    )

    with ExitStack() as stack:
        answers = []
        for request in requests:
            line = stack.enter_context(socket.socket(socket.AF_UNIX))
            answers.append(stack.enter_context(line.makefile("rb")))
            line.settimeout(PATIENCE)
            with suppress(OSError):  # It shows as a missing answer.
                line.connect(request.address)
                line.sendall(request.text, socket.MSG_NOSIGNAL)
        yield functools.cache(require_no_obstacle)


def _step_counts(answer: BinaryIO) -> dict[str, int]:
    """Raises if the owner names an obstacle."""
    counts: dict[str, int] = {}
    try:
        obstacle, counts = json.loads(answer.readline())
    except TimeoutError:
        obstacle = (
            f"has not said within {PATIENCE} s whether its module still has the shared "
            "tensors. If it holds the GIL for so long, share the module's state_dict() instead"
        )
    except (OSError, ValueError):
        obstacle = "has died"
    if obstacle:
        raise RuntimeError(f"tms: nothing was copied, because the owner {obstacle}")
    return counts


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


def _tensors(
    holders: list[_Tree], others: set[str], shared: Container[str]
) -> dict[str, torch.Tensor]:
    """What the holders have now. It calls no `state_dict`, which could wait for a switch.

    A buffer that `state_dict` omits counts only if it was shared, since a pass may add a cache.
    """

    def other_state(prefix: str, part: torch.nn.Module) -> Named:
        return (entry for entry in held_tensors(prefix, part) if entry[0] in others)

    unsaved = set[int]()
    search = Search(
        host_counters=True,
        on_module=lambda part: unsaved.update(unsaved_buffers(part)),
        other_state=other_state if others else lambda *_: (),
    )
    found = (entry for tree in holders for root in _roots(tree) for entry in search(*root))
    named = ((WRAPPING.sub("", name), tensor) for name, tensor in found)
    return {name: own for name, own in named if id(own) not in unsaved or name in shared}


def _views(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    """A hash of where each tensor is."""
    return {name: hash(view_of(tensor)) for name, tensor in tensors.items()}


def _answer(
    holders: list[_Tree], others: list[str], shared: dict[str, int], counts: dict[str, int]
) -> tuple[str, dict[str, int]]:
    """An obstacle, or else by how much the step count of each shard has risen from `counts`."""
    stepped = (hash(view_of(weight)) for weight in steps.being_stepped())
    if not set(shared.values()).isdisjoint(stepped):
        return "is in the middle of an optimizer's step; copy between steps", {}
    # A change has to show in each of three searches, since FSDP2 may swap weights during one.
    changed = set[str]()
    for _ in range(3):
        views = _views(tensors := _tensors(holders, set(others), shared))
        differing = {name for name, _ in views.items() ^ shared.items()}
        if not (changed := differing & (changed or differing)):
            present = counts.keys() & tensors.keys()
            return "", {name: steps.count_of(tensors[name]) - counts[name] for name in present}
    name = next(name for name in shared | views if name in changed)
    verb = "added" if name not in shared else "replaced" if name in views else "removed"
    rest = " and changed others" if len(changed) > 1 else ""
    return f'has {verb} "{name}"{rest}; call share_state again', {}


class _Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        peer = self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] not in (0, os.geteuid()):
            return
        try:
            answer = _answer(*json.loads(self.rfile.readline()))
        except Exception as error:
            answer = f"could not search its module: {error}", {}
        with suppress(OSError):  # The reader has gone.
            self.request.sendall(json.dumps(answer).encode() + b"\n", socket.MSG_NOSIGNAL)


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


@functools.cache
def _address_in(process: int) -> str:
    """Starts the process's server. A forked child has none of its parent's threads."""
    server = _Server(address := f"\0tms-{secrets.token_hex(16)}", _Handler)
    threading.Thread(target=server.serve_forever, args=[None], name="tms", daemon=True).start()
    return address
