"""Four processes in one gloo group on the loopback interface, and the work that tests send them."""

import datetime
import multiprocessing
import os
import types
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
import train_sharded

import isodelta
from isodelta import distributed
from isodelta.compat import fla, flash_qla

MEMBERS = {1: [0], 2: [1, 3], 3: [0, 1, 2], 4: [0, 1, 2, 3]}
SMALL = "--steps 6 --tokens 150 --width 32 --head-dim 8 --device cpu"
_groups = {}


class Ranks:
    def __init__(self, store):
        start = multiprocessing.get_context("forkserver")
        start.set_forkserver_preload(["isodelta", "torch._inductor.config"])
        self.workers = [ProcessPoolExecutor(1, start) for _ in range(4)]
        for joined in [worker.submit(_join, rank, store) for rank, worker in enumerate(self.workers)]:
            joined.result(300)

    def run(self, size, function, *arguments, **options):
        """Each rank's `function(group, ...)`, in a group of `size`."""
        jobs = [self.workers[rank].submit(_call, size, function, arguments, options) for rank in MEMBERS[size]]
        return [job.result(600) for job in jobs]

    def close(self):
        for worker in self.workers:
            worker.shutdown(cancel_futures=True)


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # poisons new memory
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4, timeout=patience)
    _groups.update({size: dist.new_group(members, timeout=patience) for size, members in MEMBERS.items()})


def _call(size, function, arguments, options):
    return function(_groups[size], *arguments, **options)


def differentiate(module, name, device, tokens, others, gradients, **options):
    """A call's results, then the gradients of `tokens` and `others`: A_log and dt_bias or a filter, and the state."""
    inputs = [None if x is None else x.detach().to(device).requires_grad_() for x in (*tokens, *others)]
    *tokens, first, second, state = inputs
    if name == "causal_conv1d":
        tokens += [first, second]
    elif first is not None:
        options["gates"] = isodelta.Gates(first, second)
    results = getattr(module, name)(*tokens, initial_state=state, output_final_state=True, **options)
    leaves = [x for x in inputs if x is not None]
    found = torch.autograd.grad(results, leaves, [x.to(y) for x, y in zip(gradients, results, strict=True)])
    return [x.detach().cpu() for x in (*results, *found)]


def sharded(group, sharding, name, device, tokens, others, gradients, **options):
    """The places of this rank's tokens, and what `differentiate` gives on them."""
    context = distributed.Context(group=group, **sharding)
    tokens, gradients = [context.shard(x) for x in tokens], (context.shard(gradients[0]), gradients[1])
    found = differentiate(distributed, name, device, tokens, others, gradients, context=context, **options)
    return context.shard(torch.arange(context.tokens), 0), found


def on_nccl(group, *arguments):
    """NCCL takes one rank for each GPU, so the first rank alone runs `sharded`."""
    if "nccl" not in _groups:
        _groups["nccl"] = dist.new_group([0], backend="nccl")
    return sharded(_groups["nccl"], *arguments) if dist.get_rank(group) == 0 else None


def peer_context(group, context):
    """What the peer's `build_cp_context` gives for the same sharding."""
    pieces = context.pieces[context.rank]
    offsets = torch.tensor(distributed.context.bounds(pieces), dtype=torch.int32)
    begins = [span.start in context.offsets for span in context.spans[context.rank]]
    peer = types.SimpleNamespace(group=group, cu_seqlens=offsets, cu_seqlens_cpu=offsets, is_first_rank=begins[0])
    if len(begins) == 2:
        peer.layout, peer.is_first_by_part = "zigzag", begins
    elif len(begins) > 2:
        peer.is_zigzag, peer.num_docs = True, context.sequences
    return peer


def through_adapter(group, sharding, name, tokens, d_out):
    context = distributed.Context(group=group, **sharding)
    library, function = name.split(".")
    function, peer = getattr({"fla": fla, "flash_qla": flash_qla}[library], function), peer_context(group, context)
    found = []
    for cp_context in (peer, peer, context):
        leaves = [context.shard(x).requires_grad_() for x in tokens]
        o, state = function(*leaves, use_qk_l2norm_in_kernel=True, cp_context=cp_context)
        assert state is None
        found.append([o.detach(), *torch.autograd.grad(o, leaves, context.shard(d_out))])
    assert all(torch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other, strict=True))
    return context.shard(torch.arange(context.tokens), 0), found[0]


def in_two_passes(group, sharding, tokens, state, d_out):
    context = distributed.Context(group=group, **sharding)
    q, k, v, g, beta, d_out = map(context.shard, (*tokens, d_out))
    options = {"initial_state": state, "cp_context": peer_context(group, context)}
    sums, inverses, o, *_ = flash_qla.chunk_gated_delta_rule_fwd(q, k, v, g, beta, **options)
    *rows, d_beta, d_g, d_state = flash_qla.chunk_gated_delta_rule_bwd(q, k, v, sums, beta, inverses, d_out, **options)
    return context.shard(torch.arange(context.tokens), 0), [o, *rows, d_g, d_beta, d_state]


def disagree(group, by, fault):
    """The last rank makes a different call. Returns the error, after a good call has shown that the group lives."""
    odd = dist.get_rank(group) == dist.get_world_size(group) - 1

    def call(fault):
        context = distributed.Context([0, 3 + (fault == "offsets"), 20], group, by=by)
        tokens = context.sizes[context.rank] + (fault == "tokens")
        x = torch.randn(1, tokens, 4 + (fault == "heads"), 8, requires_grad=fault == "gradient")
        x = x.half() if fault == "dtype" else x
        gate = torch.rand(x.shape[:3])
        if fault == "function":
            return distributed.causal_conv1d(gate, torch.ones(4, 4), context=context)
        scale = 2.0 if fault == "scale" else None
        return distributed.gated_delta_rule(
            x, x, x, gate if fault == "gate" else -gate, gate, context=context, scale=scale
        )

    message = None
    try:
        call(fault if odd else None)
    except ValueError as error:
        message = str(error)
    call(None)
    return message


def in_a_model(group, by, tokens):
    """Gradients when a block is run as it is, compiled, and checkpointed, each after a run in inference mode."""
    context = distributed.Context([0, tokens[0].shape[1]], group, by=by, layout="zigzag")
    q, k, v, g, beta = (context.shard(x) for x in tokens)
    weight = torch.linspace(-1, 1, 4).expand(v[0, 0].numel(), 4)

    def block(x):
        y, _ = distributed.causal_conv1d(x.flatten(2), weight, context=context, activation="silu")
        return distributed.gated_delta_rule(q, k, y.view_as(x), g, beta, context=context)[0].mul_(2).square()

    with torch.inference_mode():
        block(v)
    v.requires_grad_()
    forms = (
        block,
        torch.compile(block, backend="eager"),
        lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False),
    )
    return [torch.autograd.grad(form(v).sum(), v)[0] for form in forms]


def padded_layer(group, sharding, layer, x):
    context = distributed.Context(group=group, **sharding)
    y = layer(context.shard(x), context=context)
    return context.shard(torch.arange(context.tokens), 0), torch.autograd.grad(y.square().sum(), [*layer.parameters()])


def example(group, by):
    return list(train_sharded.train(group, train_sharded.parse(f"--by {by} {SMALL}".split())))
