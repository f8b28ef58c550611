import itertools
from collections import OrderedDict

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import replayhub
from harness import contents, numbered
from replayhub import Field, InvalidRequestError, SchemaError, WaitTimeoutError
from replayhub.integrations import torch as integration
from replayhub.integrations.torch import ReplayDataset

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])

torch.set_num_threads(1)


def load(dataset, workers, method="fork", **options):
    if workers:
        options.update(num_workers=workers, multiprocessing_context=method)
    return DataLoader(dataset, batch_size=None, **options)


def take(loader, count):
    return list(itertools.islice(loader, count))


def test_the_public_names_are_pinned():
    assert integration.__all__ == ["ReplayDataset"]


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (2, "spawn")])
def test_each_worker_has_its_own_draws_and_the_main_process_updates_them(make, workers, method):
    buffer = make("prioritized", capacity=1000)
    ids = buffer.extend(numbered(0, 1000))
    buffer.sample(1)  # So that forked workers inherit a connection.
    dataset = ReplayDataset(buffer, 16, beta=replayhub.linear(0.4, 1, 10))
    batches = take(load(dataset, workers, method), 8)
    assert len({tuple(sorted(batch.ids)) for batch in batches}) == 8
    for batch in batches:
        assert (batch["x"].dtype, batch.weights.dtype) == (torch.int64, torch.float32)
        assert batch.ids.tolist() == ids[batch["x"].numpy()].tolist()
        assert buffer.update_priorities(batch.ids, batch["x"] + 0.5).applied
    assert buffer.get(batch.ids).priorities.tolist() == (batch["x"] + 0.5).tolist()


def test_every_kind_of_field_leaves_a_worker_intact_and_rows_take_no_descriptors(make):
    schema = {
        "x": Field("int64"),
        "nested": (Field("bfloat16"), Field("uint8", (2000,))),
        "tokens": Field("int32", (None,)),
        "text": Field("str"),
    }
    buffer = make(schema=schema)
    for x in range(3):
        pixels = np.full(2000, x, np.uint8)
        buffer.add({"x": x, "nested": (x / 2, pixels), "tokens": [7] * x, "text": "é" * x})
    loader = iter(load(ReplayDataset(buffer, 300), 1))
    before = psutil.Process().num_fds()
    batch = next(loader)
    assert psutil.Process().num_fds() - before < 20
    x, (half, pixels) = batch["x"], batch["nested"]
    assert (half.dtype, half.tolist()) == (torch.bfloat16, (x / 2).tolist())
    assert (pixels == x[:, None]).all()
    assert (pixels.is_shared(), x.is_shared()) == (True, False)
    assert batch["text"] == ["é" * n for n in x.tolist()]
    tokens, mask = batch.padded("tokens")
    assert (tokens.dtype, mask.sum(1).tolist()) == (torch.int32, x.tolist())


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_beta_schedule_counts_all_workers_and_goes_on_across_epochs(make, workers, persistent):
    buffer = make("prioritized")
    buffer.extend(numbered(0, 2))
    dataset = ReplayDataset(buffer, 1, beta=replayhub.linear(0, 1, 1000), normalize="none")
    loader = load(dataset, workers, persistent_workers=persistent)
    buffer.update_priorities(buffer.ids(), [1, 3])

    def steps():
        # The weight is (size * probability) ** -beta.
        betas = (-b.weights.log() / (2 * b.probabilities).log() for b in take(loader, 20))
        return [round(1000 * beta.item()) for beta in betas]

    first, second = steps(), steps()
    # The loader holds up to two batches of each worker, and an iterator of ours as many.
    ahead = 2 * max(workers, 1)
    assert all(abs(step - n) <= ahead for n, step in enumerate(first))
    assert all(20 + n - ahead <= step <= 20 + n + 2 * ahead for n, step in enumerate(second))
    if not workers:
        assert first == list(range(20))


def test_a_queue_loses_nothing_without_workers_and_refuses_them_unless_told(make):
    queue = make("queue")
    queue.extend(numbered(0, 100))
    assert [b["x"].tolist() for b in take(load(ReplayDataset(queue, 2), 0), 2)] == [[0, 1], [2, 3]]
    refused = iter(load(ReplayDataset(queue, 2), 1))
    with pytest.raises(InvalidRequestError, match="use num_workers=0"):
        next(refused)
    refused._shutdown_workers()  # Left to the garbage collector, this takes five seconds.
    assert contents(queue) == list(range(4, 100))
    assert take(load(ReplayDataset(queue, 2, prefetch=1), 1), 1)[0]["x"].tolist() == [4, 5]


def test_a_loader_goes_on_after_a_timeout(make):
    buffer = make()
    loader = iter(load(ReplayDataset(buffer, 2, timeout=0, prefetch=0), 0))
    with pytest.raises(WaitTimeoutError):
        next(loader)
    buffer.add({"x": 5})
    assert next(loader)["x"].tolist() == [5, 5]


def test_mistakes_are_named_at_once(make):
    buffer = make()
    buffer.add({"x": 5})
    with pytest.raises(InvalidRequestError, match="did you mean 'n_step'"):
        ReplayDataset(buffer, 2, n_steps=3)
    with pytest.raises(InvalidRequestError, match=r"DataLoader\(dataset, batch_size=None\)"):
        take(DataLoader(ReplayDataset(buffer, 2)), 1)


@devices
def test_writers_take_tensors_as_networks_leave_them(make, device):
    grid = torch.arange(6.0, device=device, requires_grad=True).reshape(2, 3)
    item = {
        "turned": grid.T,
        "half": grid.bfloat16()[:, 1],
        "number": grid.sum(),
        "spread": grid[0, 1].expand(2),
        "listed": [grid[0], grid[1]],
        "flag": grid[0, 1] > 0,
    }
    buffer = make("prioritized")
    buffer.add(item, priority=grid.sum())
    with buffer.writer() as writer:
        writer.add(item, priority=grid.sum())
    batch = buffer.get(buffer.ids())
    assert batch.priorities.tolist() == [15, 15]
    for row in range(2):
        assert {name: column[row].tolist() for name, column in batch.items()} == {
            "turned": [[0, 3], [1, 4], [2, 5]],
            "half": [1, 4],
            "number": 15,
            "spread": [1, 1],
            "listed": [[0, 1, 2], [3, 4, 5]],
            "flag": True,
        }


def test_a_sparse_tensor_is_refused_by_name(make):
    with pytest.raises(SchemaError, match="field 'obs' is not an array of numbers"):
        make().add({"obs": torch.ones(2).to_sparse()})


@needs_cuda
def test_a_batch_on_its_way_to_the_gpu_is_safe_from_later_writes(make):
    buffer = make()
    ids = buffer.extend({"x": np.ones((64, 1 << 16), np.float32)})
    batch = buffer.get(ids)
    torch.cuda._sleep(10**8)  # Keeps the copies waiting in the stream.
    moved = batch.torch("cuda")
    batch["x"][:] = 2
    later = batch.torch("cuda")
    assert (moved["x"].unique().tolist(), later["x"].unique().tolist()) == ([1], [2])
    assert moved.weights.is_cuda
    assert moved.torch("cpu")["x"].unique().tolist() == [1]


@needs_cuda
def test_a_loader_pins_batches(make):
    buffer = make()
    buffer.add({"x": 5})
    (batch,) = take(load(ReplayDataset(buffer, 2), 0, pin_memory=True), 1)
    assert (batch["x"].is_pinned(), batch.weights.is_pinned()) == (True, True)
    assert batch.torch("cuda")["x"].tolist() == [5, 5]


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="has a GPU"
)
def test_without_a_gpu_torch_says_what_is_missing(make):
    buffer = make()
    batch = buffer.get([buffer.add({"x": 5})])
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        batch.torch("cuda")
    # The loader's own function, which passes over an object that it cannot pin.
    with pytest.raises(RuntimeError, match=r"accelerator|NVIDIA|pin_memory"):
        pin_memory(batch)


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(4, 3), nn.Linear(3, 4)
        self.head.weight = self.embed.weight
        self.norm = nn.BatchNorm1d(3)
        self.norm.num_batches_tracked += 2**53 + seed
        self.conv = nn.Conv2d(2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        self.scale = nn.Parameter(torch.randn(()).bfloat16())
        self.register_buffer("nothing", torch.zeros(0, 3))
        self.register_buffer("mask", torch.rand(9) > 0.5)
        self.notes = {"seed": seed, "name": f"network {seed}"}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@devices
def test_a_state_dict_loads_as_it_is(client, device):
    trained, fresh = Network(1).to(device), Network(2)
    client.publish("network", trained.state_dict())
    fetched = client.fetch("network").value
    assert list(fetched) == list(trained.state_dict())
    fresh.load_state_dict(fetched)
    assert fresh.head.weight is fresh.embed.weight
    assert fresh.notes == {"seed": 1, "name": "network 1"}
    ours, theirs = fresh.state_dict(), trained.cpu().state_dict()
    del ours["_extra_state"], theirs["_extra_state"], fetched["_extra_state"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(fetched, theirs, rtol=0, atol=0)


class Versioned(nn.Linear):
    """Like torch's quantization observers, it converts a state that names no version."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "bias"] = -state[prefix + "bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_modules_learn_their_versions_from_nested_state_dicts(client):
    trained, fresh = (nn.Sequential(Versioned(2, 2)) for _ in range(2))
    client.publish("all", {"critics": (trained.state_dict(), nn.ReLU().state_dict()), "step": 3})
    value = client.fetch("all").value
    fresh.load_state_dict(value["critics"][0])
    assert torch.equal(fresh[0].bias, trained[0].bias)
    assert (value["critics"][1], value["step"]) == ({}, 3)


def test_metadata_that_cannot_travel_is_refused(client):
    state = OrderedDict(w=torch.ones(1))
    state._metadata = {"": {"made": object()}}
    with pytest.raises(SchemaError, match=r"_metadata of field 'net' .* dict\(state_dict\)"):
        client.publish("odd", {"net": state})


def test_an_optimizer_goes_on_from_its_fetched_state(client):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], lr=0.25)
    weight.sum().backward()
    optimizer.step()
    network = nn.BatchNorm1d(2)
    client.publish("training", {"adam": optimizer.state_dict(), "net": network.state_dict()})
    value = client.fetch("training").value
    assert repr(value["adam"]) == repr(optimizer.state_dict())
    assert value["net"]._metadata == network.state_dict()._metadata
    twin = nn.Parameter(weight.detach().clone())
    resumed = torch.optim.Adam([twin])
    resumed.load_state_dict(value["adam"])
    weight.grad = twin.grad = torch.tensor([3.0, -1.0])
    optimizer.step(), resumed.step()
    assert torch.equal(twin, weight)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_gives_whole_filled_groups_with_their_json(make, workers):
    schema = {"key": Field("int64"), "chat": Field("json"), "reward": Field("float32", late=True)}
    buffer = make(group_by="key", group_size=2, schema=schema)
    chats = [{"dtype": [1, 2], "a": None}, [[1.5], []]]
    buffer.extend({"key": [0, 0], "chat": chats, "reward": [1, 2]})
    buffer.extend({"key": [1, 1], "chat": chats})
    for batch in take(load(ReplayDataset(buffer, 3), workers), 2):
        assert batch["chat"] == chats * 3
        assert torch.equal(batch["reward"], torch.tensor([1.0, 2.0] * 3))
        assert not batch.missing["reward"].any()
