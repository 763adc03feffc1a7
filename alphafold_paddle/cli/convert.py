"""Convert weights between .npz (DeepMind), .pdparams (HelixFold), .safetensors and checkpoints."""

import argparse

from alphafold_paddle.cli.parsing import path
from alphafold_paddle.terminal import show, start_logging
from alphafold_paddle.weights.conversion import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=path, metavar="IN")
    parser.add_argument("target", type=path, metavar="OUT", help="its extension is its format; none for a checkpoint")
    parser.add_argument(
        "--model_name", metavar="NAME", help="check the weights against this preset or JSON, and record it"
    )
    parser.add_argument("--ema", action="store_true", help="take a checkpoint's average, and not its live weights")
    parser.add_argument("--unfused", action="store_true", help="keep q, k and v apart in a .pdparams")
    parser.add_argument("--force", action="store_true", help="write an .npz that AlphaFold would misread")


def run(args: argparse.Namespace) -> None:
    start_logging("WARNING")
    count = convert(args.source, args.target, args.model_name, ema=args.ema, fused=not args.unfused, force=args.force)
    show(f"Wrote {count:,} parameters to {args.target}")
