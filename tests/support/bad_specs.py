"""Specs that both the API server and the command line must refuse, each with words that both messages have."""

MODEL = {"source": "hf://owner/model"}
GOOD_SOURCES = [
    "hf://owner/model/",
    "hf://owner/model-GGUF/Q4_K_M/model-00001-of-00002.gguf",
    "hf://owner/model-GGUF:UD-Q4_K_XL",
    "https://huggingface.co/owner/model-GGUF/blob/main/model.gguf",
    "https://models.example:8443/llama/",
    "https://models.example/a@b/m.gguf?signature=a/b%2Bc&by=me@example",
    "pvc://claim",
    "pvc://claim/my models/m.gguf",
    "file:///models/m.GGUF",
]


def _shards(*ranges):
    keys = ("layerStart", "layerEnd")
    return {"model": MODEL, "shards": [dict(zip(keys, span, strict=False)) for span in ranges]}


def _draft(source, draft):
    return {"model": {"source": source, "draft": {"source": draft}}}


GOOD_DRAFTS = [
    _draft("pvc://claim", "pvc://claim/small.gguf"),
    _draft("pvc://claim/m", "hf://owner/small-GGUF:Q8_0"),
    _draft("hf://owner/model", "https://a.example/small.gguf?signature=a"),
    _draft("https://a.example/m.gguf", "https://a.example/small.gguf"),
]
BAD_SPECS = [
    ({"model": MODEL, "placement": {"shardCont": 3}}, "shardCont"),
    ({"placement": {"shardCount": 3}}, "spec.model"),
    ({"model": {"source": "owner/model"}}, "source must be hf://owner/repo"),
    ({"model": {"source": "hf://owner/model/model.bin"}}, "hf://owner/repo/file.gguf"),
    ({"model": {"source": "hf://owner/model:"}}, "hf://owner/repo:Q4_K_M"),
    ({"model": {"source": "http://models.example/m.gguf"}}, "https://host/path"),
    ({"model": {"source": "https://user:secret@models.example/m.gguf"}}, "must not hold a user or password"),
    ({"model": {"source": "hf://owner/model/a\nb.gguf"}}, "control character"),
    ({"model": {"source": "pvc://claim/../etc"}}, "must not contain '..'"),
    ({"model": MODEL | {"querySecretRef": {"name": "a"}}}, "querySecretRef is for an https:// source"),
    ({"model": {"source": "https://a.example/m?a", "querySecretRef": {"name": "a"}}}, "no query of its own"),
    (_draft(MODEL["source"], "owner/small"), "source must be hf://owner/repo"),
    (_draft(MODEL["source"], "https://user:secret@models.example/m.gguf"), "must not hold a user or password"),
    (_draft("pvc://claim/m", "pvc://claim/../etc"), "must not contain '..'"),
    (_draft("pvc://claim/m", "pvc://claim2/small"), "must be on the claim of model.source"),
    (_draft("hf://claim/m", "pvc://claim/small"), "must be on the claim of model.source"),
    (_draft("https://a.example/m", "https://a.example.org/small"), "both are sent the same credentials"),
    ({"model": MODEL, "service": {"type": "ExternalName"}}, "LoadBalancer"),
    ({"model": MODEL, "service": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}, "is for the type LoadBalancer"),
    ({"model": MODEL, "service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.1"]}}, "should match"),
    ({"model": MODEL, "placement": {"shardCount": 0}}, "greater than or equal to 1"),
    ({"model": MODEL, "placement": {"shardCount": "3"}}, "integer"),
    ({"model": MODEL, "placement": {"strategy": "Quickest"}}, "Proportional"),
    (_shards((0, 16), (0, 16)), "must not overlap"),  # P7
    (_shards((0, 10), (12, 30)), "leave a gap"),
    (_shards((1, 30)), "the first starts at 0"),
    (_shards((0, 16), ()), "to all shards or to none"),
    (_shards((0,)), "come together"),
    (_shards((0, 16), (16, 16)), "layerStart must be below layerEnd"),
    ({"model": MODEL, "shards": [{"name": "a"}, {"name": "a"}]}, "names must differ"),
    (_shards((0, 30)) | {"placement": {"shardCount": 2}}, "differs from the number of shards"),
    ({"model": MODEL, "quantization": {"preferred": "Int4", "minimum": "Int8"}}, "minimum must not be better"),
    ({"model": MODEL, "quantization": {"int4Below": 0.99}}, "int4Below must not be above"),
    ({"model": MODEL | {"maxSeqLen": 4096}, "cacheTokens": 1024}, "cacheTokens must be at least"),
    ({"model": MODEL, "replicas": -1}, "greater than or equal to 0"),
    ({"model": MODEL, "replicas": 2, "shards": [{"node": "a"}]}, "replicas run on separate nodes"),
    ({"model": MODEL, "parallelism": {"groupSize": 2}}, "groupSize is for the modes Tensor and Hybrid"),
    ({"model": MODEL, "parallelism": {"mode": "Hybrid"}, "placement": {"shardCount": 3}}, "a multiple of it"),
    ({"model": MODEL, "parallelism": {"mode": "Tensor", "groupSize": 3}, "shards": [{}, {}]}, "must be groupSize"),
    (_shards((0, 16), (16, 30)) | {"parallelism": {"mode": "Tensor"}}, "share their layers"),
    ({"model": MODEL, "pods": {"cpu": "lots"}}, "spec.pods.cpu"),
    ({"model": MODEL, "pods": {"env": [{"name": "A", "value": "", "valueFrom": {}}]}}, "not both"),
]
