#!/usr/bin/env python3
"""The Python that Spark starts in tests.

Spark gives a worker ten seconds to import PySpark and connect, which a busy machine can miss. So
this connects first, and hands PySpark the connection.
"""

import importlib
import os
import runpy
import socket
import struct
import sys


def main() -> None:
    port = os.environ.get("PYTHON_WORKER_FACTORY_PORT")
    if port is None or sys.argv[1:2] != ["-m"]:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    connection = socket.create_connection(("127.0.0.1", int(port)))
    stream, secret = connection.makefile("rwb", 65536), os.environ["PYTHON_WORKER_FACTORY_SECRET"]
    stream.write(struct.pack("!i", len(secret)) + secret.encode())
    stream.flush()
    assert stream.read(6).endswith(b"ok")
    del sys.path[0]  # This folder, whose `forebay.py` is not the package.
    worker = vars(importlib.import_module("pyspark.worker_util"))
    connect = worker["local_connect_and_auth"]

    def hand_over(*_: object) -> object:
        worker["local_connect_and_auth"] = connect
        return stream, connection

    worker["local_connect_and_auth"] = hand_over
    runpy.run_module(sys.argv[2], run_name="__main__")


if __name__ == "__main__":
    main()
