"""The same as `ccdd evaluate`. `python evaluate.py --help` lists the options."""

import sys

from ccdd.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
