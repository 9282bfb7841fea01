"""Is it worth joining? Trains on each site alone, on all federated, and on their pooled data.

    python examples/alone_or_together.py examples/sites.yaml sites/north sites/south sites/east

The config needs a data.test, which all the runs are measured on. Each run has the same model, seed
and number of passes over its images. To pool the images you must hold them all, so try this on
public data that is split as yours is.
"""

import subprocess
import sys
import time
from pathlib import Path

from torch.utils.data import ConcatDataset
from torchvision.datasets import ImageFolder

from fedgant import api

config, *sites = map(Path, sys.argv[1:])
images = {site.name: ImageFolder(site) for site in sites}
setups = {f"{name} alone": {name: images[name]} for name in images}
setups |= {"federated": images, "pooled": {"pooled": ConcatDataset(images.values())}}

parent = Path("runs", time.strftime("alone-or-together-%Y%m%d-%H%M%S"))
for label, data in setups.items():
    changes = {"federation.clients": len(data), "scoring.evidence": "none"}
    api.run(config, changes, data=data, out=parent / label)

folders, figure = [parent / label for label in setups], parent / "comparison.png"
compare = [sys.executable, "-m", "fedgant.cli", "compare", *folders, "--output", figure]
subprocess.run(compare, check=True)
