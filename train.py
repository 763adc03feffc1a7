"""HelixFold's entry point: the same as `alphafold-paddle train`."""

import sys

from alphafold_paddle.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
