"""Message classes from `.proto` files, by Google's own compiler and library."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def descriptor_set(root: Path, name: str) -> Path:
    """Compile the file `name` below `root`, with all that it imports."""
    out = (root / name).with_suffix(".binpb")
    flags = [f"-I{root}", "--include_imports", f"--descriptor_set_out={out}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, name], check=True)
    return out


def message_class(descriptors: Path, name: str) -> Any:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
