"""Runs each config of a JSON file, as one process of a cluster."""

import json
import sys
from pathlib import Path

import crosstune

for config in json.loads(Path(sys.argv[1]).read_text()):
    crosstune.train(config)
