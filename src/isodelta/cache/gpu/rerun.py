"""`extend` on any GPU, by the portable forward.

A sequence's head is its tokens up to the end of the slot's open tile, and its body is the rest. `gather` lays the open
rows and the head out in scratch memory, where the forward runs them again. The body then runs in place, and `scatter`
returns the head's outputs. A sequence that does not commit the whole tile has no body, and neither has a short call.
Both forwards read and write the states where they lie in the slots.
"""

import dataclasses

import torch
import triton
import triton.language as tl

from isodelta._core.launch import Launcher
from isodelta._delta import cursors, gates
from isodelta._delta.call import Call, GateForm
from isodelta._delta.history import Extend
from isodelta._delta.portable import forward, plan, tiles
from isodelta._delta.portable.tiles import TILE
from isodelta.cache import blocks
from isodelta.cache.gpu import requests
from isodelta.cache.gpu.requests import entry, typed

# A sequence's record. `STORED` counts the open rows, or is negative for a request that is not served.
HEAD_SLOT, BODY_SLOT, START, STORED, HEAD, SLOT, TWIN, FIELDS = map(tl.constexpr, range(8))
NO_REQUEST, REFUSED = tl.constexpr(-1), tl.constexpr(-2)


def extend(job: Extend) -> None:
    call, batch, geometry = job.call, job.requests, job.requests.geometry
    (rows, length, heads, key_dim), (v_heads, value_dim), count = call.q.shape, call.v.shape[2:], call.sequences
    if count == 0 or length == 0:
        call.out.zero_()
        return
    q, k, v = map(forward.readable, (call.q, call.k, call.v))
    out = call.out if forward.addressable(call.out) else call.out.new_empty(call.out.shape)
    bodies = call.cu_seqlens is not None or length > TILE.value
    room = geometry.rows + min(length, TILE.value)
    all_q, all_k = (q.new_empty(count, room, heads, key_dim) for _ in range(2))
    all_v, all_out = (q.new_empty(count, room, v_heads, value_dim) for _ in range(2))
    all_gates = q.new_empty((count, room, v_heads, geometry.gate_width), dtype=torch.float32)
    records = q.new_empty((count, FIELDS.value), dtype=torch.int64)
    spans = [records.new_empty(count, 2) for _ in range(2)]
    marks = [records.new_empty(tokens // TILE.value + count) for tokens in (count * room, rows * length)]

    states = blocks.plain_states(blocks.parts(batch.storage, geometry).state, geometry)
    tokens = (all_q, all_k, all_v, *blocks.split_gates(all_gates, geometry), all_out)
    parts = [Call(*tokens, call.scale, call.normalize, GateForm()), dataclasses.replace(call, q=q, k=k, v=v, out=out)]
    launches = []
    for i, part in enumerate(parts[: 1 + bodies]):
        part.initial, part.initial_slots, part.spans = states, records[:, i], spans[i]
        part.checkpoints, part.checkpoint_rows = states, marks[i]
        launches.append(forward.allocated(part, short=i == 0))

    # Nothing is allocated from here on, so running out of memory leaves the slots as they were.
    form = call.gates
    gather(
        (count * heads, 1, 1), records, *spans, *marks, all_q, all_k, all_v, all_gates, room, int(bodies),
        *requests.strided(call.cu_seqlens), length, geometry.stamp + call.normalize, *requests.arguments(batch),
        *(x for rows in (q, k, v) for x in (rows, *forward.row_strides(rows))),
        call.g, *(*call.g.stride(), 0)[:4], call.beta, *call.beta.stride(), *requests.strided(form.A_log),
        form.dt_bias, *(*(() if form.dt_bias is None else form.dt_bias.stride()), 0, 0)[:2],
        forward.as_float(form.lower_bound), forward.as_float(form.beta_scale), geometry,
    )  # fmt: skip
    for launch in launches:
        launch()
    scatter(
        (count * v_heads, 1, 1), records, all_out, room, out, *forward.row_strides(out), int(call.cu_seqlens is None),
        batch.storage, *requests.outer_strides(batch.storage), v_heads, geometry,
    )  # fmt: skip
    if out is not call.out:
        call.out.copy_(out)


ROWS = tl.constexpr(32)  # that move at a time


@triton.jit
def _copy_rows(
    target: tl.tensor, to: tl.tensor, source: tl.tensor, at: tl.tensor, live: tl.tensor, filled: tl.tensor,
    filler: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Rows at the offsets `at` go to the offsets `to`. Unless `filled`, the `live` ones become `filler`."""
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    rows = tl.load(source + (at[:, None] + column), (live & filled)[:, None] & (column < WIDTH), 0.0)
    rows = tl.where(filled, rows, tl.cast(filler, tl.float32).to(rows.dtype))
    tl.store(target + (to[:, None] + column), rows, live[:, None] & (column < WIDTH))


@triton.jit
def rings_of(block: tl.tensor, dtype: tl.constexpr, GEOMETRY: tl.constexpr) -> tl.tuple:
    k, v, kept_gates = block + GEOMETRY.k_at, block + GEOMETRY.v_at, block + GEOMETRY.gates_at
    return typed(k, dtype), typed(v, dtype), typed(kept_gates, tl.float32)


@triton.jit
def lay_out(
    targets: tl.tuple, token: tl.tensor, heads: tl.tensor, head: tl.tensor, rings: tl.tuple, folded: tl.tensor,
    count: tl.tensor, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A block's first `count` open rows go to contiguous q, k, v and gates, from `token` on."""
    K: tl.constexpr = GEOMETRY.key_dim
    V: tl.constexpr = GEOMETRY.value_dim
    WIDTH: tl.constexpr = GEOMETRY.gate_width
    for first in range(0, count, ROWS):
        i = first + tl.arange(0, ROWS)
        ring, to = (folded + i) % GEOMETRY.rows, (token + i) * heads + head
        if targets[0] is not None:  # their outputs are dropped, but their queries must not be left to chance
            _copy_rows(targets[0], to * K, targets[0], to * K, i < count, False, 0, K)
        _copy_rows(targets[1], to * K, rings[0], ring * K, i < count, True, 0, K)
        for member in range(GEOMETRY.group):
            at, place = member * GEOMETRY.rows + ring, to * GEOMETRY.group + member
            _copy_rows(targets[2], place * V, rings[1], at * V, i < count, True, 0, V)
            _copy_rows(targets[3], place * WIDTH, rings[2], at * WIDTH, i < count, True, 0, WIDTH)


@triton.jit
def _take(
    targets: tl.tuple, k_at: tl.tensor, at: tl.tensor, step: tl.tensor, inputs: tl.tuple, form: tl.tuple,
    row: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """The call's tokens become rows of k, v and gates: at `k_at`, and for member m of the group at `at + m * step`."""
    K: tl.constexpr = GEOMETRY.key_dim
    V: tl.constexpr = GEOMETRY.value_dim
    k, v, g, beta = inputs
    a_log, a_log_head, dt_bias, dt_bias_head, dt_bias_key, lower_bound, beta_scale = form
    _copy_rows(targets[0], k_at * K, k[0], tiles.aligned(row * k[1] + token * k[2] + head * k[3], K), live, True, 0, K)
    for member in range(GEOMETRY.group):
        own, to = head * GEOMETRY.group + member, at + member * step
        _copy_rows(targets[1], to * V, v[0], tiles.aligned(row * v[1] + token * v[2] + own * v[3], V), live, True, 0, V)
        kept = targets[2] + to * GEOMETRY.gate_width
        strength = tl.load(beta[0] + row * beta[1] + token * beta[2] + own * beta[3], live, 0.0)
        tl.store(kept + GEOMETRY.decays, gates.strength(strength, beta_scale), live)
        key = tl.arange(0, triton.next_power_of_2(GEOMETRY.decays))[None, :].to(tl.int64)
        wanted = live[:, None] & (key < GEOMETRY.decays)
        rate = None if a_log is None else tl.load(a_log + own * a_log_head)
        bias = (
            None
            if dt_bias is None
            else tl.load(dt_bias + own * dt_bias_head + key * dt_bias_key, key < GEOMETRY.decays)
        )
        decay = tl.load(g[0] + row * g[1] + token[:, None] * g[2] + own * g[3] + key * g[4], wanted, 0.0)
        tl.store(kept[:, None] + key, gates.log_decay(decay, rate, bias, lower_bound, False), wanted)


@triton.jit
def _mark(marks: tl.tensor, origin: tl.tensor, tokens: tl.tensor, kept: tl.tuple) -> None:
    """The checkpoints of a forward that runs `tokens` from position `origin`."""
    for first in range(0, tokens // TILE + 1, 128):
        tile = first + tl.arange(0, 128)
        tl.store(marks + tile, tl.where(tile > 0, _keeper(origin + tile * TILE, kept), -1), tile <= tokens // TILE)


@triton.jit
def _keeper(at: tl.tensor, kept: tl.tuple) -> tl.tensor:
    """The one slot that receives the state at this position, or -1."""
    slot, last_fold, body, target, position = kept
    return tl.where(
        at == last_fold, slot, tl.where((target >= 0) & (at == position), target, tl.where(at == body, slot, -1))
    )


@Launcher
@requests.jit
def gather(
    records: tl.tensor, head_spans: tl.tensor, body_spans: tl.tensor, head_marks: tl.tensor, body_marks: tl.tensor,
    all_q: tl.tensor, all_k: tl.tensor, all_v: tl.tensor, all_gates: tl.tensor, room: tl.int64, bodies: tl.int32,
    cu_seqlens: tl.tensor | None, cu_stride: tl.int64, tokens: tl.int64, stamp: tl.int32,
    storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64, slot_count: tl.int64, heads: tl.int32,
    drafts: tl.int64, slots: tl.tensor, slots_stride: tl.int64, each_drafts: tl.tensor | None, drafts_stride: tl.int64,
    positions: tl.tensor | None, positions_stride: tl.int64, targets: tl.tensor | None, targets_stride: tl.int64,
    q: tl.tensor, q_row: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k: tl.tensor, k_row: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v: tl.tensor, v_row: tl.int64, v_token: tl.int64, v_head: tl.int64,
    g: tl.tensor, g_row: tl.int64, g_token: tl.int64, g_head: tl.int64, g_key: tl.tensor,
    beta: tl.tensor, beta_row: tl.int64, beta_token: tl.int64, beta_head: tl.int64,
    a_log: tl.tensor | None, a_log_head: tl.int64, dt_bias: tl.tensor | None, dt_bias_head: tl.int64,
    dt_bias_key: tl.int64, lower_bound: float | None, beta_scale: float | None, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one key head of one sequence, and does all to its block but to fold the state."""
    K: tl.constexpr = GEOMETRY.key_dim
    GROUP: tl.constexpr = GEOMETRY.group
    n, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    row, start, length = n, n * 0, tokens
    if cu_seqlens is not None:
        sound = plan.count_good(cu_seqlens, cu_stride, n + 1, tokens) > n
        row, start = n * 0, entry(cu_seqlens, cu_stride, n, sound, 0)
        length = entry(cu_seqlens, cu_stride, n + 1, sound, 0) - start

    # The request.
    slot = entry(slots, slots_stride, n, length > 0, -1)
    drafts = entry(each_drafts, drafts_stride, n, length > 0, drafts)
    position = entry(positions, positions_stride, n, length > 0, 0)
    target = entry(targets, targets_stride, n, length > 0, -1)
    block = storage + (slot * slot_stride + head * head_stride) * 16
    before = requests.load_cursor(block, 0, (slot >= 0) & (slot < slot_count))
    refused, after = cursors.admit(
        before, stamp, slot, slot_count, length, drafts, position, target, GEOMETRY.max_drafts
    )
    live, folded, old_end = (slot >= 0) & ~refused, before[2], before[0] + before[1]
    stored, body = old_end - folded, (old_end + (TILE - 1)) & -TILE
    has_body = (bodies != 0) & (body <= after[0])
    taken = tl.where(live, tl.where(has_body, body - old_end, length), tl.where(bodies != 0, 0, length))

    # The plan for the forwards. That of the bodies also fills the rows of requests that are not served.
    if head == 0:
        kept = (slot, after[2], tl.where(has_body, body, -1), target, position)
        rerun, resumed = tl.where(live, stored + taken, 0), tl.where(body > folded, _keeper(body, kept), slot)
        record = (
            tl.where(rerun > 0, slot, -1),
            tl.where(live, tl.where(has_body & (taken < length), resumed, -1), tl.where(slot < 0, -1, slot_count)),
            start,
            tl.where(live, stored, tl.where(slot < 0, NO_REQUEST, REFUSED)),
            taken,
            slot,
            tl.where(live & (position == after[2]), target, -1),
        )
        for field in tl.static_range(FIELDS):
            tl.store(records + n * FIELDS + field, record[field])
        second = tl.arange(0, 2)
        tl.store(head_spans + 2 * n + second, second * rerun)
        tl.store(body_spans + 2 * n + second, tl.where(second == 0, taken, length))
        if live:
            _mark(head_marks + n * room // TILE + n, folded, rerun, kept)
            _mark(body_marks + (row * tokens + start + taken) // TILE + n, body, length - taken, kept)
    if live == 0:
        return

    rings = rings_of(block, k.dtype.element_ty, GEOMETRY)
    lay_out((all_q, all_k, all_v, all_gates), n * room, heads, head, rings, folded, stored, GEOMETRY)

    # The head.
    inputs = (
        (k, k_row, k_token, k_head),
        (v, v_row, v_token, v_head),
        (g, g_row, g_token, g_head, g_key),
        (beta, beta_row, beta_token, beta_head),
    )
    form = (a_log, a_log_head, dt_bias, dt_bias_head, dt_bias_key, lower_bound, beta_scale)
    for begin in range(0, taken, ROWS):
        j = begin + tl.arange(0, ROWS).to(tl.int64)
        token, goal = start + j, (n * room + stored + j) * heads + head
        _copy_rows(
            all_q, goal * K, q, tiles.aligned(row * q_row + token * q_token + head * q_head, K), j < taken, True, 0, K
        )
        _take((all_k, all_v, all_gates), goal, goal * GROUP, 1, inputs, form, row, token, head, j < taken, GEOMETRY)

    # The rows that stay open, and the cursors.
    tl.debug_barrier()  # the thread that overwrites a value need not be the one that read it
    for opening in range(tl.maximum(old_end, after[2]), after[0] + after[1], ROWS):
        p = opening + tl.arange(0, ROWS)
        into, inside = p % GEOMETRY.rows, p < after[0] + after[1]
        _take(rings, into, into, GEOMETRY.rows, inputs, form, row, start + (p - old_end), head, inside, GEOMETRY)
    other = storage + (target * slot_stride + head * head_stride) * 16
    for member in range(GROUP):
        requests.store_cursor(block, member, after, live)
        requests.store_cursor(other, member, requests.snapshot_cursor(position, after), target >= 0)


@Launcher
@requests.jit
def scatter(
    records: tl.tensor, all_out: tl.tensor, room: tl.int64, out: tl.tensor, out_row: tl.int64, out_token: tl.int64,
    out_head: tl.int64, dense: tl.int32, storage: tl.tensor, slot_stride: tl.int64, head_stride: tl.int64,
    v_heads: tl.int32, GEOMETRY: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one value head. A snapshot at the slot's own last fold is its twin, and is copied from it."""
    V: tl.constexpr = GEOMETRY.value_dim
    n, head = (tl.program_id(0) // v_heads).to(tl.int64), tl.program_id(0) % v_heads
    record = records + n * FIELDS
    start, stored, taken = tl.load(record + START), tl.load(record + STORED), tl.load(record + HEAD)
    slot, twin = tl.load(record + SLOT), tl.load(record + TWIN)
    filler = tl.where(stored == REFUSED, float("nan"), 0.0)
    for first in range(0, taken, ROWS):
        i = first + tl.arange(0, ROWS).to(tl.int64)
        to = tiles.aligned(n * dense * out_row + (start + i) * out_token + head * out_head, V)
        _copy_rows(out, to, all_out, ((n * room + stored + i) * v_heads + head) * V, i < taken, stored >= 0, filler, V)
    if twin >= 0:
        storage += head // GEOMETRY.group * head_stride * 16 + head % GEOMETRY.group * GEOMETRY.state_bytes
        storage += GEOMETRY.state_at
        requests.move_bytes(storage + twin * slot_stride * 16, storage + slot * slot_stride * 16, GEOMETRY.state_bytes)
