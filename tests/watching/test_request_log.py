"""The logs of real processes."""

import json

from tests.support.clients import eventually

SECRET = "swordfish"


def test_json_logs_have_a_line_for_each_request_and_nothing_that_it_held(served):
    def ask(name, path, **options):
        headers = {"X-Request-Id": name, "Authorization": f"Bearer {SECRET}"}
        response = served.http.post(f"{path}?key={SECRET}", headers=headers, **options)
        assert response.headers["X-Request-Id"] == name
        eventually(lambda: f'"request_id": "{name}"' in served.log())  # it is written after the last byte is sent
        return response

    def lines():
        return [json.loads(line) for line in served.log().splitlines() if line.startswith("{")]

    for path in ("/health", "/status", "/metrics"):
        served.http.get(path, headers={"X-Request-Id": "poll"})
    body = {"prompt": SECRET, "max_tokens": 24, "temperature": 0}
    answer = ask("whole", "/v1/completions", json=body).json()["choices"][0]["text"]
    ask("stream", "/v1/completions", json=body | {"stream": True})
    ask("broken", "/v1/completions", content=f'{{"prompt": "{SECRET}')
    refusal = ask("refused", "/v1/chat/completions", json={"messages": [{"role": "user", "content": SECRET}]})
    assert SECRET in refusal.text
    ask("lost", f"/v1/{SECRET}")
    made = served.http.get("/v1/models", headers={"X-Request-Id": f"not sane {SECRET}"}).headers["X-Request-Id"]
    eventually(lambda: made in served.log())

    noted = [(line["request_id"], line["route"], line["status"]) for line in lines() if "route" in line]
    assert noted[-6:] == [
        ("whole", "/v1/completions", 200),
        ("stream", "/v1/completions", 200),
        ("broken", "/v1/completions", 400),
        ("refused", "/v1/chat/completions", 400),
        ("lost", "unknown", 404),
        (made, "/v1/models", 200),
    ]
    assert "poll" not in [line.get("request_id") for line in lines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines())
    assert sum(line["message"].startswith("loaded layers") for line in lines()) == 2
    assert not [text for text in (SECRET, answer, json.dumps(answer)[1:-1]) if text in served.log()]
