"""adopt, keep, read_backup, mapped backups and the guard."""

import pytest
import torch

import tms
from machine import MIB, run
from tensors import noise, same, tagged, used, weights


def test_adopt_keeps_views_and_tied_weights(device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).to(device)
    model[1].weight = model[0].weight
    model.register_buffer("table", weights(MIB).to(device))
    row = model[0].weight.detach()[5]
    expected = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}

    tms.adopt(model, "a", backup="host")
    assert tms.stats("a")["live_bytes"] == 64 * 64 * 4 + MIB + 2 * (512 if row.is_cuda else 256)
    assert row.data_ptr() == model[1].weight.data_ptr() + 5 * 64 * 4
    address = row.data_ptr()
    tms.adopt([model, {"again": row}], "a", backup="host")
    tms.pause()
    tms.resume()
    assert (row.data_ptr(), tms.tag_of(row)) == (address, "a")
    assert all(same(tensor, expected[name]) for name, tensor in model.state_dict().items())


def test_adopt_gives_the_old_memory_back():
    tensor = noise(64 * MIB).cuda()
    tms.adopt(tensor, "a")
    assert torch.cuda.memory_reserved() == 64 * MIB


def test_adopt_takes_a_mapped_checkpoint(tmp_path):
    torch.save(source := noise(MIB), tmp_path / "checkpoint")
    loaded = torch.load(tmp_path / "checkpoint", mmap=True)
    tms.adopt(loaded, "a", backup="host")
    assert tms.pause().bytes == MIB
    tms.resume()
    assert same(loaded, source)


def exported():
    tensor = noise(64)
    tensor.numpy()
    return tensor


def paused():
    tensor = tagged(noise(64), "cpu", "other")
    tms.pause()
    return tensor


def shared_by_name():
    torch.multiprocessing.set_sharing_strategy("file_system")
    return noise(64).share_memory_()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (exported, "a NumPy array points at"),
        (paused, "it is paused"),
        (lambda: noise(64).share_memory_(), "shared with a file or another process"),
        (shared_by_name, "shared with a file or another process"),
        (lambda: [tensor := noise(64), torch.from_dlpack(tensor)], "two storages that overlap"),
        (lambda: torch.eye(3).to_sparse(), "cannot adopt a Sparse tensor"),
    ],
)
def test_adopt_moves_nothing_if_it_would_break_something(make, message):
    innocent = noise(64)
    with pytest.raises(ValueError, match=message):
        tms.adopt([innocent, make()], "a")
    assert tms.tag_of(innocent) is None


def test_kept_buffers_survive_and_the_guard_poisons_the_rest(device):
    source = noise(3000)
    parameter, buffer = tagged(noise(3 * MIB), device, backup=None), tagged(source, device)
    tms.keep([buffer, noise(8)])
    with tms.guard():
        assert tms.pause().bytes_copied == 3072
        tms.resume()
    assert same(buffer, source)
    assert parameter.cpu().unique().tolist() == [0xFF]


def test_the_guard_names_the_tag_and_the_process_goes_on(device):
    source = noise(64)
    tensor, other = tagged(source, device, "weights", backup="host"), source.to(device)
    tms.pause()
    with tms.guard():
        uses = [tensor.clone, lambda: torch.cat([other, tensor]), lambda: other[tensor]]
        for use in [*uses, lambda: torch.add(other, other, out=tensor), lambda: str(tensor)]:
            with pytest.raises(RuntimeError, match='tag "weights", which is paused'):
                use()
        assert (tms.tag_of(tensor), tensor.shape) == ("weights", (64,))
        assert same(tms.read_backup(tensor), source)
        tms.resume()
        assert same(tensor, source)


def test_saving_a_paused_tensor_is_refused(device, tmp_path):
    tensor = tagged(noise(64), device)
    tms.pause()
    with pytest.raises(RuntimeError, match='tag "a", which is paused'):
        torch.save({"weight": tensor}, tmp_path / "checkpoint")
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(3)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save([fake, torch.empty(3, device="meta")], tmp_path / "checkpoint")


def test_the_guard_covers_backward(compute):
    with tms.region("activations", device=compute):
        saved = torch.ones(8, device=compute)
    loss = (torch.ones(8, device=compute, requires_grad=True) * saved).sum()
    tms.pause()
    with tms.guard(), pytest.raises(RuntimeError, match='tag "activations"'):
        loss.backward()
    assert torch.ones(3, device=compute).sum().item() == 3


def test_the_variable_guards_every_thread():
    script = """
        import concurrent.futures, torch, tms
        with tms.region(device="cpu"):
            tensor = torch.ones(3)
        tms.pause()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            print(pool.submit(tensor.sum).exception())
        try:
            tensor.sum()
        except RuntimeError as error:
            print(error)
    """
    assert run(script, TMS_GUARD="1").count('tag "default", which is paused') == 2


@pytest.mark.parametrize("backup", ["host", "disk", "mapped"])
def test_a_backup_is_read_as_a_tensor_that_outlives_it(device, backup):
    source = weights(6 * MIB).view(-1, 1024)
    tensor = tagged(source, device, backup=backup)
    view = tensor[7:, 3:9].t()
    with pytest.raises(RuntimeError, match="it is not paused"):
        tms.read_backup(view)
    tms.pause()
    copy = tms.read_backup(view)
    del tensor, view
    tms.resume()
    assert torch.equal(copy, source[7:, 3:9].t())


@pytest.mark.alone
def test_a_mapped_tensor_is_saved_and_changed_while_paused(tmp_path):
    source, update = noise(32 * MIB), noise(MIB)
    tensor = tagged(source, "cuda", backup="mapped")
    before = used("cuda")
    tms.pause()
    assert before - used("cuda") >= 30 * MIB
    with tms.guard():
        torch.save(tensor, tmp_path / "checkpoint")
        tensor[:MIB] = update
    tms.resume()
    assert same(torch.load(tmp_path / "checkpoint", map_location="cpu"), source)
    assert same(tensor, torch.cat([update, source[MIB:]]))


@pytest.mark.gpu
def test_kernels_run_on_a_mapped_tensor():
    tensor = tagged(torch.ones(MIB), "cuda", backup="mapped")
    tms.pause()
    assert tensor.add_(1).sum().item() == 2 * MIB
    tensor.add_(1)
    tms.resume()
    assert tensor.sum().item() == 3 * MIB
