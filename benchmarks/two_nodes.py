"""ranks.py with one rank in each of two network namespaces, under MPICH, over TCP.

python benchmarks/two_nodes.py [halos] [collectives] ...
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

here = Path(__file__).parent
sys.path[:0] = [str(here.parent / "tests/support"), str(here.parent / "tests/comm")]

from test_nodes import NETWORK, NODES, UNSHARE, across_nodes  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    job = [*map(str, across_nodes(Path(folder), 1)), str(here / "ranks.py"), *sys.argv[1:]]
    environment = os.environ | NETWORK | {"FOLDER": folder}
    subprocess.run(
        [*UNSHARE, "bash", "-c", NODES + '"$@"', "bash", *job], env=environment, check=True
    )
