"""The GPUs that can be named as a target, described for XLA's compiler.

The figures of the H100, the H200, the B200 and the 80 GB A100 are those that OpenXLA publishes. The
L4's and the RTX 4090's are from NVIDIA's specifications, and its limits for compute capability 8.9.
The others' are approximate, and their memory is rounded down to allow for error correction.
"""

from typing import NamedTuple


class Card(NamedTuple):
    description: str
    memory_bytes: int


_DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024  threads_per_warp: 32
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  {generation}
  {card}
}}
platform_name: "CUDA"
device_description_str: "{name}"
"""

_TURING = """cuda_compute_capability { major: 7 minor: 5 }
  threads_per_core_limit: 1024  fpus_per_core: 64
  shared_memory_per_block_optin: 65536  shared_memory_per_core: 65536"""
_AMPERE = """cuda_compute_capability { major: 8 }
  threads_per_core_limit: 2048  fpus_per_core: 64
  shared_memory_per_block_optin: 166912  shared_memory_per_core: 167936"""
_ADA = """cuda_compute_capability { major: 8 minor: 9 }
  threads_per_core_limit: 1536  fpus_per_core: 128
  shared_memory_per_block_optin: 101376  shared_memory_per_core: 102400"""
_SMALL_AMPERE = _ADA.replace("minor: 9", "minor: 6")
_HOPPER = """cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  threads_per_core_limit: 2048  fpus_per_core: 128
  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472"""
_BLACKWELL = _HOPPER.replace("major: 9", "major: 10")


def _card(
    name: str, generation: str, cores: int, ghz: float, bandwidth: float, cache: int, memory: int
) -> Card:
    card = f"""core_count: {cores}  clock_rate_ghz: {ghz}  memory_bandwidth: {int(bandwidth)}
  l2_cache_size: {cache}  device_memory_size: {memory}"""
    description = _DESCRIPTION.format(name=f"NVIDIA {name}", generation=generation, card=card)
    return Card(description, memory)


_MIB = 2**20
GPUS = {
    "h100": _card("H100 80GB HBM3", _HOPPER, 132, 1.98, 3352.32e9, 50 * _MIB, 84_942_979_072),
    "a100": _card("A100-SXM4-80GB", _AMPERE, 108, 1.41, 2039e9, 40 * _MIB, 85_056_798_720),
    "h200": _card("H200 141GB HBM3e", _HOPPER, 132, 1.98, 4800e9, 50 * _MIB, 151_397_597_184),
    "b200": _card("B200", _BLACKWELL, 148, 1.965, 7672.32e9, 132_644_864, 191_502_876_672),
    "a100-40gb": _card("A100-SXM4-40GB", _AMPERE, 108, 1.41, 1555e9, 40 * _MIB, 40_300 * _MIB),
    "l40s": _card("L40S", _ADA, 142, 2.52, 864e9, 96 * _MIB, 45_400 * _MIB),
    "a10g": _card("A10G", _SMALL_AMPERE, 80, 1.71, 600e9, 6 * _MIB, 22_500 * _MIB),
    "t4": _card("T4", _TURING, 40, 1.59, 320e9, 4 * _MIB, 14_900 * _MIB),
    "l4": _card("L4", _ADA, 58, 2.04, 300e9, 48 * _MIB, 24 * 10**9),
    "rtx4090": _card("GeForce RTX 4090", _ADA, 128, 2.52, 1008e9, 72 * _MIB, 24 * 2**30),
}
