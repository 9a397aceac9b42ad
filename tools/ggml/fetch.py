"""Fetches the source package that carries ggml, from the index that pip is configured with, and prints its path.

python tools/ggml/fetch.py FOLDER
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

PIN = Path(__file__).with_name("source.txt")


def fetch(folder: Path) -> Path:
    """The pinned archive: the one that SHARDWRIGHT_GGML_SOURCE names, or one that is downloaded into `folder` once."""
    requirement, sha256 = PIN.read_text().splitlines()[-1].split(" --hash=sha256:")
    name, version = requirement.split("==")
    if given := os.environ.get("SHARDWRIGHT_GGML_SOURCE"):
        if not Path(given).is_file():
            raise SystemExit(f"SHARDWRIGHT_GGML_SOURCE names {given}, which is no file. Give the archive's full path.")
        if _sha256(Path(given)) != sha256:
            raise SystemExit(
                f"SHARDWRIGHT_GGML_SOURCE names {given}, which is not the source package of {requirement}: "
                f"its SHA-256 is not {sha256}. tools/ggml/fetch.py fetches the right one."
            )
        return Path(given)

    archive = folder / f"{name.replace('-', '_')}-{version}.tar.gz"
    if archive.is_file() and _sha256(archive) == sha256:
        return archive
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    pinned = ["--no-binary", name, "--require-hashes", "--requirement", str(PIN)]
    if subprocess.run([*download, *pinned, "--dest", str(folder)], stdout=sys.stderr).returncode:
        raise SystemExit(
            f"ggml's source, which is in the source package of {requirement}, cannot be fetched; pip's reason is "
            "above. Name an index in pip's configuration or PIP_INDEX_URL, or the archive in SHARDWRIGHT_GGML_SOURCE."
        )
    return archive


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print(fetch(Path(sys.argv[1])))
