"""The same as `ccdd sample`. `python sample.py --help` lists the options."""

import sys

from ccdd.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
