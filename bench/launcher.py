"""Runs a command and writes down what it cost: launcher.py RESULT_FILE COMMAND...

Linux counts a parent's memory into its child's peak, so the parent has to be as small as this.
SIGTERM is passed on to the command.
"""

import os
import signal
import sys
import time

if __name__ == "__main__":
    result, *command = sys.argv[1:]
    started = time.monotonic()
    pid = os.posix_spawnp(command[0], command, os.environ)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(pid, signal.SIGTERM))
    _, status, usage = os.wait4(pid, 0)
    ended = time.monotonic()
    with open(result, "w") as file:
        print(started, ended, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
