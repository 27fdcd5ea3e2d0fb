"""Training under DDP and FSDP2, in two processes. On a GPU they share it."""

import datetime
import os

import torch
import torch.distributed as dist
import torch.multiprocessing
from compare import relative_error
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import isodelta


class Layer(torch.nn.Module):
    """Its q, k, v and logits are views of one projection, and the gates and the initial state are parameters."""

    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(16, 4 * 128 + 8)
        self.A_log, self.dt_bias = (torch.nn.Parameter(torch.randn(2) - 2) for _ in range(2))
        self.state = torch.nn.Parameter(torch.randn(2, 128, 128))

    def forward(self, x):
        q, k, v, g, beta, _ = self.projection(x).bfloat16().split([128, 128, 256, 2, 2, 4], 2)
        tokens = *(t.unflatten(2, (-1, 128)) for t in (q, k, v)), g, beta
        gates = isodelta.Gates(self.A_log, self.dt_bias)
        o, _ = isodelta.gated_delta_rule(*tokens, gates=gates, initial_state=self.state.expand(len(x), -1, -1, -1))
        return o.float().square().mean()


def train(rank, store, device):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), 2, rank)

    def fresh():
        torch.manual_seed(0)
        return Layer().to(device)

    whole, replicated, sharded = fresh(), fresh(), fresh()
    ddp = torch.nn.parallel.DistributedDataParallel(replicated)
    fully_shard(sharded, mesh=DeviceMesh.from_group(dist.group.WORLD, device.type), reshard_after_forward=True)
    for _ in range(3):  # from the third call on a GPU replays a plan, and FSDP2 has freed the parameters in between
        x = torch.randn(2, 1, 70, 16).to(device)
        ((whole(x[0]) + whole(x[1])) / 2).backward()
        ddp(x[rank]).backward()
        sharded(x[rank]).backward()
    for expected, a, b in zip(whole.parameters(), replicated.parameters(), sharded.parameters(), strict=True):
        assert relative_error(a.grad, expected.grad) < 1e-5
        assert relative_error(b.grad.to_local(), expected.grad.chunk(2)[rank]) < 1e-5
    dist.destroy_process_group()


def test_gradients_are_those_of_one_process(device, tmp_path):
    torch.multiprocessing.spawn(train, (tmp_path / "store", device), 2)
