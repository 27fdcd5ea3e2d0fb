"""The host's side of the backward: describe a call's tensors to both kernels, and launch them."""

import collections
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isodelta._delta.call import Call
from isodelta._delta.grads import Grads
from isodelta._delta.hopper import driver, forward, shapes
from isodelta._delta.hopper.backward import places
from isodelta._delta.hopper.backward.gradients import Results, gated_delta_gradients
from isodelta._delta.hopper.backward.progress import Progress
from isodelta._delta.hopper.backward.sweeps import Kept, gated_delta_sweeps
from isodelta._delta.hopper.driver import Pointer
from isodelta._delta.hopper.forward import Form, as_pool, tile_map
from isodelta._delta.hopper.kernel import Turn
from isodelta._delta.hopper.schedule import EARLY, LATE, WHOLE
from isodelta._delta.hopper.states import HANDOVER_FLOATS

PACE = {1: (2.9, 2.95), 2: (1.43, 1.55), 4: (1.1, 1.1)}  # as in `shapes`
_Sweeps = collections.namedtuple("_Sweeps", gated_delta_sweeps.arg_names[:-1])  # type: ignore[misc]
_Gradients = collections.namedtuple("_Gradients", gated_delta_gradients.arg_names)  # type: ignore[misc]


class _Plan(NamedTuple):
    launches: tuple[driver.Launch, ...]
    scratch: int  # bytes
    offsets: tuple[int, ...]  # in it, of all its parts but the handover, which comes first


def backward(call: Call, grads: Grads) -> None:
    if call.sequences:
        _run(forward.aligned(call), grads, both=True)
    else:
        for x in grads[:5]:
            x.zero_()


def rewind(call: Call, d_initial: Tensor) -> None:
    """Only the sweep back, for the initial state's gradient. With `spans`, see `Batch.heads`."""
    if call.sequences:
        call = forward.aligned(call)
        _run(call, Grads(call.q, call.k, call.v, call.g, call.beta, d_initial), both=False)  # writes none of the five


def _run(call: Call, grads: Grads, both: bool) -> None:
    tensors = forward.tensors_of(call)
    plan = _plan(call.q.get_device(), both, forward.forms_of(grads), *forward.describe(call, tensors))
    scratch = call.q.new_empty(plan.scratch, dtype=torch.uint8)
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, scratch, *grads)]
    addresses += [addresses[len(tensors)] + offset for offset in plan.offsets]
    for launch in plan.launches:
        launch(addresses)


@functools.cache
def _gradients_program(variant: driver.Variant, device: int) -> driver.Program:
    return driver.Program(variant, device, {1: places.SIZE.value})


@functools.lru_cache(256)
def _plan(device: int, both: bool, *description: Any) -> _Plan:
    sweeps, gradients = arguments(*description)
    program = forward.program_of(driver.Variant.of(gated_delta_sweeps, sweeps), device, tuple(PACE))
    batch, legs = sweeps.batch, _legs(sweeps, both, program.resident_clusters)
    sweeping = [_launch_of(sweeps, both, leg, shape, i) for leg, chosen in legs for i, shape in enumerate(chosen)]
    launches = [driver.Launch(program, sweeping)]

    tokens = batch.tokens * (batch.sequences if batch.offsets is None else 1) if both else 0
    chunks = sweeps.report.tiles_stride // 2 * batch.bundles if tokens else 0  # of all value heads
    if chunks:
        finishing = _gradients_program(driver.Variant.of(gated_delta_gradients, gradients), device)
        grid = min(program.resident_clusters[1], chunks // sweeps.group), 1, 1
        launches.append(driver.Launch(finishing, [(grid, gradients)]))
    *offsets, scratch = itertools.accumulate(
        (
            4 * HANDOVER_FLOATS.value * max(size * teams for (_, size, teams), _ in sweeping),
            tokens * _others(batch.bundles, sweeps.group) * 128 * 2,  # U
            *[chunks * 128 * 128 * 2] * 2,  # the kept states
            (len(legs) - 1) * 2 * batch.sequences * batch.bundles * 128 * 128 * 4,  # those between the legs
            chunks * 8 * 4,  # the flags
            4,  # the tickets
        )
    )
    return _Plan(tuple(launches), scratch, tuple(offsets))


def _legs(sweeps: Any, both: bool, clusters: dict[int, int]) -> list[tuple[int, list[shapes.Shape]]]:
    """Each with the shapes to launch for it."""
    batch = sweeps.batch
    sizes = (1 + both) * batch.bundles, 1 if batch.heads else sweeps.group, batch.tokens, batch.sequences
    chosen = shapes.candidates(clusters, *sizes, batch.offsets is not None, False, PACE)
    shape, streams = chosen[0], batch.sequences * batch.bundles
    if not (both and shape.blocks > 1 and slows_halfway(batch, shape, clusters[1])):
        return [(WHOLE.value, chosen)]
    leaner = shape._replace(blocks=shape.blocks // 2, teams=2 * streams // shape.team_size)
    return [(EARLY.value, [shape]), (LATE.value, [leaner])]


def slows_halfway(batch: Any, shape: shapes.Shape, processors: int) -> bool:
    """If a few long streams hold the whole GPU in large clusters, smaller ones leave half of it to the gradients."""
    equal = batch.offsets is None or batch.sequences == 1
    return equal and batch.tokens > 16384 and 0.45 < batch.sequences * batch.bundles * shape.blocks / processors < 0.6


def _launch_of(sweeps: Any, both: bool, leg: int, shape: shapes.Shape, follows: int) -> tuple[Any, Any]:
    bundles, teams = sweeps.batch.bundles // shape.team_size, max(shape.teams, 2)
    back = min(teams - teams // 2, bundles * sweeps.batch.sequences) if both else teams
    batch, turn = sweeps.batch._replace(bundles=bundles, leg=leg), Turn(shape.low, shape.high, follows)
    return (shape.blocks, shape.team_size, teams), sweeps._replace(batch=batch, turn=turn, forward_teams=teams - back)


def _others(v_heads: int, group: int) -> int:
    """The value heads whose U needs scratch memory. See `written_at`."""
    return v_heads // group * max(group - 2, 0)


def arguments(results: tuple[Any, ...], forms: tuple[Any, ...], *options: Any) -> tuple[Any, Any]:
    """Those of both kernels. The addresses are the forward's, then the results', and then the scratch's parts."""
    base = forward.arguments(forms, *options)
    k, q, v, d_out = (Form(Pointer(i, form[0]), *form[1:]) for i, form in enumerate(forms[:4]))
    named = [form and Form(Pointer(len(forms) + 1 + i, form[0]), *form[1:]) for i, form in enumerate(results)]
    d_q, d_k, d_v, *_, d_initial = named
    dtypes = *[v.pointer.dtype] * 3, torch.float32, torch.int32, torch.int32
    written, *saved, flags, tickets = (Pointer(len(forms) + 1 + len(results) + i, x) for i, x in enumerate(dtypes))
    others = max(_others(v.shape[2], base.group), 1)  # a map cannot be empty
    u = Form(written, (*v.shape[:2], others, 128), (v.shape[1] * others * 128, others * 128, 128, 1))
    kept = Kept._make((*saved, v.shape[2]))
    report = Progress(flags, tickets, 2 * (v.shape[0] * v.shape[1] // 128 + base.batch.sequences))
    states = base.states._replace(final=None)
    d_states = base.states._replace(initial=base.states.final, final=as_pool(d_initial))

    def maps(rows: int, *tensors: Form) -> list[driver.TensorMap]:
        """A tensor without tokens has no address, and its map needs one."""
        return [tile_map(x if v.shape[1] else x._replace(pointer=written), rows) for x in tensors]

    if base.batch.parts:
        base = base._replace(batch=base.batch._replace(tokens=v.shape[1] * v.shape[2], bundles=1, heads=v.shape[2]))
    last = base.group, base.scale, base.NORMALIZE
    schedule = base.batch._replace(leg=WHOLE.value), states, d_states, kept, report, base.turn, 0
    sweeps = *maps(64, k, q, v, d_out, d_v, d_q, d_k, u), base.gates, *schedule
    pointers = Results(*(x.pointer for x in named[:5]))
    gradients = *maps(128, q, k, d_out, d_v, u, d_q, d_k), base.gates, base.batch, kept, report, pointers
    return _Sweeps._make(sweeps + last), _Gradients._make(gradients + last)
