"""Prove the Triton kernels without Paddle. Run it from the checkout; nothing has to be installed but Triton.

compile   build every kernel for sm_80 and sm_90, with no GPU, and print the most shared memory that each takes
measure   on a GPU, with PyTorch: check each against float64, and time it beside PyTorch's fastest way
"""

import argparse
import json
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("compile", "measure"))
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()
    if args.mode == "compile":
        from utils.gpu_kernels.ahead_of_time import shared_memory

        print(json.dumps({f"sm_{capability}": shared_memory(capability) for capability in (80, 90)}, indent=1))
    else:
        from utils.gpu_kernels.measure import measure

        sys.exit(0 if measure(args.dtype, args.only) else 1)


if __name__ == "__main__":
    main()
