"""Cuts the packaged demo data from Fashion-MNIST: the first images of each class, as xz IDX files.

python scripts/cut_demo_data.py [DATA_ROOT]
"""

import lzma
import struct
import sys

import numpy as np

from fedgant.common.data.builtin import DEMO_FOLDER, open_builtin

CUTS = [("train", "train", 300), ("test", "t10k", 200)]


def write_idx(name, array):
    header = struct.pack(f">2xBB{array.ndim}I", 0x08, array.ndim, *array.shape)
    content = lzma.compress(header + array.astype(np.uint8).tobytes(), preset=6)
    (DEMO_FOLDER / f"{name}-idx{array.ndim}-ubyte.xz").write_bytes(content)


def main(root=None):
    for split, prefix, per_class in CUTS:
        source, _ = open_builtin("fashion-mnist", split, root)
        firsts = [np.flatnonzero(source.labels == label)[:per_class] for label in range(10)]
        chosen = np.sort(np.concatenate(firsts))
        write_idx(f"{prefix}-images", source.read(chosen)[:, 0])
        write_idx(f"{prefix}-labels", source.labels[chosen])


if __name__ == "__main__":
    main(*sys.argv[1:])
