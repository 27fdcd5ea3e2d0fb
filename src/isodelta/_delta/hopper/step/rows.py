"""Moving rows: from the slot and the call into a tile, and from the call into the slot.

Sixteen threads take a row of K, Q or V, so a block takes eight at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from isodelta._delta.hopper import copies, prepare, ptx
from isodelta._delta.hopper.copies import Gates
from isodelta._delta.hopper.fragments import MATRIX
from isodelta._delta.hopper.schedule import Tile, index
from isodelta._delta.hopper.step import requests
from isodelta._delta.hopper.step.requests import LAST, THIS, Job, Tokens
from isodelta._delta.hopper.step.stored import Storage


@gluon.jit
def _wrap(row: gl.tensor, storage: Storage) -> gl.tensor:
    """For a row below twice the ring's size."""
    return gl.minimum(row.to(gl.uint32), (row - storage.rows).to(gl.uint32)).to(gl.int32)


@gluon.jit
def in_tile(row: gl.tensor, piece: gl.tensor) -> gl.tensor:
    """Where a row's 16 bytes lie in a 64 x 128 matrix."""
    return (piece >> 3) * MATRIX + 128 * row + 16 * ((piece ^ row) & 7)


@gluon.jit
def gather(at: gl.tuple, tokens: Tokens, job: Job, storage: Storage, base: gl.tensor) -> None:
    """Start to copy the tile that begins at `base` to the places of K, Q and V. Rows after the last are zero.

    Q gets only the new rows. No other row's result depends on the rest.
    """
    keys, queries, values = at
    thread = ptx.thread_here()
    row, piece = thread >> 4, thread & 15
    target = in_tile(row, piece)
    while row < gl.minimum(job.start - base, 64):
        source = (256 * _wrap(job.ring_row + base + row, storage) + 16 * piece).to(gl.uint32).to(gl.int64)
        ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", (keys + target, job.k + source))
        ptx.do("cp.async.cg.shared.global [$1], [$2], 16;", ",r,l", (values + target, job.v + source))
        row, target = row + 8, target + 1024
    while row < gl.minimum(job.stop - base, 64):
        for i in gl.static_range(3):  # by way of L1, where `keep` will find them
            source = job[6 + i] + 2 * (base + row) * tokens[i].token_stride + 16 * piece
            ptx.do("cp.async.ca.shared.global [$1], [$2], 16;", ",r,l", ((queries, keys, values)[i] + target, source))
        row, target = row + 8, target + 1024
    while row < 64:
        for i in gl.static_range(0, 3, 2):
            ptx.do("st.shared.v4.b32 [$1], {0, 0, 0, 0};", ",r", (at[i] + target,))
        row, target = row + 8, target + 1024


@gluon.jit
def _load_new_gates(gates: Gates, job: Job, position: gl.tensor) -> gl.tuple:
    tile = Tile(job.batch_row, gl.program_id(0), job.shift, job.end, False)
    return copies._load_gates(gates, tile, gl.where(position < job.start, job.end, position))


@gluon.jit
def _apply_gates(gates: Gates, loaded: gl.tuple) -> gl.tuple:
    a_log = None if gates.a_log is None else index(gates.a_log, gl.program_id(0))
    dt_bias = None if gates.dt_bias is None else index(gates.dt_bias, gl.program_id(0))
    pairs: gl.tuple = ()
    for i in gl.static_range(len(loaded)):
        pairs += (copies._apply_gates(gates, loaded[i], a_log, dt_bias),)
    return pairs


@gluon.jit
def gather_gates(at: gl.tensor, gates: Gates, job: Job, storage: Storage, base: gl.tensor) -> None:
    """By one warp."""
    text: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; @$3 ld.global.cg.v2.f32 {$0, $1}, [$2];"
    old: gl.tuple = ()
    loaded: gl.tuple = ()
    for i in gl.static_range(2):
        position = base + 2 * (ptx.thread_here() & 31) + i
        operands = job.gates + 8 * _wrap(job.ring_row + position, storage), position < job.start
        old += (gl.inline_asm_elementwise(text, "=&f,=&f,l,b", operands, (gl.float32,) * 2, False, 1),)
        loaded += (_load_new_gates(gates, job, position),)
    new = _apply_gates(gates, loaded)
    both: gl.tuple = ()
    for i in gl.static_range(2):
        both += ((gl.where(loaded[i][0], new[i][0], old[i][0]), gl.where(loaded[i][0], new[i][1], old[i][1])),)
    prepare.store_gates(at, both[0], both[1])


@gluon.jit
def _finishes_last(job: Job, storage: Storage) -> gl.tensor:
    """Whether all the other value heads of this key head have been here."""
    text: gl.constexpr = """{ .reg .pred p; .reg .b32 seen; setp.eq.s32 p, $3, 0; mov.b32 seen, -1;
        @p atom.acq_rel.gpu.global.inc.u32 seen, [$1], $2;
        setp.eq.s32 p, seen, $2; bar.red.popc.u32 $0, 0, p; }"""
    operands = job.ticket, storage.group - 1, ptx.thread_here()
    return gl.inline_asm_elementwise(text, "=r,l,r,r", operands, gl.int32, False, 1) != 0


@gluon.jit
def _keep_rows(
    tokens: Tokens, job: Job, storage: Storage, position: gl.tensor, keys: gl.tensor, COUNT: gl.constexpr
) -> None:
    """Every eighth row of V, and of K if `keys`, with COUNT of them in flight at once."""
    load: gl.constexpr = (
        "mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @$5 ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    )
    piece, row = 16 * (ptx.thread_here() & 15), requests.ring_row(job.ring_row + position, storage)
    moves: gl.tuple = ()
    for i in gl.static_range(0, 8 * COUNT, 8):
        for j in gl.static_range(2):
            source = job[7 + j] + 2 * (position + i) * tokens[1 + j].token_stride + piece
            wanted = (position + i < job.end) & (True if j else keys)
            words = gl.inline_asm_elementwise(load, "=&r,=&r,=&r,=&r,l,b", [source, wanted], (gl.int32,) * 4, False, 1)
            moves += ((job[j] + (256 * _wrap(row + i, storage) + piece), wanted) + words,)
    for i in gl.static_range(len(moves)):
        ptx.do("@$2 st.global.v4.b32 [$1], {$3, $4, $5, $6};", ",l,b,r,r,r,r", moves[i])


@gluon.jit
def keep(tokens: Tokens, gates: Gates, job: Job, storage: Storage) -> None:
    """Add the new tokens that stay in the open tile to the slot's ring, once this block has read that."""
    first, thread = gl.maximum(job.start, job.folded), ptx.thread_here()
    if first < job.end:
        keys = job.writer == THIS
        if job.writer == LAST:
            keys = _finishes_last(job, storage)
        if job.end - first > 8:
            for position in range(first + (thread >> 4), job.end, 64):
                _keep_rows(tokens, job, storage, position, keys, 8)
        elif first + (thread >> 4) < job.end:
            _keep_rows(tokens, job, storage, first + (thread >> 4), keys, 1)
        position = first + (thread ^ 96)  # there are fewer than 128, and the last warp has the least else to do
        if position < job.end:
            address = job.gates + 8 * requests.ring_row(job.ring_row + position, storage)
            pair = _apply_gates(gates, (_load_new_gates(gates, job, position),))[0]
            ptx.do("st.global.v2.f32 [$1], {$2, $3};", ",l,f,f", (address,) + pair)
