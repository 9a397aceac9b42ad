"""What logs hold when things go wrong. Each case has a process of its own, since logging is global."""

import json
import subprocess
import sys

import pytest

from shardwright.errors import ShardwrightError
from shardwright.runtime import logs

FAILURES = """
import asyncio, gc, logging, sys, threading
import httpx2
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from shardwright.runtime import logs
from shardwright_gateway.api.request_log import RequestLog

logs.configure(logs.LogOptions(sys.argv[1], "debug"), sees_prompts=True)
prompt, app = sys.argv[2], FastAPI()

def fail():
    try:
        {}[prompt]
    except KeyError as error:
        raise ExceptionGroup(prompt, [ValueError(prompt)]) from error

@app.post("/v1/fail")
async def route():
    fail()

async def main():
    transport = httpx2.ASGITransport(RequestLog(app, CollectorRegistry()))
    async with httpx2.AsyncClient(transport=transport, headers={"X-Request-Id": "r1"}) as client:
        response = await client.post("http://gateway/v1/fail", params={"q": prompt})
    print(response.status_code, response.headers["X-Request-Id"])
    asyncio.create_task(route())
    await asyncio.sleep(0)

asyncio.run(main())
gc.collect()
(thread := threading.Thread(target=fail)).start()
thread.join()
raise OSError('the port "control" is taken')
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_errors_keep_their_place_and_lose_their_text(form):
    done = subprocess.run([sys.executable, "-c", FAILURES, form, "swordfish"], capture_output=True, text=True)
    assert done.stdout == "500 r1\n"
    assert "swordfish" not in done.stderr
    assert [done.stderr.count(word) for word in ("KeyError", "ValueError", "ExceptionGroup")] == [3, 3, 3]
    assert logs.last_line(done.stderr[-200:]) == 'OSError: the port "control" is taken'
    if form == "text":
        assert "the request failed request_id=r1\n" in done.stderr
        return
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert [(line["level"], line["message"], line.get("request_id")) for line in lines] == [
        ("error", "the request failed", "r1"),
        ("warning", "request", "r1"),
        ("error", "Task exception was never retrieved", None),
        ("error", "a thread failed", None),
        ("critical", "the process cannot go on", None),
    ]
    assert "in fail" in lines[0]["traceback"]


def test_a_wrong_setting_names_the_right_ones():
    assert logs.LogOptions.read({logs.LEVEL_VARIABLE: "DEBUG", logs.FORMAT_VARIABLE: ""}) == logs.LogOptions(
        "text", "debug"
    )
    with pytest.raises(ShardwrightError, match="SHARDWRIGHT_LOG_FORMAT is 'xml'; set it to one of text, json"):
        logs.LogOptions.read({logs.FORMAT_VARIABLE: "xml"})
