"""The commands. This is the only package that imports both the server and the client."""

import os
import sys

# gRPC reads this as it loads. Its own log lines would bury the one message that explains an error.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
if sys.platform == "darwin":
    # gRPC's own resolver misses the names that only a VPN's DNS knows.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
# pydantic would search every installed package for plugins, and show them what it reads.
os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
