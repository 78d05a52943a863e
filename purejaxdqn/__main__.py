"""The entry point of `python -m purejaxdqn COMMAND`."""

from purejaxdqn.cli.main import run_and_exit

if __name__ == "__main__":
    run_and_exit()
