"""The `shardctl` command, and `python -m shardctl`."""

import sys


def main() -> None:
    try:  # the imports take most of a short run, so Ctrl-C is likeliest to come here
        from shardctl.cli.main import main as run
    except KeyboardInterrupt:
        sys.exit(130)
    run()


if __name__ == "__main__":
    main()
