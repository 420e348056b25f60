"""The entry point, kept free of imports that take time."""

import faulthandler
import os
import signal


def main() -> None:
    # Until a command sets up its own handling, Ctrl-C ends the process without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR1)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it remarks on each peer that leaves
    from splitserve import cli

    cli.main()


if __name__ == "__main__":
    main()
