"""Describing a model's state to other processes."""

import base64
import io
import pickle
from collections.abc import Hashable
from typing import Any

import torch

from .._access.methods import storage_of
from .._base.fsdp import is_dtensor
from .._base.library import ops, unseen
from .._base.logs import logged
from .._base.rendezvous import Rendezvous
from .._base.tensors import Tensors, parts_of
from .copy import extra_state_of
from .owner_check import check_request_for
from .ranks import Ranks
from .shards import box_of, cuts_of
from .shared_state import Export, ExportedStorage, Placed, SharedState, View
from .state import State, view_of


@logged
def share_state(tensors: Tensors) -> SharedState:
    """A small picklable handle that `copy_state` takes as its source in another process.

    The tensors have to be in tags, and may be resident or paused. The handle copies nothing and
    keeps nothing alive. Each copy gets the contents that the tensors have then, so one handle
    serves every step. If a module, an optimizer or a pipeline has replaced, added or removed a
    tensor since, a copy raises and names that tensor. State that is no tensor, such as a module's
    extra state, is taken now.

    Threads of tms's serve the copies, so this process need do nothing for them. Its switches of
    these tags wait for a copy to end. The reader has to be on the same machine, as the same user.

    If there are DTensors, such as weights under FSDP2, every rank of the mesh has to make the call.
    Each then gets a handle to the shards of all, and a reader needs no process group.

    Raises:
        ValueError: A tensor is in no tag, is offloaded or was discarded.
    """
    state = State.of(tensors, keeps_extra_state_whole=True)
    exports = [Ranks(state.tensors).agree(lambda: _export(state).packed(), verb="share")]
    dtensors = [entry for entry in sorted(state.tensors.items()) if is_dtensor(entry[1])]
    for group in dict.fromkeys(cut.group for entry in dtensors for cut in cuts_of(*entry)):
        lines = Rendezvous(group, None).gather(b" ".join(map(base64.b64encode, exports)).decode())
        exports = list(dict.fromkeys([*exports, *map(base64.b64decode, " ".join(lines).split())]))
    return SharedState(exports)


def _export(state: State) -> Export:
    placed: dict[Hashable, Any] = {}
    entries = {
        name: placed.setdefault(view_of(tensor), _placed(name, tensor))
        if is_dtensor(tensor)
        else tensor
        for name, tensor in state.tensors.items()
    }
    pickler = _Pickler(file := io.BytesIO())
    for name, entry in entries.items():
        try:
            pickler.dump(entry)
        except (ValueError, RuntimeError) as error:
            cause = str(error).removeprefix("tms: ")
            raise ValueError(f'tms: cannot share "{name}": {cause}') from None
    extra = {name: extra_state_of(holder) for name, holder in state.extra_states.items()}
    rest = State(extra_states=extra, fixed=state.fixed, values=state.values)
    names = {id(tensor): name for name, tensor in state.tensors.items()}

    def named(ids: set[int]) -> list[str]:
        return [names[key] for key in ids if key in names]

    weights_of = {names[key]: named(ids) for key, ids in state.weights_of.items()}
    storages, unsaved = list(pickler.storages), named(state.unsaved)
    request = check_request_for(state)
    return Export(storages, list(entries), file.getvalue(), rest, unsaved, weights_of, request)


def _placed(name: str, dtensor: Any) -> Placed | torch.Tensor:
    local: torch.Tensor = dtensor._local_tensor
    if not (cuts := cuts_of(name, dtensor)):
        return local
    mesh = dtensor.device_mesh.mesh.flatten().tolist()
    return Placed(mesh, tuple(dtensor.shape), box_of(dtensor.shape, cuts), local)


class _Pickler(pickle.Pickler):
    """Pickles wrapper subclasses as torch does, and exports the plain tensors within them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.storages: dict[ExportedStorage, int] = {}

    def persistent_id(self, tensor: Any) -> View | None:
        if not isinstance(tensor, torch.Tensor) or parts_of(tensor):
            return None
        storage, number = storage_of(tensor), None
        if storage is None or tensor.is_nested or tensor.is_quantized:
            raise ValueError("it is not a dense tensor")
        shape, stride, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        if tensor.numel():
            device = tensor.get_device()
            ticket, start = unseen(ops._export_storage, storage)
            exported = ExportedStorage(ticket, device, start, storage.nbytes())
            number = self.storages.setdefault(exported, len(self.storages))
        return View(number, tensor.dtype, shape, stride, offset, tensor.is_conj(), tensor.is_neg())
