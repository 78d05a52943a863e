"""The entry point of `python -m purejaxdqn.train`, an alias of `purejaxdqn train`."""

import sys

from purejaxdqn.cli.main import run_and_exit

if __name__ == "__main__":
    run_and_exit(["train", *sys.argv[1:]])
