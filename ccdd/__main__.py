"""`python -m ccdd`, the same as the `ccdd` command."""

import sys

from ccdd.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
