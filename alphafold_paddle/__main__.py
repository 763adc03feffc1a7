import sys

from alphafold_paddle.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
