"""A model on a volume: its links work, and none leads out of the volume."""

import json
import os

import pytest

from shardwright import sources
from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.quantity import MIB
from shardwright_gateway.model import load_model
from tests.support import tiny


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """With a hub's cache in it, and another model beside it."""
    root = tmp_path / "models"
    for module in (sources, sources.local):
        monkeypatch.setattr(module, "VOLUME_PATH", str(root))
    (snapshot := root / "cache/snapshots/main").mkdir(parents=True)
    for file in tiny.write(root / "cache/blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (root / "latest").symlink_to(snapshot)
    tiny.write(tmp_path / "models-of-others")
    return root


def load(path):
    return load_model(ModelRef.model_construct(source=f"pvc://claim/{path}"))


def test_links_work_inside_a_volume_and_lead_nowhere_else(volume):
    outside = volume.with_name("models-of-others")
    assert load("latest").profile == load("cache/snapshots/main").profile
    (volume / "away").symlink_to(outside)
    (volume / "up").symlink_to("..")
    (volume / "m.gguf").symlink_to(outside / "config.json")
    (volume / "gone").symlink_to(outside / "nothing")
    for path in ("away", "up/models-of-others", "../models-of-others", "m.gguf", "gone"):
        with pytest.raises(ModelError, match="leads out of the volume"):
            load(path)
    for name in ("config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"):
        (link := tiny.write(volume / f"with-{name}") / name).unlink(missing_ok=True)
        link.symlink_to(outside / name)
        with pytest.raises(ModelError, match=f"{name} of .* leads out of the volume"):
            load(f"with-{name}")
    (volume / "latest/linked").symlink_to(outside / "model.safetensors")
    os.mkfifo(volume / "latest/pipe")
    for name in (
        str(outside / "model.safetensors"),
        "../../../../models-of-others/model.safetensors",
        "linked",
        "pipe",
    ):
        (volume / "latest/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(ModelError, match=r"not a file beside it|leads out of the volume|not a plain file"):
            load("latest")


def test_a_link_that_appears_after_the_check_is_not_followed(volume, monkeypatch):
    source, resolve = sources.open_source(ModelRef(source="pvc://claim/cache/blobs")), os.path.realpath

    def resolve_and_swap(path):
        found = resolve(path)
        (volume / "cache/blobs").rename(volume / "aside")
        (volume / "cache/blobs").symlink_to(volume.with_name("models-of-others"))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", resolve_and_swap)
        with pytest.raises(ModelError, match=r"cannot read config\.json"):
            source.read("config.json", MIB)
