"""The kernel that follows the sweeps, as `progress` allows. Its blocks take the chunks of all key heads by ticket.

Two warpgroups do the arithmetic of `chunk`. The third one's warps move data, and the last one finishes dg and dbeta,
a token to a thread. Shared memory holds one value head, so each buffer is refilled as soon as its stage is over.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.gates import GATE_FLOOR
from isodelta._delta.hopper import copies, prepare, ptx
from isodelta._delta.hopper.backward import chunk, places, progress
from isodelta._delta.hopper.backward.places import (
    BLOCKS_FREE,
    BLOCKS_MADE,
    CHUNK,
    HAS_GATES,
    HAS_STATES,
    STATES_FREE,
    at,
)
from isodelta._delta.hopper.backward.products import HALF
from isodelta._delta.hopper.backward.progress import Progress
from isodelta._delta.hopper.backward.stages import BETA_FLOOR, floored
from isodelta._delta.hopper.backward.sweeps import Kept, kept_offset, written_at
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import BLOCK
from isodelta._delta.hopper.schedule import Batch, Tile, index, measure_line, offset

_Q, _K, _D_OUT, _D_V, _U, _D_Q, _D_K = map(gl.constexpr, range(7))  # tensor maps; the first five lie as in `places`


class Results(NamedTuple):
    """Contiguous."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any


class Work(NamedTuple):
    batch: Batch
    sound: Any
    heads: Any
    group: Any
    report: Progress


class Chunk(NamedTuple):
    tile: Tile  # of up to 128 rows, with the key head
    first: Any  # its sequence's first token, counted through the whole batch
    sequence: Any
    number: Any  # in its sequence


@gluon.jit
def _ticket(turn: gl.tensor, work: Work, DRAWS: gl.constexpr) -> gl.tensor:
    if DRAWS:
        ticket = ptx.draw_ticket(work.report.tickets)
        places.post_ticket(turn, ticket)
        return ticket
    else:
        return places.read_ticket(turn)


@gluon.jit
def _each_chunk(work: Work, visit: gl.constexpr, arguments: gl.tuple, DRAWS: gl.constexpr = False) -> None:
    """Call `visit(turn, chunk, work, *arguments)` for this block's chunks. One warp DRAWS the tickets for all."""
    batch, turn, before = work.batch, gl.to_tensor(0), 0
    ticket = _ticket(turn, work, DRAWS)
    for sequence in range(work.sound):
        first, last = offset(batch, work.sound, sequence), offset(batch, work.sound, sequence + 1)
        chunks = (last - first + 127) >> 7
        batch_row = sequence if batch.offsets is None else 0
        while ticket < (before + chunks) * work.heads:
            rank = ticket // work.heads
            number, head = progress.outwards(rank - before, chunks), ticket - rank * work.heads
            start = first + 128 * number
            tile = Tile(batch_row, head, start - batch_row * batch.tokens, gl.minimum(last - start, 128), False)
            visit(turn, Chunk(tile, first, sequence, number), work, *arguments)
            turn += 1
            ticket = _ticket(turn, work, DRAWS)
        before += chunks


@gluon.jit
def _count_tickets(work: Work) -> gl.tensor:
    chunks = 0
    for base in range(0, work.sound, 32):
        sequence = gl.minimum(base + ptx.lane(), work.sound)
        length = offset(work.batch, work.sound, sequence + 1) - offset(work.batch, work.sound, sequence)
        chunks += ptx.across_lanes("add", gl.where(sequence < work.sound, (length + 127) >> 7, 0))
    return ptx.uniform(chunks * work.heads)


@gluon.jit
def _value_tile(tile: Tile, work: Work, member: gl.tensor) -> Tile:
    return Tile(tile.batch_row, tile.head * work.group + member, tile.start, tile.rows, False)


@gluon.jit
def _run_arithmetic(work: Work, own: gl.tensor, scale: gl.tensor, dtype: gl.constexpr, NORMALIZE: gl.constexpr) -> None:
    step, turn, tickets = 0, gl.to_tensor(0), _count_tickets(work)
    while places.read_ticket(turn) < tickets:
        d_q, d_k = gl.zeros([64, 128], gl.float32, BLOCK), gl.zeros([64, 128], gl.float32, BLOCK)
        for member in range(work.group):
            places.wait(HAS_GATES, step)
            places.wait(HAS_STATES, step)
            places.wait(places.HAS_U, step)
            fresh = member == 0
            d_k, to_state = chunk.write_state(d_k, ptx.anew(own), turn, fresh, dtype, NORMALIZE)
            places.wait(places.HAS_D_OUT, step)
            d_q, from_state = chunk.read_state(d_q, None, 0, ptx.anew(own), scale, turn, fresh, dtype, NORMALIZE)
            places.wait(places.HAS_D_V, step)
            d_k, from_state = chunk.read_state(d_k, from_state, 1, ptx.anew(own), -1.0, turn, fresh, dtype, NORMALIZE)
            places.wait(STATES_FREE, step)
            shares = chunk.make_blocks(ptx.anew(own), scale, to_state, from_state, dtype)
            places.arrive(BLOCKS_MADE)
            places.wait(BLOCKS_MADE, step)
            d_q, d_k = chunk.apply_blocks(d_q, d_k, ptx.anew(own), scale, shares, dtype)
            places.arrive(BLOCKS_FREE)
            step += 1
        last = ptx.anew(own)
        queries = chunk.load_tile(0, last, dtype)
        places.wait(BLOCKS_FREE, step - 1)
        chunk.project(d_q, queries, 0, last, places.QUERIES, NORMALIZE)
        places.arrive(places.D_Q_MADE)
        keys = chunk.load_tile(1, last, dtype)
        places.release(places.K_FREE)
        chunk.project(d_k, keys, 1, last, places.D_V, NORMALIZE)
        places.arrive(places.D_K_MADE)
        turn += 1


@gluon.jit
def _map(name: gl.constexpr) -> gl.tensor:
    return copies.tensor_map(name, "gated_delta_gradients")


@gluon.jit
def _place(tile: Tile, half: gl.constexpr) -> gl.tuple:
    return gl.to_tensor(64 * half), 128 - tile.rows, tile.start + tile.rows, tile.head, gl.to_tensor(tile.batch_row)


@gluon.jit
def _load(name: gl.constexpr, tile: Tile, source: gl.tensor | None = None) -> None:
    tensor_map = _map(name) if source is None else source
    ptx.expect(places.barrier(name), CHUNK)
    for half in gl.static_range(2):
        ptx.load_box(at(name * CHUNK + half * HALF), tensor_map, _place(tile, half), places.barrier(name), 0)


@gluon.jit
def _store_results(turn: gl.tensor, item: Chunk, work: Work) -> None:
    for side in gl.static_range(2):
        places.wait(places.D_Q_MADE + side, turn)
        for half in gl.static_range(2):
            ptx.store_box(at(side * places.D_V + half * HALF), _map(_D_Q + side), _place(item.tile, half))
        ptx.await_stores()
        places.arrive(places.D_Q_STORED + side)


@gluon.jit
def _feed(turn: gl.tensor, item: Chunk, work: Work, kept: Kept) -> None:
    """In the order in which the buffers come free."""
    for member in range(work.group):
        step, tile = turn * work.group + member, _value_tile(item.tile, work, member)
        number = progress.first_chunk(item.first, item.sequence) + item.number
        progress.await_chunk(work.report, number, tile.head, tile.rows)
        place = kept_offset(kept, item.first, item.sequence, item.number, tile.head)
        arrived = places.barrier(HAS_STATES)
        places.wait(STATES_FREE, step - 1)
        ptx.expect(arrived, 2 * CHUNK)
        ptx.load_bytes(at(places.D_STATE), kept.d_states + place, CHUNK, arrived)
        ptx.load_bytes(at(places.STATE), kept.states + place, CHUNK, arrived)
        places.wait(BLOCKS_MADE, step - 1)
        source, head = written_at(tile.head, work.group, _map(_D_Q), _map(_D_K), _map(_U))
        _load(_U, Tile(tile.batch_row, head, *tile[2:]), source)
        places.wait(BLOCKS_FREE, step - 1)
        _load(_D_OUT, tile)
        if member == 0:
            places.wait(places.K_FREE, turn - 1)
            _load(_K, item.tile)
            places.wait(places.D_Q_STORED, turn - 1)
            _load(_Q, item.tile)
            places.wait(places.D_K_STORED, turn - 1)
        _load(_D_V, tile)


@gluon.jit
def _gates_of(gates: Gates, tile: Tile, row: gl.tensor) -> gl.tuple:
    a_log = None if gates.a_log is None else index(gates.a_log, tile.head)
    dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, tile.head)
    return copies.apply_gates(gates, copies.load_gates(gates, tile, row), a_log, dt_bias)


@gluon.jit
def _feed_gates(turn: gl.tensor, item: Chunk, work: Work, gates: Gates, own: gl.tensor) -> None:
    """A warp for each tile."""
    for member in range(work.group):
        tile, row = _value_tile(item.tile, work, member), 64 * own + 2 * ptx.lane()
        even, odd = _gates_of(gates, tile, row), _gates_of(gates, tile, row + 1)
        places.wait(BLOCKS_MADE, turn * work.group + member - 1)
        prepare.store_gates(at(places.GATES) + 512 * own, even, odd)
        places.arrive(HAS_GATES)


@gluon.constexpr_function
def _products_loop(dtype: gl.dtype) -> str:
    """It stays rolled, for a warp with few registers."""
    if dtype == gl.bfloat16:
        halves = "shl.b32 {0}, {1}, 16;", "and.b32 {0}, {1}, 0xffff0000;"
    else:
        halves = "mov.b32 {{h, _}}, {1}; cvt.f32.f16 {0}, h;", "mov.b32 {{_, h}}, {1}; cvt.f32.f16 {0}, h;"
    pairs = "".join(
        half.format("x", f"a{i}") + half.format("y", f"b{i}") + "fma.rn.f32 $0, x, y, $0;"
        for i in range(4)
        for half in halves
    )
    return f"""{{ .reg .b32 a<4>, b<4>, x, y, at, end; .reg .b16 h; .reg .pred p;
        mov.b32 $0, 0; mov.b32 at, $1; add.u32 end, at, $2;
        again: .pragma "nounroll";
        ld.shared.v4.b32 {{a0, a1, a2, a3}}, [at]; ld.shared.v4.b32 {{b0, b1, b2, b3}}, [at + $2]; {pairs}
        add.u32 at, at, 2048; setp.lt.u32 p, at, end; @p bra again; }}"""


@gluon.jit
def _states_product(token: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """This thread's share of the sum of S * dS."""
    operands = at(places.STATE) + 16 * token, CHUNK
    return gl.inline_asm_elementwise(_products_loop(dtype), "=&f,r,n", operands, gl.float32, False, 1)


@gluon.jit
def _collect(token: gl.tensor) -> gl.tuple:
    """What the token sends to later ones less what it gets from earlier ones; what it gets from the state; dV . U."""
    sums = at(places.D_OUT + places.SUMS) + 4 * token
    rows, net = sums + 128 * (token & 48), 0.0
    for side in gl.static_range(2):
        for warp in gl.static_range(4):
            net += ptx.load_shared(sums + side * CHUNK + 2048 * warp + places.COLUMN_SUMS)
        net -= ptx.load_shared(rows + side * CHUNK + places.ROW_SUMS)
    from_state = ptx.load_shared(rows + places.FROM_STATE + (token >> 6) * (CHUNK - 256))
    return net, from_state, ptx.load_shared(rows + CHUNK + places.OWN)


@gluon.jit
def _finish_gates(turn: gl.tensor, item: Chunk, work: Work, gates: Gates, results: Results) -> None:
    """Gate t scales whatever passes from before t to t or later, the state that passes the whole chunk included."""
    dtype: gl.constexpr = results.v.dtype.element_ty
    for member in range(work.group):
        step, tile, token = turn * work.group + member, _value_tile(item.tile, work, member), ptx.thread_here() & 127
        g, beta = _gates_of(gates, tile, token)
        places.wait(HAS_STATES, step)
        through = _states_product(token, dtype)
        places.arrive(STATES_FREE)
        places.wait(places.SUMS_MADE, step)
        net, later, own = _collect(token)
        places.release(BLOCKS_FREE)

        total = g
        for level in gl.static_range(5):
            net += ptx.from_lower_lane(net, 1 << level)
            later += ptx.from_upper_lane(later, 1 << level)
            through += ptx.from_lower_lane(through, 1 << level)
            total += ptx.from_lower_lane(total, 1 << level)
        totals = at(places.TOTALS) + 64 * (step & 1)
        if token & 31 == 31:
            ptx.do("st.shared.v2.f32 [$1], {$2, $3};", ",r,f,f", (totals + (token >> 5 << 4), through, total))
            ptx.store_shared(totals + (token >> 5 << 4) + 8, net)
        if token & 31 == 0:
            ptx.store_shared(totals + (token >> 5 << 4) + 12, later)
        d_g, through, total = ptx.from_lower_lane(net, 1), 0.0, 0.0
        ptx.sync_warpgroup()
        for warp in gl.static_range(4):
            through += ptx.load_shared(totals + 16 * warp)
            total += ptx.load_shared(totals + 16 * warp + 4)
            d_g += gl.where(warp < token >> 5, ptx.load_shared(totals + 16 * warp + 8), 0.0)
            later += gl.where(warp > token >> 5, ptx.load_shared(totals + 16 * warp + 12), 0.0)
        d_g = gl.where(g == GATE_FLOOR, 0.0, d_g + later + through * gl.exp(total))

        if token < tile.rows:
            row = (item.first + 128 * item.number + token).to(gl.int64) * (work.heads * work.group) + tile.head
            ptx.store_global(results.g + row, d_g, False)
            ptx.store_global(results.beta + row, own / floored(beta) if dtype == gl.bfloat16 else own, False)
            if dtype == gl.bfloat16 and beta < BETA_FLOOR:  # the sweep raised it
                for channel in range(0, 128, 8):
                    ptx.do("st.global.v4.b32 [$1], {0, 0, 0, 0};", ",l", (results.v + 128 * row + channel,))


@gluon.jit
def _fill_margins(work: Work, results: Results) -> None:
    """Rows outside the sequences: zeros, or NaN after a bad offset."""
    batch = work.batch
    first, last = offset(batch, work.sound, 0), offset(batch, work.sound, batch.sequences)
    for i in range(gl.program_id(0), batch.tokens - (last - first), gl.num_programs(0)):
        token = gl.where(i < first, i, i - first + last).to(gl.int64)
        value = gl.where((i >= first) & (work.sound < batch.sequences), float("nan"), 0.0)
        for n in gl.static_range(5):
            width = work.heads * (work.group if n >= 2 else 1) * (128 if n < 3 else 1)
            for column in range(ptx.thread_here() & 127, width, 128):
                ptx.store_global(results[n] + token * width + column, value, False)


@gluon.jit
def gated_delta_gradients(
    q_map: gl.base_value,
    k_map: gl.base_value,
    d_out_map: gl.base_value,
    d_v_map: gl.base_value,
    u_map: gl.base_value,
    d_q_map: gl.base_value,
    d_k_map: gl.base_value,
    gates: Gates,
    batch: Batch,
    kept: Kept,
    report: Progress,
    results: Results,
    group: gl.tensor,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
) -> None:
    """Each block has 16 warps. It starts after the sweeps have, so the call's inputs are there."""
    warp = ptx.warp()
    places.initialize(warp)
    if warp == 1:
        for name in gl.static_range(7):
            ptx.do("prefetch.tensormap [$1];", ",l", (_map(name),))
    ptx.do("griddepcontrol.launch_dependents; fence.acq_rel.gpu;")  # the fence empties the L1 cache
    work = Work(batch, ptx.uniform(measure_line(batch)[0]), kept.v_heads // group, group, report)
    if warp < 8:
        ptx.take_registers(232)
        _run_arithmetic(work, warp >> 2, scale, kept.states.dtype.element_ty, NORMALIZE)
    else:
        ptx.yield_registers(24)
        if warp == 8:
            _each_chunk(work, _store_results, ())
        elif warp == 9:
            _each_chunk(work, _feed, (kept,), True)
            if gl.program_id(0) == 0:  # what follows waits only for this kernel
                ptx.do("griddepcontrol.wait;")
        elif warp < 12:
            _each_chunk(work, _feed_gates, (gates, warp & 1))
        else:
            _each_chunk(work, _finish_gates, (gates, results))
            if batch.offsets is not None:
                _fill_margins(work, results)
