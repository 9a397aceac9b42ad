"""No request, however wrong, ends a process or disturbs a stream."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.keyed import (
    CHAT,
    KEY,
    TEXT,
    calls,
    post,
    schema,
    serving,  # noqa: F401
    undisturbed,
)

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "20")  # for each route

WRONG = [
    *({"prompt": [token]} for token in (tiny.VOCAB_SIZE, -1, 2**31, 2**64, 1.5, None)),
    *({"prompt": empty} for empty in ("", [], [[]], [""], None)),
    *({key: float(value)} for key in ("temperature", "top_p", "min_p") for value in ("nan", "inf", "-1")),
    *({"logit_bias": bias} for bias in ({"1": float("nan")}, {str(2**32): 1}, {"-1": 1})),
    *({key: "\ud800"} for key in ("prompt", "stop", "cache_salt")),
    {"top_k": 2**31},
    b'{"prompt": "\xff"}',
    b"",
]
# Odd, but they have a meaning.
ODD = [
    {"prompt": [tiny.VOCAB_SIZE - 1], "echo": True, "logprobs": 20},  # which has no text
    {"prompt": "\0", "seed": -(10**40), "max_tokens": 10**40, "stop_token_ids": [-1, 10**40], "stop": ""},
    {"temperature": 5e-324, "top_p": 5e-324, "min_p": 1, "top_k": 2**31 - 1, "max_tokens": 4},
    {"temperature": 1e-38, "top_p": 0, "repetition_penalty": 0.01, "max_tokens": 4, "logprobs": 1},
    {"logit_bias": dict.fromkeys(range(tiny.VOCAB_SIZE), -100), **schema({"const": "é"}), "max_tokens": 9},
]
WRONG_CHATS = [
    {"messages": [{"role": "user", "content": "\udc00"}]},
    {"messages": [{"role": "user", "content": ""}], "add_generation_prompt": False},
    {"messages": []},
    calls("[1]"),
    {"tools": [{"function": {"name": "f", "parameters": {"maximum": float("nan")}, "strict": True}}]},
]


def test_no_wrong_request_ends_a_process_or_disturbs_a_stream(served):
    with undisturbed(served):
        for path, bodies, status in [(TEXT, WRONG, 400), (TEXT, ODD, 200), (CHAT, WRONG_CHATS, 400)]:
            for body in bodies:
                response = post(served, path, body)
                assert response.status_code == status, (body, response.text)
        assert post(served, CHAT, calls('{"a": "\\ud800"}')).status_code == 200


@pytest.mark.timeout(0 if "FUZZ_EXAMPLES" in os.environ else 240)
@pytest.mark.slow
def test_schemathesis_finds_no_500_and_nothing_that_the_document_denies(served, tmp_path):
    paths = served.http.get("/openapi.json").json()["paths"]
    assert {path for path in paths if "post" in paths[path]} == {CHAT, TEXT, "/tokenize", "/detokenize"}
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    phases = "coverage,fuzzing" if "FUZZ_EXAMPLES" in os.environ else "fuzzing"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json", "--checks", checks]
    command += ["--seed", os.environ.get("FUZZ_SEED", "1"), "--max-examples", EXAMPLES, "--phases", phases]
    command += [
        "--header",
        f"Authorization: Bearer {KEY}",
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "120",
    ]
    answered = served.metric("first_token_seconds_count")
    with undisturbed(served):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
        print(done.stdout, done.stderr, served.http.get("/metrics").text)
        assert done.returncode == 0
    assert served.metric("first_token_seconds_count") > answered
