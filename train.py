"""The same as `ccdd train`. `python train.py --help` lists the options."""

import sys

from ccdd.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
