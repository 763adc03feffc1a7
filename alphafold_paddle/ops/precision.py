"""The precision policy. `paddle.amp` does nothing on CPUs, so one explicit policy serves both devices.

The parameters that take gradients are always the fp32 master weights; a bf16 product rounds them as it
reads them. Norm statistics, softmax, the structure module, heads and losses are fp32 under every policy.
"""

import enum

import paddle


class Precision(enum.Enum):
    FP32 = "fp32"
    BF16_O1 = "bf16 O1"  # the trunk's matrix products take bf16 operands
    BF16_O2 = "bf16 O2"  # and its activations, and their gradients, are stored in bf16

    @classmethod
    def from_flags(cls, precision: str, amp_level: str) -> "Precision":
        return cls(precision if precision == "fp32" else f"{precision} {amp_level}")

    @property
    def bf16_products(self) -> bool:
        return self is not Precision.FP32

    @property
    def activations(self) -> paddle.dtype:
        return paddle.bfloat16 if self is Precision.BF16_O2 else paddle.float32
