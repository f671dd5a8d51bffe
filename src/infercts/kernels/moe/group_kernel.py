# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The two ends of a step: sort the choices into tiles by expert, and sum each token's results.

Choice c of token t is pair number t * chosen + c.
"""

import triton
import triton.language as tl

from infercts.kernels.hopper import follow_previous_kernel

# Arguments on which no build is specialised.
CHOICE_ARGUMENTS = (
    *("ids", "stride_ids_token", "stride_ids_choice"),
    *("expert_map", "stride_map", "has_map", "chosen"),
)
WEIGHT_ARGUMENTS = "weights", "stride_weights_token", "stride_weights_choice"


@triton.jit
def local_experts(ids, mask, expert_map, stride_map, has_map):
    """Negative for a choice that adds nothing."""
    expert = tl.load(ids, mask, other=-1)
    if has_map:
        expert = tl.load(expert_map + expert * stride_map, expert >= 0, other=-1)
    return expert


@triton.jit
def _experts_of(pair, pairs, choices):
    ids, stride_token, stride_choice, expert_map, stride_map, has_map, chosen = choices
    places = pair * stride_choice
    if stride_token != chosen * stride_choice:  # a division costs more than all the rest
        places += pair // chosen * (stride_token - chosen * stride_choice)
    return local_experts(ids + places, pair < pairs, expert_map, stride_map, has_map)


@triton.jit(do_not_specialize=[*CHOICE_ARGUMENTS, "pairs", "slots", "rows", "per_slot", "spare"])
def group(
    ids, stride_ids_token: tl.int64, stride_ids_choice: tl.int64, expert_map, stride_map, has_map,
    chosen, slot_experts, slot_sizes, slot_pairs, pairs, slots, rows, per_slot, spare,
    DENSE: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """A program lists one expert's pairs, `rows` to a slot. What is left over holds -1.

    An expert owns a slot for each `per_slot` pairs and `spare` more. So it finds its slots by
    counting the pairs of the experts before it, and waits for no other program.
    """
    follow_previous_kernel(HOPPER)
    own, offs = tl.program_id(0), tl.arange(0, BLOCK)
    if DENSE:  # spares each id its own address
        stride_ids_token, stride_ids_choice = chosen, 1
    choices = ids, stride_ids_token, stride_ids_choice, expert_map, stride_map, has_map, chosen
    earlier, counts = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        expert = _experts_of(first + offs, pairs, choices)
        earlier += ((expert >= 0) & (expert < own)).to(tl.int32)
        counts += (expert == own).to(tl.int32)
    before, count = tl.sum(earlier), tl.sum(counts)
    first_slot = before // per_slot + own * spare
    slot_pairs += first_slot * rows

    place = tl.cumsum(counts) - counts  # any order will do, so the loop needs no sums
    for first in range(0, pairs, BLOCK):
        pair = first + offs
        is_own = _experts_of(pair, pairs, choices) == own
        tl.store(slot_pairs + place, pair, is_own)
        place += is_own.to(tl.int32)
    used = tl.cdiv(count, rows)
    for first in range(count, used * rows, BLOCK):
        tl.store(slot_pairs + first + offs, -1, first + offs < used * rows)

    is_last = own == tl.num_programs(0) - 1
    end_slot = tl.where(is_last, slots, (before + count) // per_slot + (own + 1) * spare)
    for first in range(first_slot, end_slot, BLOCK):
        slot = first + offs
        tl.store(slot_experts + slot, tl.where(slot < first_slot + used, own, -1), slot < end_slot)
        size = tl.minimum(count - (slot - first_slot) * rows, rows)
        tl.store(slot_sizes + slot, size, slot < end_slot)


@triton.jit(do_not_specialize=["slots"])
def list_slots(slot_experts, slot_sizes, slots, listed, BLOCK: tl.constexpr, HOPPER: tl.constexpr):
    """Writes how many slots are in use, and then the number, expert and size of each."""
    follow_previous_kernel(HOPPER)
    count = 0
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        expert = tl.load(slot_experts + slot, slot < slots, other=-1)
        size = tl.load(slot_sizes + slot, slot < slots)
        is_used = expert >= 0
        entry = listed + 1 + 3 * (count + tl.cumsum(is_used.to(tl.int32)) - 1)
        tl.store(entry, slot, is_used)
        tl.store(entry + 1, expert, is_used)
        tl.store(entry + 2, size, is_used)
        count += tl.sum(is_used.to(tl.int32))
    tl.store(listed, count)


@triton.jit(do_not_specialize=[*CHOICE_ARGUMENTS, *WEIGHT_ARGUMENTS])
def combine(
    ids, stride_ids_token: tl.int64, stride_ids_choice: tl.int64, expert_map, stride_map, has_map,
    chosen, weights, stride_weights_token: tl.int64, stride_weights_choice: tl.int64,
    results, stride_results, out, stride_out_token, stride_out_column, hidden,
    CHOICES: tl.constexpr, COLUMNS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Sums in fp32, in a fixed order. A dropped choice's weight and result may be NaN."""
    follow_previous_kernel(HOPPER)
    blocks = tl.cdiv(hidden, COLUMNS)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    ids += token * stride_ids_token
    weights += token * stride_weights_token
    total = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, chosen, CHOICES):
        # Side by side, so that no load waits for another.
        choice = first + tl.arange(0, CHOICES)[:, None]
        places = ids + choice * stride_ids_choice
        counts = local_experts(places, choice < chosen, expert_map, stride_map, has_map) >= 0
        weight = tl.load(weights + choice * stride_weights_choice, choice < chosen, other=0.0)
        rows = results + (token * chosen + choice) * stride_results
        result = tl.load(rows + column[None, :], (choice < chosen) & (column < hidden), other=0.0)
        total += tl.sum(tl.where(counts, weight * result.to(tl.float32), 0.0), 0)
    out += token * stride_out_token + column.to(tl.int64) * stride_out_column
    tl.store(out, total.to(out.dtype.element_ty), column < hidden)
