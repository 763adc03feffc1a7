"""HelixFold's entry point: the same as `alphafold-paddle train`."""

import sys

from alphafold_paddle.cli.main import leave, main

if __name__ == "__main__":
    leave(main(["train", *sys.argv[1:]]))
