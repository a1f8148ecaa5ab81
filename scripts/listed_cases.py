"""Turns a file with one launch on each line into the cases that the recorders read."""

import json
import sys
from pathlib import Path

FOR_ALL = ["compile_topology_num_slices=1", "override_model_config=true", "attention=dot_product"]

for line in Path(sys.argv[1]).read_text().splitlines():
    print(json.dumps([*line.split(), *FOR_ALL]))
