"""Runs an mq-bridge route until SIGTERM: bridge ROUTE_JSON."""

import signal
import sys

import mq_bridge

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    mq_bridge.Route.from_str(sys.argv[1]).start()
    signal.sigwait([signal.SIGTERM])
