"""`python -m satjax.main --config=configs/NAME.py`, which is the same as `satjax train`."""

import sys

from satjax.cli.app import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
