"""The weight cache: what it spares, whom it serves, how it stays bounded, and how it fails."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwright.errors import ModelError
from shardwright.quantity import GIB, MIB
from shardwright.sources.disk_cache import quota
from shardwright.sources.disk_cache.cache import CacheEntry, DiskCache
from shardwright.sources.disk_cache.entries import BLOCK
from shardwright.sources.http import client, parallel
from tests.support.hub import commit_of
from tests.support.manifests import ROOT
from tests.support.remote import DATA, FILE, REPOSITORY, fetch, opened

KEY = "0" * 32
quick = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def entries(cache):
    """List the cache's entries for ranges, in the order of their bytes."""
    return sorted(cache.glob("v1/*/*-*"), key=lambda path: int(path.name.partition("-")[0]))


def taken(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def put(store, start, data):
    writer = store.writer(KEY, start, start + len(data))
    assert writer.add(data)
    writer.close()


def take_down(server):
    server.interfere = lambda request: (503, {})


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_warm_restart_fetches_nothing(hub, honours_range):
    hub.honours_range = honours_range
    assert fetch() == DATA
    hub.reset()
    assert fetch() == DATA
    assert {request.range for request in hub.log} == {"bytes=0-0"}


def test_ranges_that_overlap_fetch_each_byte_once_and_no_other(hub):
    for start, end in [(1_000_003, 2_000_000), (3_000_000, 3_000_017), (1_500_000, 4_000_000), (7, 4_000_001)]:
        assert fetch(start=start, end=end) == DATA[start:end]
    assert hub.fetched() == 4_000_001 - 7


def test_a_load_that_is_called_off_keeps_what_it_has(hub):
    with opened() as source:
        chunks = source.stream(FILE, 0, len(DATA))
        got = len(next(chunks))
        chunks.close()
        take_down(hub)
        assert source.peek(FILE, 0, got) == DATA[:got]


def test_a_new_commit_or_signature_of_the_same_file_fetches_nothing(hub, web):
    hub.cdn = web
    assert fetch(revision="v1") == fetch(revision="v2") == DATA
    assert fetch(f"{web.source}?signature=1") == fetch(f"{web.source}?signature=2") == DATA
    assert web.fetched() == 2 * len(DATA)  # once as the hub's file, once as its own


def test_a_gated_model_in_the_cache_is_not_for_those_whom_the_hub_refuses(hub, monkeypatch):
    hub.token, commit = "secret", commit_of("main")
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert fetch() == DATA
    for token in ("", "another"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(ModelError, match="tokenSecretRef"):
            fetch(commit=commit)
    take_down(hub)
    with pytest.raises(ModelError, match="HTTP 503"):
        fetch(commit=commit)
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert fetch(commit=commit) == DATA

    hub.interfere, hub.token = lambda request: None, "a new one"
    with pytest.raises(ModelError, match="tokenSecretRef"):
        fetch()
    take_down(hub)
    with pytest.raises(ModelError, match="HTTP 503"):  # the refusal is remembered
        fetch(commit=commit)


def test_no_secret_is_stored(hub, web, cache, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush")
    hub.cdn, web.signature = web, "signature=hush"
    assert fetch(end=10) == fetch(f"{web.source}?signature=hush", end=10)
    assert not [path for path in cache.rglob("*") if b"hush" in (path.read_bytes() if path.is_file() else bytes(path))]
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("kind", ["hub", "web"])
def test_a_restart_needs_no_server(hub, web, waits, caplog, kind):
    name, server = (REPOSITORY, hub) if kind == "hub" else (web.source, web)

    def load(**more):
        with opened(name, **more) as source:
            return source.read("config.json", 9), source.read("none", 9), source.peek(FILE, 9, 99), source.commit

    first = load()
    take_down(server)
    server.reset()
    assert load(commit=first[-1]) == first
    assert (len(server.log), waits) == (1, [])
    assert "cannot be reached, so the cache is used" in caplog.text
    if kind == "hub":
        assert load() == first
    else:  # nothing says which version is wanted
        with pytest.raises(ModelError, match="HTTP 503"):
            load()
    with pytest.raises(ModelError, match="HTTP 503"):
        fetch(name, commit=first[-1])  # more than it holds


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: flip(path, BLOCK + 5),
        lambda path, other: flip(path, -1),
        lambda path, other: os.truncate(path, 1000),
        lambda path, other: os.truncate(path, 0),
        lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
        lambda path, other: shutil.copy(other, path),
    ],
    ids=["a bit", "its checksum", "cut", "empty", "zeros", "misplaced"],
)
def test_a_damaged_entry_alone_is_fetched_again(hub, cache, caplog, damage):
    fetch()
    damage(*entries(cache)[1:3])
    hub.reset()
    assert fetch() == DATA
    assert 0 < hub.fetched() <= len(DATA) / parallel.PARALLEL_REQUESTS
    assert len(warnings(caplog)) == 1
    assert "is damaged" in caplog.text
    hub.reset()
    assert (fetch(), hub.fetched()) == (DATA, 0)


def test_a_cache_of_rubbish_still_loads(hub, cache):
    fetch()
    stuck = entries(cache)[0]
    for path in cache.rglob("*"):
        if path.is_file():
            path.write_bytes(b"\xff rubbish")
    stuck.unlink()
    (stuck / "cannot be removed").mkdir(parents=True)
    for name in ("5-5", "9-3", "007-9", f"0-{10**17}", "x"):
        stuck.with_name(name).touch()
    assert fetch() == DATA


def test_a_cache_that_is_deleted_during_a_load_comes_back(hub, cache):
    fetch(end=3_000_000)
    with opened() as source:
        chunks = source.stream(FILE, 0, len(DATA))
        first = next(chunks)
        shutil.rmtree(cache)
        assert first + b"".join(chunks) == DATA
    assert entries(cache)


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_disk_that_fills_in_the_middle_of_a_write_warns_once(hub, cache, caplog, monkeypatch, honours_range):
    hub.honours_range, write, left = honours_range, os.pwrite, [1_500_000]

    def pwrite(descriptor, data, offset):
        if left[0] <= 0:
            raise OSError(28, "No space left on device")
        left[0] -= (done := write(descriptor, data[: left[0]], offset))
        return done

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        assert fetch() == DATA
    (warning,) = warnings(caplog)
    assert f"{cache}: No space left on device. The load goes on" in warning
    assert not list(cache.rglob("*.draft"))
    assert fetch() == DATA
    assert len(warnings(caplog)) == 1  # nothing damaged was left


def test_the_last_of_the_disk_is_left_alone(hub, cache, caplog, monkeypatch):
    fetch(end=1000)
    monkeypatch.setenv("SHARDWRIGHT_CACHE_RESERVE", "100%")
    assert fetch() == DATA
    (warning,) = warnings(caplog)
    assert "under 100% of the disk is free" in warning
    assert [path.name for path in entries(cache)] == ["0-1000"]  # removing it would not have helped


def test_old_entries_are_evicted_when_the_disk_runs_low(cache, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=10 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10 * MIB - taken(cache)))
    store = DiskCache(cache, GIB, 50)
    for index in range(10):
        put(store, index * MIB, DATA[:MIB])
        assert taken(cache) <= 5 * MIB
    assert len(entries(cache)) >= 3


@pytest.mark.parametrize("obstacle", ["a file", "a frozen process"])
def test_a_cache_that_cannot_be_written_warns_once(hub, cache, caplog, monkeypatch, obstacle):
    monkeypatch.setattr(quota, "LOCK_SECONDS", 0.02)
    path = cache if obstacle == "a file" else cache / "v1" / "used"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as handle:
        fcntl.flock(handle, fcntl.LOCK_EX)
        assert fetch() == DATA
    (warning,) = warnings(caplog)
    assert f"cannot write to the weight cache in {cache}" in warning


def test_the_least_recently_used_goes_first(cache):
    store = DiskCache(cache, int(3.5 * MIB), 0)
    for index in range(3):
        put(store, index * MIB, DATA[:MIB])
        os.utime(entries(cache)[index], (index, index))
    assert b"".join(store.read(CacheEntry(KEY, 0, MIB), 0, 9)) == DATA[:9]
    (cache / "v1" / "not ours").mkdir()
    (cache / "v1" / "not ours" / "kept").touch()
    put(store, 3 * MIB, DATA[:MIB])
    assert [int(path.name.partition("-")[0]) // MIB for path in entries(cache)] == [0, 2, 3]
    assert (cache / "v1" / "not ours" / "kept").exists()


def test_processes_share_a_cache_that_is_too_small_and_clear_up_after_one_that_was_killed(hub, cache, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE_SIZE", "2Mi")
    script = """if True:
        import os, signal, sys
        from tests.support.remote import DATA, FILE, fetch, opened
        if not (victim := os.fork()):
            with opened() as source:
                for _ in source.stream(FILE, 0, len(DATA)):
                    os.kill(os.getpid(), signal.SIGKILL)
        print(os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]), flush=True)
        sys.stdin.readline()
        for start in range(3):
            if not os.fork():
                os._exit(fetch(start=start * 999_999) != DATA[start * 999_999 :])
        sys.exit(any([os.wait()[1] for _ in range(3)]))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as process:
        assert int(process.stdout.readline()) == -signal.SIGKILL
        assert list(cache.rglob("*.draft"))
    assert process.returncode == 0
    assert not list(cache.rglob("*.draft"))
    assert taken(cache) <= 2 * MIB
    assert entries(cache)[-1].name.endswith(f"-{len(DATA)}")
    # Their unfinished entries for one range each took space and became one entry, so how full they left it is chance.
    assert fetch() == DATA
    assert MIB < taken(cache) <= 2 * MIB


@pytest.mark.parametrize("cached", [True, False])
def test_memory_is_bounded_however_far_downloads_could_run_ahead(hub, files, monkeypatch, cached):
    if not cached:
        monkeypatch.setenv("SHARDWRIGHT_CACHE", "off")
    os.truncate(files / FILE, 48 * MIB)
    with opened() as source:
        source.peek(FILE, 0, 9)
        tracemalloc.start()
        try:
            assert sum(map(len, source.stream(FILE, 0, 48 * MIB))) == 48 * MIB
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < (3 if cached else 5) * MIB


def test_where_the_cache_is(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("SHARDWRIGHT_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    fetch(end=9)
    assert [path.name for path in tmp_path.iterdir()] == ["files"]
    monkeypatch.delenv("SHARDWRIGHT_CACHE")
    fetch(end=9)
    assert entries(tmp_path / "home" / ".cache" / "shardwright")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    fetch(end=9)
    assert entries(tmp_path / "xdg" / "shardwright")


@pytest.mark.parametrize(("name", "value"), [("SIZE", "100GB"), ("SIZE", "-1"), ("RESERVE", "101"), ("RESERVE", "1Gi")])
def test_a_bad_setting_is_named(hub, monkeypatch, name, value):
    monkeypatch.setenv(f"SHARDWRIGHT_CACHE_{name}", value)
    with pytest.raises(ModelError, match=f"SHARDWRIGHT_CACHE_{name}: '{value}' is not"):
        opened()


def test_a_stored_cache_of_format_1_opens_whole(cache, monkeypatch):
    def down(*_, **__):
        raise client.TransientError("down")

    shutil.copytree(ROOT / "tests" / "stored" / "cache-1", cache)
    monkeypatch.setattr(client.DownloadClient, "open", down)  # its keys hold a port, which may be another's now
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:47123")
    monkeypatch.setenv("HF_TOKEN", "token")
    with opened(commit=commit_of("main")) as source:
        assert source.read("config.json", 10) == b"{}"
        assert source.read("none", 10) is None
        assert source.peek(FILE, 1000, 1100 + BLOCK) == b"0123456789" * ((100 + BLOCK) // 10) + b"0123"


@settings(quick, max_examples=60)
@given(st.integers(1, 2 * BLOCK + 9), st.data())
def test_whatever_is_done_to_an_entry_it_gives_its_bytes_or_stops(cache, length, data):
    shutil.rmtree(cache, ignore_errors=True)
    put(store := DiskCache(cache, GIB, 0), 7, DATA[:length])
    (path,) = entries(cache)
    stored = path.read_bytes()
    at, gone, new = data.draw(st.tuples(st.integers(0, len(stored)), st.integers(0, 9), st.binary(max_size=9)))
    path.write_bytes(changed := stored[:at] + new + stored[at + gone :])
    start = data.draw(st.integers(0, length - 1))
    entry, end = store.find(KEY, 7 + start, 2**62)
    got = b"".join(store.read(entry, 7 + start, end))
    assert DATA[start:length].startswith(got)
    assert (len(got) == length - start) == path.exists()
    assert path.exists() or changed != stored
