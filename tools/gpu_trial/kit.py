"""The wheels and the images that travel to the GPU machine."""

import collections
import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / ".gpu-trial"
ARCHIVES = {"cifar10": "cifar10.tar.xz", "photos": "photos.tar"}

PREINSTALLED = (
    "huggingface_hub",
    "numpy",
    "packaging",
    "pillow",
    "pytest",
    "pytorch-lightning",
    "pyyaml",
    "safetensors",
    "tensorboard",
    "tifffile",
    "timm",
    "torch",
    "torchvision",
    "tqdm",
)
PURE_PYTHON = ("antlr4-python3-runtime", "cloudpickle", "hydra-core", "lightly", "omegaconf")
COMPILED = ("imagecodecs", "simplejpeg")

_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
_TARGET = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]


def prepare(kit: Path, archives: Path) -> None:
    """Fill the kit with the images, and with wheels of the versions that are installed here."""
    for name in ARCHIVES.values():
        if not (archives / name).is_file():
            sys.exit(f"{archives / name} does not exist.\nGive --archives the folder that holds it.")
    wheels = kit / "wheels"
    # Two versions of one package would stop the installation.
    shutil.rmtree(wheels, ignore_errors=True)
    wheels.mkdir(parents=True)
    # `pip wheel` also builds those that are published only as source.
    subprocess.run([*_PIP, "wheel", "--no-deps", f"--wheel-dir={wheels}", *_pinned(PURE_PYTHON)], check=True)
    subprocess.run([*_PIP, "download", "--no-deps", *_TARGET, f"--dest={wheels}", *_pinned(COMPILED)], check=True)
    for name in ARCHIVES.values():
        shutil.copyfile(archives / name, kit / name)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"{kit} holds {size / 2**20:.1f} MiB. Copy it to the GPU machine with the repository.")


def _pinned(names: Sequence[str]) -> list[str]:
    return [f"{name}=={importlib.metadata.version(name)}" for name in names]


def install_wheels(kit: Path, packages: Path) -> None:
    """Install the kit's wheels into a folder of their own, once. A kit without wheels relies on the machine."""
    if not kit.is_dir():
        sys.exit(f"{kit} does not exist.\nMake it with `python -m tools.gpu_trial prepare`, and copy it here.")
    wheels = [str(path) for path in kit.glob("wheels/*.whl")]
    if packages.exists() or not wheels:
        return
    partial = Path(tempfile.mkdtemp(dir=packages.parent))
    subprocess.run([*_PIP, "install", "--no-index", "--no-deps", f"--target={partial}", *wheels], check=True)
    partial.rename(packages)


def unpack(kit: Path, name: str, data: Path, files_in_a_folder: int) -> Path:
    """Unpack an archive once, with at most that many files in each of its folders, and return where it is."""
    if not (data / name).exists():
        data.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=data) as partial, tarfile.open(kit / ARCHIVES[name]) as archive:
            archive.extractall(partial, _first_files(archive, files_in_a_folder), filter="data")
            Path(partial, name).rename(data / name)
    return data / name


def _first_files(archive: tarfile.TarFile, count: int) -> Iterator[tarfile.TarInfo]:
    taken: collections.Counter[Path] = collections.Counter()
    for member in archive:
        folder = Path(member.name).parent
        if member.isfile() and taken[folder] < count:
            taken[folder] += 1
            yield member
