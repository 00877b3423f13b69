"""The peak FLOPs of GPUs, from their makers' data sheets, without sparsity."""

import re

PRECISIONS = ("bfloat16", "tf32", "float32")  # float16 runs as bfloat16 does, and 8 bits twice as fast
# TFLOP/s. The first pattern that is in a GPU's name counts. GeForce cards accumulate in float32 at these rates.
TFLOPS = {
    "GB200": (2500, 1250, 80),
    "B200": (2250, 1100, 75),
    "H[12]00 NVL": (835, 417, 60),
    "H[18]00 PCIe": (756, 378, 51),
    "G?H[128]00": (989, 495, 67),
    "H20": (148, 74, 44),
    "A[18]00": (312, 156, 19.5),
    "A40": (150, 75, 37.4),
    "A30": (165, 82, 10.3),
    "A10G": (70, 35, 35),
    "A10": (125, 62.5, 31.2),
    "L40S": (362, 183, 91.6),
    "L40": (181, 90.5, 90.5),
    "L4": (121, 60, 30.3),
    "V100-SXM2": (125, 15.7, 15.7),
    "V100-PCIE": (112, 14, 14),
    "T4": (65, 8.1, 8.1),
    "RTX A6000": (155, 77, 38.7),
    "RTX 5090$": (210, 105, 105),
    "RTX 4090$": (165, 82.6, 82.6),
    "RTX 3090$": (71, 35.6, 35.6),
    "MI300X": (1307, 654, 163),
}


def peak_flops(gpu: str, precision: str) -> float | None:
    """None for a GPU or a precision that is not known, and for a slice of a GPU."""
    rates = next((each for name, each in TFLOPS.items() if re.search(rf"\b{name}\b", gpu) and "MIG" not in gpu), None)
    is_eight_bits = precision.startswith("float8")
    column = "bfloat16" if precision == "float16" or is_eight_bits else precision
    return 1e12 * rates[PRECISIONS.index(column)] * (1 + is_eight_bits) if rates and column in PRECISIONS else None
