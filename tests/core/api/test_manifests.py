import json

import pytest
import yaml

from shardwright.api import crd
from shardwright.api.documents import MAX_FILE_BYTES, read_objects
from shardwright.api.manifest import parse_spec, read_manifest
from shardwright.api.plan import ModelRef, PlannedDraft
from shardwright.api.status import Status
from shardwright.errors import ShardwrightError, SpecError
from tests.support.bad_specs import BAD_SPECS, GOOD_DRAFTS, GOOD_SOURCES
from tests.support.manifests import EXAMPLE, ROOT

TEXT = EXAMPLE.read_text()
BODY = yaml.safe_load(TEXT)
SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}}


@pytest.mark.parametrize("folder", ["crds", "helm/shardwright/files"])
def test_the_crd_is_what_the_types_generate(folder):
    assert (ROOT / folder / "inferenceclusters.yaml").read_text() == crd.render(), "run make crd"


def fields(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}{name}", field
        yield from fields(field, f"{path}{name}.")


def test_every_field_has_a_description_and_the_spec_is_in_the_manual():
    found = dict(fields(crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))
    assert [path for path, field in found.items() if not field.get("description")] == []
    manual = (ROOT / "docs" / "spec.md").read_text()
    names = [path.split(".")[1:] for path in found if path.startswith("spec.") and path.count(".") <= 2]
    assert [steps for steps in names if steps[-1] not in manual] == []


@pytest.mark.parametrize(("spec", "cause"), BAD_SPECS)
def test_a_bad_spec_is_refused_with_its_cause(spec, cause):
    with pytest.raises(SpecError) as refusal:
        parse_spec(spec)
    assert cause in str(refusal.value)


@pytest.mark.parametrize("source", GOOD_SOURCES)
def test_every_form_of_source_is_taken(source):
    assert parse_spec({"model": {"source": source}}).model.source == source


@pytest.mark.parametrize("spec", GOOD_DRAFTS)
def test_a_draft_may_be_wherever_the_pods_can_read_it(spec):
    assert parse_spec(spec).draft.source == spec["model"]["draft"]["source"]


def test_a_signature_is_kept_from_clients_and_from_refusals():
    plan = Status.read(json.loads((ROOT / "tests" / "stored" / "status-1.json").read_text())).plan
    plan = plan.model_copy(update={"model": ModelRef(source="https://models.example/m.gguf?sig=secret")})
    draft = PlannedDraft(model=plan.model, layers=1, weights="Full", max_seq_len=1, memory_bytes=1)
    shown = plan.model_copy(update={"draft": draft}).shown()
    assert shown.model.source == shown.draft.model.source == "https://models.example/m.gguf"
    with pytest.raises(SpecError, match=r"not 'http://models\.example/m\.gguf'$"):
        parse_spec({"model": {"source": "http://models.example/m.gguf?sig=secret"}})


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"---\n# nothing\n---\n{yaml.dump(SECRET)}---\n{TEXT}  quantization:\n---\n".encode(),
        json.dumps(BODY, indent="\t").encode("utf-8-sig"),
        yaml.dump({"kind": "List", "items": [SECRET, BODY | {"status": {"observedGeneration": 1}}]}).encode(),
    ],
    ids=["windows", "powershell", "documents", "json", "list"],
)
def test_a_manifest_works_as_people_save_it(tmp_path, saved):
    (tmp_path / "saved").write_bytes(saved)
    assert read_manifest(str(tmp_path / "saved")) == read_manifest(str(EXAMPLE))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds nothing"),
        ("just words", "where a Kubernetes object should be"),
        (TEXT.replace("  model:", "\tmodel:"), r"line 7.*'\\tmodel:'"),
        (TEXT.replace("shardCount", "shard_count"), "did you mean shardCount"),
        (TEXT.replace("v1alpha1", "v1"), "apiVersion must be"),
        (TEXT.replace("name: smollm", "name: Smol.LM"), "metadata.name must be"),
        (TEXT + "useGpu: false\n", "indented under spec"),
        (TEXT.replace("  placement:", "    revision: 1234567\n  placement:"), "in quotes"),
        (f"{TEXT}---\n{TEXT}", "exactly one"),
        (TEXT + "  placement: {}\n", "placement stands twice"),
        (TEXT + "  useGpu: !!bool x\n", "does not suit its type"),
        (BOMB, "aliases repeat"),
        ("a: " + "[" * 100_000, "nesting depth"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(SpecError, match=message):
        read_manifest(str(tmp_path / "bad"))


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(SpecError, match="limit of 64"):
        read_objects(str(tmp_path / "large"))


def test_every_example_is_valid():
    examples = sorted((ROOT / "examples").glob("*.yaml"))
    assert {path.name for path in examples} >= {"smollm2.yaml", "llama-70b.yaml", "by-hand.yaml"}
    assert all(read_manifest(str(path)).name for path in examples)


def test_a_stored_status_of_format_1_opens_whole():
    stored = json.loads((ROOT / "tests" / "stored" / "status-1.json").read_text())
    assert Status.read(stored).to_json() == stored
    with pytest.raises(ShardwrightError, match="later version"):
        Status.read(stored | {"formatVersion": 99})
