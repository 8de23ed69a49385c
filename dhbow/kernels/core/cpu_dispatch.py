"""Selection of the multiply-add instruction for the search's innermost loop, and of the data layout it requires."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import binding, ir

from dhbow.kernels.core.codegen import F32, I8, I16, I32, emit_call
from dhbow.kernels.core.jit import get_compile_target


@dataclass(frozen=True)
class CpuPath:
    """A multiply-add instruction and its constraints.

    Each 32-bit lane of a vector register belongs to one word and contains `lane_dims` of its quantized values.
    The instruction multiplies them by the corresponding values of a row, which are broadcast to all lanes, and adds
    the products to the lane's accumulators.
    """

    name: str
    lanes: int  # 32-bit lanes per register
    # A tile of tile_rows × tile_registers accumulator registers is sized to fill the register file.
    tile_rows: int
    tile_registers: int
    # (builder, accumulators, broadcast row values, word values) -> updated accumulators
    multiply_add: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    accumulator_dtype: type[np.number] = np.int32
    max_exact_sum: int = 2**31 - 1  # largest value that an accumulator represents exactly
    lane_dims: int = 4
    max_quantized_value: int = 127  # maximum magnitude
    row_zero_point: int = 0  # added to quantized rows if the instruction requires one unsigned operand
    max_segment_dims: int | None = None  # 16-bit accumulators are widened after at most this many dimensions
    relative_speed: float = 4  # approximate throughput, as a multiple of float32 multiply-add


def _emit_byte_view(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.bitcast(vector, ir.VectorType(I8, 4 * vector.type.count))


def _emit_vpdpbusd(builder: ir.IRBuilder, sums: ir.Value, row: ir.Value, words: ir.Value) -> ir.Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * words.type.count}"
    return emit_call(builder, name, sums.type, sums, _emit_byte_view(builder, row), _emit_byte_view(builder, words))


def _is_512_bits(vector: ir.Value) -> bool:
    return vector.type.count * vector.type.element.width == 512


def _emit_vpmaddubsw(builder: ir.IRBuilder, sums: ir.Value, row: ir.Value, words: ir.Value) -> ir.Value:
    # 16-bit accumulators need one multiplication per iteration, whereas 32-bit ones need two. Intermediate sums may
    # wrap around: quantization limits the norms, so every final sum is in range by the Cauchy-Schwarz inequality.
    name = "llvm.x86.avx512.pmaddubs.w.512" if _is_512_bits(sums) else "llvm.x86.avx2.pmadd.ub.sw"
    products = emit_call(builder, name, sums.type, _emit_byte_view(builder, row), _emit_byte_view(builder, words))
    return builder.add(sums, products)


def _emit_sdot(builder: ir.IRBuilder, sums: ir.Value, row: ir.Value, words: ir.Value) -> ir.Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return emit_call(builder, name, sums.type, sums, _emit_byte_view(builder, row), _emit_byte_view(builder, words))


def _emit_float_multiply_add(builder: ir.IRBuilder, sums: ir.Value, row: ir.Value, words: ir.Value) -> ir.Value:
    name = f"llvm.fmuladd.v{sums.type.count}f32"
    return emit_call(builder, name, sums.type, builder.bitcast(row, sums.type), builder.bitcast(words, sums.type), sums)


def emit_lane_sums(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """Convert a register of int16, int32 or float32 accumulators to one float32 per 32-bit lane."""
    if sums.type.element == F32:
        return sums
    if sums.type.element == I16:
        ones = sums.type([1] * sums.type.count)
        name = "llvm.x86.avx512.pmaddw.d.512" if _is_512_bits(sums) else "llvm.x86.avx2.pmadd.wd"
        sums = emit_call(builder, name, ir.VectorType(I32, sums.type.count // 2), sums, ones)
    return builder.sitofp(sums, ir.VectorType(F32, sums.type.count))


def select_cpu_path(triple: str, features: str) -> CpuPath:
    """Return the fastest path for an LLVM target triple and a feature list such as "+avx2,-avxvnni"."""
    enabled_features = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512vnni", "avx512bw"} <= enabled_features:
        return CpuPath(
            "avx512-vnni", lanes=16, tile_rows=6, tile_registers=4, multiply_add=_emit_vpdpbusd, row_zero_point=127
        )
    if {"avxvnni", "avx2"} <= enabled_features:
        return CpuPath(
            "avx-vnni", lanes=8, tile_rows=6, tile_registers=2, multiply_add=_emit_vpdpbusd, row_zero_point=127
        )
    if "avx2" in enabled_features:
        has_avx512 = "avx512bw" in enabled_features
        return CpuPath(
            "avx512" if has_avx512 else "avx2",
            lanes=16 if has_avx512 else 8,
            tile_rows=6,
            tile_registers=4 if has_avx512 else 2,
            multiply_add=_emit_vpmaddubsw,
            accumulator_dtype=np.int16,
            max_exact_sum=2**15 - 1,
            # vpmaddubsw saturates the sum of two products, which these values limit to 2 · 180 · 90 < 2^15.
            max_quantized_value=90,
            row_zero_point=90,
            max_segment_dims=208,
            relative_speed=3,
        )
    if "dotprod" in enabled_features:
        return CpuPath("arm-dotprod", lanes=4, tile_rows=6, tile_registers=4, multiply_add=_emit_sdot)
    return CpuPath(
        "portable",
        lanes=8 if "avx" in enabled_features else 4,
        tile_rows=6,
        tile_registers=2 if triple.startswith("x86") else 4,
        multiply_add=_emit_float_multiply_add,
        accumulator_dtype=np.float32,
        max_exact_sum=2**24,
        lane_dims=1,
        relative_speed=1,
    )


_INT8_DOT_PRODUCT_IR = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @product(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}"""


def _detect_cpu_path() -> CpuPath:
    """Return the fastest path for Numba's compilation target."""
    triple, cpu_name, features = get_compile_target()
    if triple.startswith(("aarch64", "arm64")):
        # On Arm, the list omits features that the CPU name implies, so test whether LLVM itself emits sdot.
        machine = binding.Target.from_triple(triple).create_target_machine(cpu_name, features)
        assembly = machine.emit_assembly(binding.parse_assembly(_INT8_DOT_PRODUCT_IR))
        features = "+dotprod" if "sdot" in assembly else ""
    return select_cpu_path(triple, features)


CPU_PATH = _detect_cpu_path()
