"""Real data: digits and a network's outputs for them, patches of photographs, and embeddings of docstrings."""

import ast
import functools
import random
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = (".", "asyncio", "email", "importlib", "logging", "unittest")
CACHE = Path(__file__).parent.parent / "build"


def digits() -> Tensor:
    """1797 images of 8 × 8 pixels, from 0 to 1."""
    from sklearn.datasets import load_digits

    return torch.as_tensor(load_digits().data / 15, dtype=torch.float32).contiguous()


@functools.cache
def activations(steps: int) -> Tensor:
    """The 512 ReLU outputs of a classifier of the digits, after so many steps. Training draws each class together."""
    from sklearn.datasets import load_digits

    images, labels = digits(), torch.as_tensor(load_digits().target)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        body = torch.nn.Sequential(
            torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 512), torch.nn.ReLU()
        )
        model = torch.nn.Sequential(body, torch.nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return body(images).detach()


def patches(count: int, side: int) -> Tensor:
    """Distinct places in scikit-learn's two photographs, as rows of side² × 3 values from 0 to 1."""
    from sklearn.datasets import load_sample_images

    with torch.device("cpu"):
        photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
        windows = photos.unfold(1, side, 1).unfold(2, side, 1)
        places = torch.unravel_index(torch.randperm(windows.shape[:3].numel())[:count], windows.shape[:3])
        return windows[places].flatten(1) / 255


def _lines(paths: Iterable[Path]) -> set[str]:
    lines = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                lines.update((ast.get_docstring(node) or "").lower().splitlines())
    # The model ignores case and spacing, and equal rows would be another benchmark.
    return {" ".join(line.split()) for line in lines if len(line.split()) >= 6}


def _sentences(count: int) -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    sentences = _lines(path for package in PACKAGES for path in (library / package).glob("*.py"))
    if len(sentences) < count:
        sentences |= _lines((Path(torch.__file__).parent / "nn").rglob("*.py"))
        sentences |= _lines((Path(torch.__file__).parent / "distributed").rglob("*.py"))
    return random.Random(0).sample(sorted(sentences), count)


@torch.no_grad()
def _embed(sentences: list[str]) -> Tensor:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    sums = []
    for start in range(0, len(sentences), 64):
        batch = sentences[start : start + 64]
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=20, return_tensors="pt")
        sums.append((model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))


@functools.cache
def embeddings(count: int = 4096) -> Tensor:
    """Unit rows of 384 features. The first use downloads the model."""
    path = CACHE / f"minilm-{count}.pt"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        torch.save(_embed(_sentences(count)), path)
    return torch.load(path)
