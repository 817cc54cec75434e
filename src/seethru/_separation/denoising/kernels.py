"""The SIMD kernel of the 8 x 8 joint Wiener filter.

Each lane of a 16-float vector holds one 8 x 8 block of a vertical strip. Blocks start every 4 pixels.

The transforms read and write eight rows at once, which the compiler does not vectorize automatically. With the vector
type that is defined here they compile quickly, to vector code on any processor. The type and its operations exist only
inside kernels, and do not check indices. They are in this file so that editing them invalidates the kernel's cache.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from seethru._core.arrays import Array
from seethru._core.jit import jit_inline, jit_kernel

SIMD_WIDTH = 16
_LLVM_VECTOR_TYPE = ir.VectorType(ir.FloatType(), SIMD_WIDTH)

PowerGains = tuple[float, float]
"""The factors on the layers' power in the filter's two passes."""

BLOCK_STRIDE = 4
STRIP_WIDTH = BLOCK_STRIDE * (SIMD_WIDTH - 1)
"""The number of columns that one strip outputs. It reads `BLOCK_STRIDE` more on each side."""

# The scratch array's units: a row of a strip is eight vectors, and a block is eight rows.
_ROW_SIZE = 8 * SIMD_WIDTH
_BLOCK_SIZE = 8 * _ROW_SIZE
_PHASE_SIZE = 2 * SIMD_WIDTH

_C1, _C2, _C3, _C4, _C5, _C6, _C7 = (math.cos(n * math.pi / 16) / 2 for n in range(1, 8))
# Overlapping blocks are blended with weights that peak at their centers and sum to 1.
_W0, _W1 = 0.24, 0.43
_W2, _W3 = 1 - _W1, 1 - _W0
_INV_SQRT3, _INV_SQRT2, _INV_SQRT6 = (math.sqrt(1 / n) for n in (3, 2, 6))

_MIN_NOISE_SCALE = 1e-3


class _SimdVectorType(types.Type):
    """The Numba type of a vector of `SIMD_WIDTH` float32 values."""


_SIMD_VECTOR = _SimdVectorType("Lanes")


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _LLVM_VECTOR_TYPE)


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _LLVM_VECTOR_TYPE.as_pointer())


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _SIMD_VECTOR:
        return value
    number = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(_LLVM_VECTOR_TYPE(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))


@intrinsic
def load_vector(_typing: Any, array: Any, _index: Any) -> Any:
    """`load_vector(array, index)`: read the vector that starts at a flat index of a contiguous float32 array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, arguments), align=4)

    return _SIMD_VECTOR(array, types.intp), build


@intrinsic
def store_vector(_typing: Any, array: Any, _index: Any, value: Any) -> Any:
    """`store_vector(array, index, value)`: write a vector, or a scalar to every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _emit_broadcast(context, builder, arguments[2], signature.args[2])
        builder.store(vector, _emit_vector_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, value), build


def _register_vector_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Implement `operation` for two vectors, or a vector and a scalar, as the LLVM `instruction`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [_emit_broadcast(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True)]
        return getattr(builder, instruction)(*vectors, flags=("contract",))

    type_callable(operation)(
        lambda _typing: lambda left, right: _SIMD_VECTOR if _SIMD_VECTOR in (left, right) else None
    )
    for pair in ((_SimdVectorType, _SimdVectorType), (_SimdVectorType, types.Float), (types.Float, _SimdVectorType)):
        lower_builtin(operation, *pair)(build)


_register_vector_operator(operator.add, "fadd")
_register_vector_operator(operator.sub, "fsub")
_register_vector_operator(operator.mul, "fmul")
_register_vector_operator(operator.truediv, "fdiv")


def compute_scratch_size(layer_count: int, row_count: int, channel_count: int) -> int:
    """Return the number of floats in the `scratch` of `estimate_block_noise`, for strips of `row_count` rows."""
    return (
        layer_count * (row_count * _ROW_SIZE * (channel_count + 2) + 3 * _BLOCK_SIZE + layer_count * _ROW_SIZE)
        + _BLOCK_SIZE
        + row_count * SIMD_WIDTH
    )


@jit_inline
def _apply_dct(scratch: Array, first: int, fifth: int, step: int, target: int, target_step: int) -> None:
    """Write the 8-point DCT of four vectors at `first` and four at `fifth`, `step` apart, to `target`."""
    x0 = load_vector(scratch, first)
    x1 = load_vector(scratch, first + step)
    x2 = load_vector(scratch, first + 2 * step)
    x3 = load_vector(scratch, first + 3 * step)
    x4 = load_vector(scratch, fifth)
    x5 = load_vector(scratch, fifth + step)
    x6 = load_vector(scratch, fifth + 2 * step)
    x7 = load_vector(scratch, fifth + 3 * step)
    s0, s1, s2, s3 = x0 + x7, x1 + x6, x2 + x5, x3 + x4
    d0, d1, d2, d3 = x0 - x7, x1 - x6, x2 - x5, x3 - x4
    outer = s0 + s3
    inner = s1 + s2
    a = s0 - s3
    b = s1 - s2
    store_vector(scratch, target, _C4 * (outer + inner))
    store_vector(scratch, target + 4 * target_step, _C4 * (outer - inner))
    store_vector(scratch, target + 2 * target_step, _C2 * a + _C6 * b)
    store_vector(scratch, target + 6 * target_step, _C6 * a - _C2 * b)
    store_vector(scratch, target + target_step, _C1 * d0 + _C3 * d1 + _C5 * d2 + _C7 * d3)
    store_vector(scratch, target + 3 * target_step, _C3 * d0 - _C7 * d1 - _C1 * d2 - _C5 * d3)
    store_vector(scratch, target + 5 * target_step, _C5 * d0 - _C1 * d1 + _C7 * d2 + _C3 * d3)
    store_vector(scratch, target + 7 * target_step, _C7 * d0 - _C5 * d1 + _C3 * d2 - _C1 * d3)


@jit_inline
def _apply_weighted_idct(scratch: Array, offset: int, step: int, target: int, accumulate: float) -> None:
    """Invert `_apply_dct` with blending weights. The first half is added to `accumulate` times the previous values."""
    y0 = load_vector(scratch, offset)
    y4 = load_vector(scratch, offset + 4 * step)
    y2 = load_vector(scratch, offset + 2 * step)
    y6 = load_vector(scratch, offset + 6 * step)
    y1 = load_vector(scratch, offset + step)
    y3 = load_vector(scratch, offset + 3 * step)
    y5 = load_vector(scratch, offset + 5 * step)
    y7 = load_vector(scratch, offset + 7 * step)
    outer = _C4 * (y0 + y4)
    inner = _C4 * (y0 - y4)
    a = _C2 * y2 + _C6 * y6
    b = _C6 * y2 - _C2 * y6
    even = outer + a
    odd = _C1 * y1 + _C3 * y3 + _C5 * y5 + _C7 * y7
    store_vector(scratch, target, accumulate * load_vector(scratch, target) + _W0 * (even + odd))
    store_vector(scratch, target + 7 * step, _W0 * (even - odd))
    even = inner + b
    odd = _C3 * y1 - _C7 * y3 - _C1 * y5 - _C5 * y7
    store_vector(scratch, target + step, accumulate * load_vector(scratch, target + step) + _W1 * (even + odd))
    store_vector(scratch, target + 6 * step, _W1 * (even - odd))
    even = inner - b
    odd = _C5 * y1 - _C1 * y3 + _C7 * y5 + _C3 * y7
    store_vector(scratch, target + 2 * step, accumulate * load_vector(scratch, target + 2 * step) + _W2 * (even + odd))
    store_vector(scratch, target + 5 * step, _W2 * (even - odd))
    even = outer - a
    odd = _C7 * y1 - _C5 * y3 + _C3 * y5 - _C1 * y7
    store_vector(scratch, target + 3 * step, accumulate * load_vector(scratch, target + 3 * step) + _W3 * (even + odd))
    store_vector(scratch, target + 4 * step, _W3 * (even - odd))


@jit_inline
def _compute_local_power(
    scratch: Array, block: int, sums: int, power: int, inverse_noise_scale: int, gain: float
) -> None:
    """Write `gain` times the 3 x 3 mean of a block's squared coefficients, relative to the local noise, to `power`."""
    for row in range(8):
        offset = row * _ROW_SIZE
        value = load_vector(scratch, block + offset)
        center = value * value
        if row == 0:  # the DC coefficient says nothing about the detail, so its two neighbors replace it
            dc_right = load_vector(scratch, block + SIMD_WIDTH)
            dc_below = load_vector(scratch, block + _ROW_SIZE)
            center = dc_right * dc_right + dc_below * dc_below
        left = center
        for column in range(8):
            value = load_vector(scratch, block + offset + min(column + 1, 7) * SIMD_WIDTH)
            right = value * value
            store_vector(scratch, sums + offset + column * SIMD_WIDTH, left + center + right)
            left, center = center, right
    factor = load_vector(scratch, inverse_noise_scale) * (gain / 9)
    for row in range(8):
        above = sums + max(row - 1, 0) * _ROW_SIZE
        below = sums + min(row + 1, 7) * _ROW_SIZE
        for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
            total = (
                load_vector(scratch, above + offset)
                + load_vector(scratch, sums + row * _ROW_SIZE + offset)
                + load_vector(scratch, below + offset)
            )
            store_vector(scratch, power + row * _ROW_SIZE + offset, factor * total)


@jit_inline
def _solve_row(scratch: Array, layer_count: int, noise: Array, data: int, power: int, out: int, matrix: int) -> None:
    """Solve (diag(power) + noise) out = data for a row of 8 frequencies, by elimination on the lower triangle."""
    for i in range(layer_count):
        matrix_row = matrix + i * layer_count * _ROW_SIZE
        solution = out + i * _BLOCK_SIZE
        for j in range(i + 1):
            for u in range(8):
                store_vector(scratch, matrix_row + j * _ROW_SIZE + u * SIMD_WIDTH, noise[i, j, u])
        pivot = matrix_row + i * _ROW_SIZE
        for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
            store_vector(
                scratch,
                pivot + offset,
                load_vector(scratch, pivot + offset) + load_vector(scratch, power + i * _BLOCK_SIZE + offset),
            )
            store_vector(scratch, solution + offset, load_vector(scratch, data + i * _BLOCK_SIZE + offset))
        for j in range(i):
            # Row j is complete: its diagonal holds the inverse pivot, and its upper triangle holds the factors.
            entry = matrix_row + j * _ROW_SIZE
            inverse = matrix + j * (layer_count + 1) * _ROW_SIZE
            factors = matrix + j * layer_count * _ROW_SIZE
            for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
                value = load_vector(scratch, entry + offset)
                factor = value * load_vector(scratch, inverse + offset)
                store_vector(scratch, factors + i * _ROW_SIZE + offset, factor)
                store_vector(
                    scratch,
                    solution + offset,
                    load_vector(scratch, solution + offset)
                    - factor * load_vector(scratch, out + j * _BLOCK_SIZE + offset),
                )
                store_vector(scratch, pivot + offset, load_vector(scratch, pivot + offset) - factor * value)
            for k in range(j + 1, i):
                for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
                    factor = load_vector(scratch, factors + k * _ROW_SIZE + offset)
                    product = load_vector(scratch, entry + offset) * factor
                    store_vector(
                        scratch,
                        matrix_row + k * _ROW_SIZE + offset,
                        load_vector(scratch, matrix_row + k * _ROW_SIZE + offset) - product,
                    )
        for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
            store_vector(scratch, pivot + offset, 1.0 / load_vector(scratch, pivot + offset))
    for i in range(layer_count - 1, -1, -1):
        matrix_row = matrix + i * layer_count * _ROW_SIZE
        solution = out + i * _BLOCK_SIZE
        for offset in range(0, _ROW_SIZE, SIMD_WIDTH):
            value = load_vector(scratch, solution + offset) * load_vector(scratch, matrix_row + i * _ROW_SIZE + offset)
            for j in range(i + 1, layer_count):
                factor = load_vector(scratch, matrix_row + j * _ROW_SIZE + offset)
                value = value - factor * load_vector(scratch, out + j * _BLOCK_SIZE + offset)
            store_vector(scratch, solution + offset, value)


@jit_inline
def _solve_two_layer_row(scratch: Array, noise: Array, data: int, power: int, out: int) -> None:
    """Solve the system of `_solve_row` in closed form, for the common case of two layers."""
    for u in range(8):
        offset, covariance = u * SIMD_WIDTH, noise[1, 0, u]
        a = load_vector(scratch, power + offset) + noise[0, 0, u]
        b = load_vector(scratch, power + _BLOCK_SIZE + offset) + noise[1, 1, u]
        first = load_vector(scratch, data + offset)
        second = load_vector(scratch, data + _BLOCK_SIZE + offset)
        inverse = 1.0 / (a * b - covariance * covariance)
        store_vector(scratch, out + offset, (b * first - covariance * second) * inverse)
        store_vector(scratch, out + _BLOCK_SIZE + offset, (a * second - covariance * first) * inverse)


@jit_inline
def _extract_block_noise(
    scratch: Array,
    general_layer_count: int | None,
    noise: Array,
    data: int,
    inverse_noise_scale: int,
    gains: PowerGains,
) -> None:
    """Replace the layers' blocks at `data` by their noise, with two passes of the joint Wiener filter."""
    layer_count = noise.shape[1]
    size = layer_count * _BLOCK_SIZE
    power = data + size
    estimate = data + 2 * size
    sums = data + 3 * size
    matrix = data + 3 * size + _BLOCK_SIZE
    for is_second_pass in range(2):
        source, gain = (estimate, gains[1]) if is_second_pass else (data, gains[0])
        for offset in range(0, size, _BLOCK_SIZE):
            _compute_local_power(scratch, source + offset, sums, power + offset, inverse_noise_scale, gain)
        for row in range(8):
            offset = row * _ROW_SIZE
            if general_layer_count is None:
                _solve_two_layer_row(scratch, noise[row], data + offset, power + offset, estimate + offset)
            else:
                _solve_row(
                    scratch, general_layer_count, noise[row], data + offset, power + offset, estimate + offset, matrix
                )
        for offset in range(0, size, SIMD_WIDTH):
            signal = load_vector(scratch, power + offset) * load_vector(scratch, estimate + offset)
            if is_second_pass:
                store_vector(scratch, data + offset, load_vector(scratch, data + offset) - signal)
            else:
                store_vector(scratch, estimate + offset, signal)
    for offset in range(0, size, _BLOCK_SIZE):
        store_vector(scratch, data + offset, 0.0)


@jit_inline
def _read_row(pixels: Array, channel_count: int, scratch: Array, target: int, plane_stride: int) -> None:
    """Deinterleave a row's pixels into four phases, and convert RGB to opponent colors."""
    first = scratch[target:]
    second = scratch[target + plane_stride :]
    third = scratch[target + 2 * plane_stride :]
    if channel_count == 1:
        for x in range(BLOCK_STRIDE * (SIMD_WIDTH + 1)):
            first[(x & 3) * _PHASE_SIZE + (x >> 2)] = pixels[x]
        return
    for cell in range(SIMD_WIDTH + 1):
        for phase in range(BLOCK_STRIDE):
            x = 3 * (BLOCK_STRIDE * cell + phase)
            offset = phase * _PHASE_SIZE + cell
            red = pixels[x]
            green = pixels[x + 1]
            blue = pixels[x + 2]
            first[offset] = np.float32(_INV_SQRT3) * (red + blue + green)
            second[offset] = np.float32(_INV_SQRT2) * (red - blue)
            third[offset] = np.float32(_INV_SQRT6) * (red + blue - green - green)


@jit_inline
def _write_row(scratch: Array, offset: int, plane_stride: int, channel_count: int, pixels: Array) -> None:
    """Invert `_read_row`."""
    first = scratch[offset:]
    second = scratch[offset + plane_stride :]
    third = scratch[offset + 2 * plane_stride :]
    if channel_count == 1:
        for x in range(STRIP_WIDTH):
            pixels[x] = first[(x & 3) * SIMD_WIDTH + (x >> 2)]
        return
    for cell in range(SIMD_WIDTH - 1):
        for phase in range(BLOCK_STRIDE):
            x = 3 * (BLOCK_STRIDE * cell + phase)
            i = phase * SIMD_WIDTH + cell
            gray = np.float32(_INV_SQRT3) * first[i]
            red_blue = np.float32(_INV_SQRT2) * second[i]
            magenta_green = np.float32(_INV_SQRT6) * third[i]
            pixels[x], pixels[x + 1], pixels[x + 2] = (
                gray + magenta_green + red_blue,
                gray - magenta_green - magenta_green,
                gray + magenta_green - red_blue,
            )


@jit_kernel
def estimate_block_noise(
    band: Array,
    corner: int,
    general_layer_count: int | None,
    channel_count: int,
    noise: Array,
    unit_variance: float,
    noise_coefficients: Array,
    gains: PowerGains,
    scratch: Array,
    out: Array,
) -> None:
    """Estimate the noise in a band of layers.

    Args:
        band: (K, rows, columns * C) float32 layers.
        corner: The row and column at which the first block starts. `out` starts `BLOCK_STRIDE` pixels further in.
        general_layer_count: K, or None for two layers, which avoids compiling the general solver.
        channel_count: 1 or 3.
        noise: (C, 8, K, K, 8) covariance per vertical (first) and horizontal (last) frequency, over `unit_variance`.
        unit_variance: A variance near the noise's, which keeps the arithmetic within float32's range.
        noise_coefficients: (K + 1,) offset and slopes that map the blocks' DC coefficients to a factor on `noise`.
        gains: The factors on the layers' power in the two passes.
        scratch: Zeros, as many as `compute_scratch_size` returns.
        out: (K, output rows, strips * STRIP_WIDTH * C), which receives the noise.
    """
    layer_count = len(band)
    rows = out.shape[1] + 2 * BLOCK_STRIDE
    plane_size = rows * _ROW_SIZE
    stack_size = layer_count * plane_size
    spectra = channel_count * stack_size
    blended = (channel_count + 1) * stack_size
    data = (channel_count + 2) * stack_size
    inverse_scales = len(scratch) - rows * SIMD_WIDTH
    for strip in range(out.shape[2] // (STRIP_WIDTH * channel_count)):
        left = strip * STRIP_WIDTH * channel_count
        for k in range(layer_count):
            for y in range(rows):
                _read_row(
                    band[k, corner + y, corner * channel_count + left :],
                    channel_count,
                    scratch,
                    k * plane_size + y * _ROW_SIZE,
                    stack_size,
                )
        for channel in range(channel_count):
            pixels = channel * stack_size
            for offset in range(0, stack_size, _ROW_SIZE):
                _apply_dct(scratch, pixels + offset, pixels + offset + 1, _PHASE_SIZE, spectra + offset, SIMD_WIDTH)
            for y in range(0, rows - BLOCK_STRIDE, BLOCK_STRIDE):
                for k in range(layer_count):
                    for u in range(0, _ROW_SIZE, SIMD_WIDTH):
                        offset = spectra + k * plane_size + y * _ROW_SIZE + u
                        _apply_dct(
                            scratch,
                            offset,
                            offset + BLOCK_STRIDE * _ROW_SIZE,
                            _ROW_SIZE,
                            data + k * _BLOCK_SIZE + u,
                            _ROW_SIZE,
                        )
                if channel == 0:
                    for lane in range(SIMD_WIDTH):
                        noise_scale = noise_coefficients[0]
                        for k in range(layer_count):
                            noise_scale += noise_coefficients[k + 1] * scratch[data + k * _BLOCK_SIZE + lane]
                        local_variance = unit_variance * max(noise_scale, _MIN_NOISE_SCALE)
                        scratch[inverse_scales + y * SIMD_WIDTH + lane] = 1 / local_variance
                _extract_block_noise(
                    scratch, general_layer_count, noise[channel], data, inverse_scales + y * SIMD_WIDTH, gains
                )
                for k in range(layer_count):
                    for u in range(0, _ROW_SIZE, SIMD_WIDTH):
                        _apply_weighted_idct(
                            scratch,
                            data + k * _BLOCK_SIZE + u,
                            _ROW_SIZE,
                            blended + k * plane_size + y * _ROW_SIZE + u,
                            min(y, 1.0),
                        )
            for offset in range(0, stack_size, _ROW_SIZE):
                _apply_weighted_idct(scratch, blended + offset, SIMD_WIDTH, pixels + offset, 0.0)
            # A pixel lies in the right half of one block and in the left half of the block in the next lane.
            for row in range(pixels, pixels + stack_size, _ROW_SIZE):
                for offset in range(row, row + BLOCK_STRIDE * SIMD_WIDTH, SIMD_WIDTH):
                    store_vector(
                        scratch,
                        offset,
                        load_vector(scratch, offset + 1) + load_vector(scratch, offset + BLOCK_STRIDE * SIMD_WIDTH),
                    )
        for k in range(layer_count):
            for y in range(rows - 2 * BLOCK_STRIDE):
                _write_row(
                    scratch,
                    k * plane_size + (y + BLOCK_STRIDE) * _ROW_SIZE,
                    stack_size,
                    channel_count,
                    out[k, y, left:],
                )
