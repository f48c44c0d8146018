"""Let another virtual environment use this one's torch, which with its CUDA libraries is gigabytes.

    python lend_torch.py VENV

Nothing else is lent, so what torch shares with other packages must still be declared and installed there.
"""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

venv = Path(sys.argv[1]).absolute()
(lent := venv / "lent").mkdir()
for distribution in distributions(path=[sysconfig.get_path("platlib")]):
    if distribution.name in ("torch", "triton") or distribution.name.startswith(("nvidia-", "cuda-")):
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (lent / entry).exists():  # NVIDIA's packages share a folder
                (lent / entry).symlink_to(distribution.locate_file(entry))
Path(sysconfig.get_path("purelib", vars={"base": venv}), "lent.pth").write_text(f"{lent}\n")
