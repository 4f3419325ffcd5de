"""The broker's ceiling, a consumer that does nothing: discard URL QUEUE COUNT.

Prints the bytes that it received and the seconds that it took.
"""

import sys
import time

from bench.amqp_wire import drain

if __name__ == "__main__":
    url, queue, count = sys.argv[1:]
    started = time.monotonic()
    size = sum(map(len, drain(url, queue, int(count))))
    print(size, time.monotonic() - started)
