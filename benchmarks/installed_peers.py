"""Prints a `--peer` option for each peer whose library is installed, for `make bench`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

# Each script's library. The `bench` extra leaves out torch, which takes several GB.
_PEERS = {
    "dask_peer.py": "distributed",
    "ray_peer.py": "ray",
    "torch_rpc_peer.py": "torch",
    "tcp_peer.py": "numpy",
}


def main() -> None:
    for script, library in _PEERS.items():
        if find_spec(library):
            # The shell would split an absolute path at any space in it.
            print("--peer", os.path.relpath(Path(__file__).parent / "peers" / script))
        else:
            print(f"leaving out {script}: {library} is not installed", file=sys.stderr)


if __name__ == "__main__":
    main()
