"""The Triton kernels. `launch.py` builds their arguments.

A tensor is a pair: a pointer to NHWC memory, and the stride between pixels, which is larger than the channel
count for a slice of a dense block's buffer. Channel counts are multiples of 16, and offsets are 64-bit.

The image is cut into strips of `strip_rows` rows. A lane is one column of one strip, and a program has
BLOCK_M consecutive lanes, so no width wastes work. A block is one pixel of each lane, by a range of channels.
"""

import triton
import triton.language as tl

_ROUNDING = tl.constexpr(1.5 * 2**23)
"""Adding this to a small float32 rounds it to the nearest even integer, which is then in the low bits."""
_NAN = tl.constexpr(tl.PropagateNan.ALL)
"""A ReLU must not hide an FP16 overflow from the check on the result."""


@triton.jit
def _address_block(tensor, pixels, is_valid, channel, channel_count, BLOCK_C: tl.constexpr):
    pointer, stride = tensor
    channels = channel + tl.arange(0, BLOCK_C)
    mask = is_valid[:, None] & (channels < channel_count)[None, :]
    return pointer + (pixels * stride)[:, None] + channels[None, :], mask


@triton.jit
def _load_inputs(source, lanes, dy, dx, k, channel_count, BLOCK_K: tl.constexpr):
    """Load the block at (dy, dx) from each lane's first pixel. Pixels outside the image are zero."""
    pixels, y, x, height, width, corner = lanes
    if isinstance(source[0], tl.tensor):
        is_inside = ((y + dy).to(tl.uint32) < height) & ((x + dx).to(tl.uint32) < width)
        pointers, mask = _address_block(source, pixels, is_inside, k, channel_count, BLOCK_K)
        return tl.load(pointers + (width.to(tl.int64) * dy + dx) * source[1], mask, other=0)
    else:  # noqa: RET505 (a tensor descriptor)
        block = source[0].load([tl.program_id(1), corner[0] + dy, corner[1] + dx, k])
        return block.reshape(y.shape[0], BLOCK_K)


@triton.jit
def _load_weights(weights, tap, n, k, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """`weights` is [output channel, tap, input channel], padded with zeros to whole blocks."""
    source, output_stride, tap_stride = weights
    if isinstance(source, tl.tensor):
        offsets = tl.arange(0, BLOCK_N)[:, None] * output_stride + tl.arange(0, BLOCK_K)[None, :]
        block = tl.load(source + (n * output_stride + tap * tap_stride + k) + offsets)
    else:
        block = source.load([n, tap * tap_stride + k])
    return block.T


@triton.jit
def _load_operands(operands, lanes, dy, n, output_count, BLOCK_N: tl.constexpr):
    blocks = ()
    for index in tl.static_range(len(operands)):
        blocks += (_load_inputs(operands[index], lanes, dy, 0, n, output_count, BLOCK_N),)
    return blocks


@triton.jit
def _add_border(value, lines, lanes, dy, is_stored, n, output_count):
    """`lines` is from `compute_border`."""
    _, y, x, height, width, _ = lanes
    length = tl.maximum(height, width).to(tl.int64)
    for axis in tl.static_range(2):
        across, last, along = (y + dy, height - 1, x) if axis == 0 else (x, width - 1, y + dy)
        pixels = (tl.program_id(1) * 4 + 2 * axis + (across > 0).to(tl.int32)) * length + along
        is_edge = is_stored & ((across == 0) | (across == last))
        pointers, mask = _address_block(lines, pixels, is_edge, n, output_count, value.shape[1])
        value += tl.load(pointers, mask, other=0)
    return value


@triton.jit
def _store_image(value, image, lanes, dy, is_stored, n, SCALE: tl.constexpr, RUN: tl.constexpr):
    """The pixel shuffle. A lane's channels are SCALE runs of RUN bytes, one for each row of the result."""
    pixels, _, x, _, width, _ = lanes
    channels = n + tl.arange(0, value.shape[1])
    starts = ((pixels - x + width.to(tl.int64) * dy) * SCALE + x) * RUN
    offsets = channels // RUN * width * RUN + channels % RUN
    offsets = tl.max_contiguous(tl.multiple_of(offsets, RUN & -RUN), RUN & -RUN)  # for wide stores
    mask = is_stored[:, None] & (channels < SCALE * RUN)[None, :]
    tl.store(image + starts[:, None] + offsets[None, :], value.to(tl.uint8), mask)


@triton.jit
def _load_constants(table, n, EPILOGUE: tl.constexpr, BLOCK_N: tl.constexpr):
    constants = ()
    for i in tl.static_range(len(EPILOGUE)):
        if EPILOGUE[i][0] == "Scalar":
            constants += (tl.load(table[0] + EPILOGUE[i][1] * table[1]),)
        if EPILOGUE[i][0] == "Vector":
            constants += (tl.load(table[0] + EPILOGUE[i][1] * table[1] + n + tl.arange(0, BLOCK_N))[None, :],)
    return constants


@triton.jit
def _compute(values, operands, constants, OP: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    if OP == "Scalar" or OP == "Vector":
        value = constants[A]
    elif OP == "Operand":
        value = operands[A].to(tl.float32)
    elif OP == "Add":
        value = values[A] + values[B]
    elif OP == "Sub":
        value = values[A] - values[B]
    elif OP == "Mul":
        value = values[A] * values[B]
    elif OP == "Max":
        value = tl.maximum(values[A], values[B], _NAN)
    elif OP == "Min":
        value = tl.minimum(values[A], values[B], _NAN)
    elif OP == "Relu":
        value = tl.maximum(values[A], 0.0, _NAN)
    elif OP == "PRelu":
        value = tl.where(values[A] < 0, values[A] * values[B], values[A])
    elif OP == "Sigmoid":
        value = tl.sigmoid(values[A])
    elif OP == "Round":
        value = values[A] + _ROUNDING - _ROUNDING
    elif OP == "Quantize":
        # Clamping to 0–1 is free, as a modifier of the multiply-add. Any other range takes two instructions.
        fraction = tl.minimum(tl.maximum(values[A] * (values[B] * (1 / 255)) + 128 / 255, 0.0), 1.0)
        value = (fraction * 255 + (_ROUNDING - 128)).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        value = values[A]
    return value


@triton.jit
def _run_epilogue(sums, operands, constants, targets, lanes, dy, row_stop, n, EPILOGUE: tl.constexpr):
    """Run the instructions, which `layers.py` describes, on row `dy` of each lane."""
    outputs, border, output_count = targets
    pixels, y, x, _, width, _ = lanes
    is_stored = (y + dy < row_stop) & (x < width)
    values = (sums.to(tl.float32),)
    for i in tl.static_range(len(EPILOGUE)):
        value = _compute(values, operands, constants, EPILOGUE[i][0], EPILOGUE[i][1], EPILOGUE[i][2])
        if EPILOGUE[i][0] == "Border":
            value = _add_border(value, border, lanes, dy, is_stored, n, output_count)
        if EPILOGUE[i][0] == "Store":
            output = outputs[EPILOGUE[i][2]]
            pointers, mask = _address_block(output, pixels, is_stored, n, output_count, sums.shape[1])
            tl.store(pointers + width.to(tl.int64) * dy * output[1], value, mask)
        if EPILOGUE[i][0] == "StoreImage":
            image = outputs[len(outputs) - 1][0]
            _store_image(value, image, lanes, dy, is_stored, n, EPILOGUE[i][2], EPILOGUE[i][3])
        values += (value,)


@triton.jit
def _sum_rows(
    source, weights, lanes, n, k_start, k_stop, zeros,
    SIZE: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Sum ROWS output rows at once, so that each input row that is loaded serves several kernel rows."""
    sums = (zeros,) * ROWS
    for step in range(SIZE * tl.cdiv(k_stop - k_start, BLOCK_K)):
        kx = step % SIZE
        k = k_start + step // SIZE * BLOCK_K
        inputs = ()
        for row in tl.static_range(ROWS + SIZE - 1):
            inputs += (_load_inputs(source, lanes, row - SIZE // 2, kx - SIZE // 2, k, k_stop, BLOCK_K),)
        for ky in tl.static_range(SIZE):
            kernel = _load_weights(weights, ky * SIZE + kx, n, k, zeros.shape[1], BLOCK_K)
            updated = ()
            for row in tl.static_range(ROWS):
                updated += (tl.dot(inputs[row + ky], kernel, sums[row], out_dtype=zeros.dtype),)
            sums = updated
    return sums


@triton.jit
def _sum_bytes(source, weights, lanes, n, zeros, SIZE: tl.constexpr, BLOCK_K: tl.constexpr):
    """The first conv: a pixel's whole window of uint8 values is normalized, and is one row of the product."""
    pixels, y, x, height, width, _ = lanes
    sums = zeros
    for k in tl.static_range(0, SIZE * SIZE * source[2], BLOCK_K):
        taps = (k + tl.arange(0, BLOCK_K)) // source[2]
        colours = (k + tl.arange(0, BLOCK_K)) % source[2]
        dy, dx = taps // SIZE - SIZE // 2, taps % SIZE - SIZE // 2
        mask = ((y[:, None] + dy).to(tl.uint32) < height) & ((x[:, None] + dx).to(tl.uint32) < width)
        offsets = (width.to(tl.int64) * dy + dx) * source[2] + colours
        levels = tl.load(source[0] + pixels[:, None] * source[2] + offsets, mask, other=0).to(tl.float32)
        window = levels * tl.load(source[1] + colours) + tl.load(source[1] + source[2] + colours)
        kernel = _load_weights(weights, 0, n, k, zeros.shape[1], BLOCK_K)
        sums = tl.dot(tl.where(mask, window, 0.0).to(tl.float16), kernel, sums)
    return sums


@triton.jit(do_not_specialize=["height", "width", "pitch", "row_start", "row_stop", "strip_rows"])
def convolve(
    source, weights, source_descriptor, weight_descriptor, operands, table, targets,
    channel_count, group_inputs, group_outputs,
    height, width, pitch, row_start, row_stop, strip_rows,
    METHOD: tl.constexpr, SIZE: tl.constexpr, EPILOGUE: tl.constexpr, ACCUMULATOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """A SIZE × SIZE conv and its epilogue, from `row_start` to `row_stop`. A strip has `pitch` lanes."""
    if source_descriptor is not None:  # Triton 3.6 can't launch with a descriptor inside a tuple
        source = (source_descriptor,)
        weights = (weight_descriptor, weights[1], weights[2])
    output_count = targets[2]
    n = tl.program_id(0) % tl.cdiv(output_count, BLOCK_N) * BLOCK_N
    first = tl.program_id(0) // tl.cdiv(output_count, BLOCK_N) * BLOCK_M
    y = row_start + (first + tl.arange(0, BLOCK_M)) // pitch * strip_rows
    x = (first + tl.arange(0, BLOCK_M)) % pitch
    pixels = (tl.program_id(1).to(tl.int64) * height + y) * width + x
    lanes = (pixels, y, x, height, width, (row_start + first // pitch * strip_rows, first % pitch))
    # Grouped weights are block diagonal, so these outputs need only a range of the input channels.
    k_start = n // group_outputs * group_inputs // BLOCK_K * BLOCK_K
    k_stop = tl.minimum(tl.cdiv(n + BLOCK_N, group_outputs) * group_inputs, channel_count)
    k_stop = tl.cdiv(k_stop, 16) * 16
    zeros = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)

    if METHOD == "rolling":
        # There is one block of input channels. Its weights stay on the chip, while the lanes move down.
        kernels = ()
        for tap in tl.static_range(SIZE * SIZE):
            kernels += (_load_weights(weights, tap, n, k_start, BLOCK_N, BLOCK_K),)
        constants = _load_constants(table, n, EPILOGUE, BLOCK_N)
        partial = (zeros,) * (SIZE - 1)
        for dy in tl.range(1 - SIZE, strip_rows, num_stages=STAGES):  # this prefetches the operands too
            loaded = _load_operands(operands, lanes, dy, n, output_count, BLOCK_N)
            totals = partial + (zeros,)  # noqa: RUF005
            for kx in tl.static_range(SIZE):
                block = _load_inputs(source, lanes, dy + SIZE // 2, kx - SIZE // 2, k_start, k_stop, BLOCK_K)
                updated = ()
                for row in tl.static_range(SIZE):
                    kernel = kernels[(SIZE - 1 - row) * SIZE + kx]
                    updated += (tl.dot(block, kernel, totals[row], out_dtype=ACCUMULATOR),)
                totals = updated
            _run_epilogue(
                totals[0],
                loaded,
                constants,
                targets,
                lanes,
                dy,
                tl.where(dy < 0, -SIZE, row_stop),
                n,
                EPILOGUE,
            )
            partial = totals[1:]
    else:
        if METHOD == "bytes":
            sums = (_sum_bytes(source, weights, lanes, n, zeros, SIZE, BLOCK_K),)
        else:
            sums = _sum_rows(source, weights, lanes, n, k_start, k_stop, zeros, SIZE, BLOCK_K, ROWS)
        # All loads come first, since the compiler can't move one past a store.
        constants = _load_constants(table, n, EPILOGUE, BLOCK_N)
        loaded = ()
        for row in tl.static_range(ROWS):
            loaded += (_load_operands(operands, lanes, row, n, output_count, BLOCK_N),)
        for row in tl.static_range(ROWS):
            _run_epilogue(sums[row], loaded[row], constants, targets, lanes, row, row_stop, n, EPILOGUE)


@triton.jit(do_not_specialize=["height", "width"])
def compute_border(
    source, weights, biases, lines, channel_count, height, width,
    SIZE: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A collapsed upsampler's corrections. Each image has four lines: top, bottom, left and right.

    A line has three terms, each of DEPTH × SIZE taps: for all its pixels, for its first, and for its last.
    """
    edge, n, image = tl.program_id(1) % 4, tl.program_id(1) // 4 * BLOCK_N, tl.program_id(2).to(tl.int64)
    length, extent = tl.where(edge < 2, width, height), tl.where(edge < 2, height, width)
    first = tl.program_id(0) * BLOCK_M
    positions = first + tl.arange(0, BLOCK_M)
    block_count = tl.cdiv(channel_count, BLOCK_K)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for term in range(tl.where((edge < 2) & ((first == 0) | (first + BLOCK_M >= length)), 3, 1)):
        start, stop = tl.where(term == 2, length - 1, 0), tl.where(term == 1, 1, length)
        applies = (positions >= start) & (positions < stop)
        bias = tl.load(biases[0] + (edge * 3 + term) * biases[1] + n + tl.arange(0, BLOCK_N))
        sums += tl.where(applies[:, None], bias[None, :], 0.0)
        for step in range(tl.minimum(DEPTH, extent) * SIZE * block_count):
            tap, k = step // block_count, step % block_count * BLOCK_K
            along = positions + tap % SIZE - SIZE // 2
            across = tl.where(edge % 2 == 0, tap // SIZE, extent - 1 - tap // SIZE)
            pixels = (image * height + tl.where(edge < 2, across, along)) * width
            pixels += tl.where(edge < 2, along, across)
            is_inside = applies & (along >= 0) & (along < length)
            pointers, mask = _address_block(source, pixels, is_inside, k, channel_count, BLOCK_K)
            kernel = _load_weights(weights, (edge * 3 + term) * DEPTH * SIZE + tap, n, k, BLOCK_N, BLOCK_K)
            sums = tl.dot(tl.load(pointers, mask, other=0), kernel, sums)
    line = (image * 4 + edge) * tl.maximum(height, width)
    pointers, mask = _address_block(lines, line + positions, positions < length, n, lines[1], BLOCK_N)
    tl.store(pointers, sums, mask)
