"""HelixFold's entry point: the same as `alphafold-paddle train`."""

import sys

from alphafold_paddle.cli.main import entry_point

if __name__ == "__main__":
    entry_point(["train", *sys.argv[1:]])
