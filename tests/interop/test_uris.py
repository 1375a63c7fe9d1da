"""SFTP, HTTP and fsspec's chains, as the client's paths and as a worker's mounts."""

import gc
import http.server
import json
import os
import re
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import PureWindowsPath

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from tests.support import sftp
from tests.support.workers import Daemon, eventually, unused_address

pytestmark = pytest.mark.long

FORMATS = ["m.safetensors", "m.npz", "m"]
ARRAYS = {"big": np.arange(2_500_000, dtype=np.float32), "small": np.arange(3, dtype=np.int8)}


class Handler(http.server.SimpleHTTPRequestHandler):
    """Python's own server gives no ranges. The path's first part picks another kind of server."""

    def translate_path(self, path):
        return super().translate_path(re.sub("^/[^/]*", "", path))

    def send_header(self, name, value):
        if not (self.path.startswith("/bare/") and name == "Content-Length"):
            super().send_header(name, value)

    def list_directory(self, path):
        if self.path.startswith("/bare/"):
            return self.send_error(403)
        return super().list_directory(path)

    def send_head(self):
        if self.path.startswith("/private/"):
            return self.send_error(403)
        return super().send_head()

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and self.path.startswith("/ranges/")):
            self.server.whole.append(self.path)
            return super().do_GET()
        with open(self.translate_path(self.path), "rb") as file:
            file.seek(start := int(wanted[1]))
            data = file.read(int(wanted[2]) + 1 - start)
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def served(tmp_path_factory, cluster):
    folder = tmp_path_factory.mktemp("served")
    safetensors.numpy.save_file(ARRAYS, folder / "m.safetensors")
    np.savez(folder / "m.npz", **ARRAYS)
    with tt.connect(cluster):
        tt.save(folder / "m", ARRAYS)
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        for file in folder.glob("m.*"):
            archive.write(file, file.name)
    return folder


@pytest.fixture(scope="module")
def web(served):
    handler = partial(Handler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *args: None  # A reader hangs up once it has enough.
        server.whole, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def ssh(served):
    only_password = {"allow_agent": False, "look_for_keys": False}
    with sftp.serving(served) as uri_and_sessions, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "sftp", only_password)
        patch.setenv("FSSPEC_SFTP", json.dumps(only_password))  # For the worker.
        yield uri_and_sessions


@pytest.fixture(scope="module")
def uris(served, web, ssh):
    return {
        "plain": f"{web.url}/plain",
        "bare": f"{web.url}/bare",
        "ranges": f"{web.url}/ranges",
        "cachedweb": f"simplecache::{web.url}/bare",
        "ssh": ssh[0],
        "cachedssh": f"filecache::{ssh[0]}",
        "cachedram": "simplecache::memory://cached",
        "cacheddisk": f"simplecache::file://{served}",
        "archive": f"zip://::{served}/all.zip",
        "webarchive": f"zip://::simplecache::{web.url}/plain/all.zip",
        "wholearchive": f"zip://::{web.url}/plain/all.zip",
        "blocks": f"blockcache::{web.url}/ranges",
    }


@pytest.fixture(scope="module")
def worker(uris):
    with Daemon(*(f"--mount={name}={uri}" for name, uri in uris.items())) as daemon:
        yield daemon.address
        assert "Traceback" not in daemon.output()


@pytest.fixture
def ctx(worker):
    with tt.connect(worker) as context:
        yield context


@pytest.fixture(params=[False, True], ids=["own", "mount"])
def remote(request):
    return request.param


@pytest.fixture
def at(ctx, uris, remote):
    def path(place, name):
        if remote:
            return f"{place}/{name}"
        uri = uris[place]
        return uri.replace("zip://", f"zip://{name}") if "zip://" in uri else f"{uri}/{name}"

    return path


@pytest.mark.parametrize(
    "place",
    ["plain", "bare", "ranges", "cachedweb", "blocks", "archive", "webarchive", "wholearchive"],
)
def test_loading(at, remote, place):
    for name in FORMATS:
        loaded = tt.load(at(place, name), remote=remote)
        for key, array in ARRAYS.items():
            np.testing.assert_array_equal(loaded[key].numpy(), array, strict=True)
    with pytest.raises(FileNotFoundError, match="absent.npy"):
        tt.load(at(place, "absent.npy"), remote=remote)
    with pytest.raises(ValueError, match="can be read, and not written"):
        tt.save(at(place, "new.npy"), 1, remote=remote)


@pytest.mark.parametrize("place", ["ssh", "cachedssh", "cachedram", "cacheddisk"])
def test_a_load_gives_the_latest_save(at, remote, place):
    for name in FORMATS:
        path = at(place, f"new/é {name}")
        for value in (1, 2):
            tt.save(path, {"x": value}, remote=remote)
            assert int(tt.load(path, remote=remote)["x"]) == value


def test_loading_over_sftp(at, remote):
    for name in FORMATS:
        loaded = tt.load(at("ssh", name), remote=remote)
        np.testing.assert_array_equal(loaded["big"].numpy(), ARRAYS["big"], strict=True)


def test_a_file_is_downloaded_whole_once_and_only_without_ranges(at, remote, web):
    for place, downloads in (("ranges", 0), ("plain", 2)):  # The first asks for a range.
        web.whole.clear()
        reader = tt.CheckpointReader(at(place, "m.npz"), remote)
        assert [reader.get_tensor("small").tolist() for _ in range(2)] == [[0, 1, 2]] * 2
        assert len(web.whole) == downloads


def test_sftp_sessions_are_not_shared_or_left_open(at, remote, ssh):
    reader = tt.CheckpointReader(at("ssh", "m.npz"), remote)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda _, reader=reader: int(reader.get_tensor("small").sum()), range(4))
        assert list(sums) == [3] * 4
    for session in ssh[1]:  # As when the server restarts.
        session.close()
    del reader, sums
    assert tt.CheckpointReader(at("ssh", "m.npz"), remote).shapes["small"] == (3,)
    gc.collect()
    eventually(lambda: not any(session.is_active() for session in ssh[1]))


@pytest.mark.parametrize("server", ["ranges", "plain"])
def test_a_lasting_block_cache(ctx, web, server, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "blockcache", {"cache_storage": str(tmp_path)})
    for _ in range(2):
        loaded = tt.load(f"blockcache::{web.url}/{server}/m.safetensors")
        np.testing.assert_array_equal(loaded["big"].numpy(), ARRAYS["big"])


def test_failures_give_their_cause(ctx, web, ssh):
    with pytest.raises(PermissionError, match="answered 403"):
        tt.load(f"{web.url}/private/m.npz")
    with pytest.raises(ConnectionError, match="Cannot connect"):
        tt.load(f"http://{unused_address()}/m.npz")
    with pytest.raises(tt.errors.Error, match="sftp://someone@127") as caught:
        tt.load(ssh[0].replace(sftp.PASSWORD, "mistaken") + "/m.npz")
    assert "mistaken" not in str(caught.value)
    with pytest.raises(PermissionError, match="none of this worker's mounts"):
        tt.save("simplecache::memory://elsewhere/x.npy", 1, remote=True)


def test_a_lasting_cache_is_used_and_never_saved_through(ctx, uris, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path)})
    assert tt.load(f"simplecache::{uris['plain']}/m.npz")["small"].tolist() == [0, 1, 2]
    assert len(os.listdir(tmp_path)) == 1
    with pytest.raises(ValueError, match="Save without the cache"):
        tt.save("simplecache::memory://x.npy", 1)


def test_two_colons_alone_make_no_chain(ctx, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        tt.save("run::1.npy", 1)
    assert os.listdir(tmp_path) == ["run::1.npy"]


def test_a_windows_path_reaches_the_worker_with_slashes(ctx, served, monkeypatch):
    tt.save(PureWindowsPath(r"cacheddisk\from\windows.npy"), 1, remote=True)
    assert np.load(served / "from/windows.npy") == 1
    monkeypatch.setattr(sys, "platform", "win32")
    tt.save(r"cacheddisk\from\windows.npy", 2, remote=True)
    assert int(tt.load(r"cacheddisk\from\windows.npy", remote=True)) == 2
    with pytest.raises(FileNotFoundError, match="cacheddisk/from/model: no such"):
        tt.load_model(r"cacheddisk\from\model", remote=True)
