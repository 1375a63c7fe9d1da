"""Mounts on a real S3 server. It needs SeaweedFS's `weed` on the path."""

import io
import json
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from tests.support.workers import Daemon, eventually, unused_address

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    import s3fs

    assert shutil.which("weed"), "install seaweedfs"
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "u", "credentials": [{"accessKey": "key", "secretKey": "secret"}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=256", "-volume.max=50"]
    for part in ("master", "volume", "filer", "s3"):
        address = unused_address()
        command += [f"-{part}.port={address.split(':')[1]}"]
        command += [f"-{part}.port.grpc={unused_address().split(':')[1]}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=folder) as server:
        try:
            url = f"http://{address}"
            system = s3fs.S3FileSystem(
                key="key", secret="secret", endpoint_url=url, use_listings_cache=False
            )

            def started():
                try:
                    if not system.exists("bucket"):
                        system.mkdir("bucket")
                    system.pipe_file("bucket/private.npy", b"private")
                except Exception:
                    return False
                return True

            eventually(started, 90)
            yield system, url
        finally:
            server.kill()


def test_loads_and_saves(s3, tf, tmp_path):
    system, url = s3
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id = key\naws_secret_access_key = secret\n"
    )
    array = np.arange(6_000_000, dtype=np.float32)
    system.pipe_file("bucket/pre/é a.safetensors", safetensors.numpy.save({"x": array}))
    model = tf.Module()
    model.v = tf.Variable(3.0)
    model.f = tf.function(lambda x: x * model.v, [tf.TensorSpec([])])
    tf.saved_model.save(model, str(tmp_path / "model"))
    system.put(str(tmp_path / "model"), "bucket/pre/model", recursive=True)
    environment = {"AWS_ENDPOINT_URL": url, "HOME": str(tmp_path)}
    with (
        Daemon("--mount", "models=s3://bucket/pre", env=environment) as worker,
        tt.connect(worker.address) as ctx,
    ):
        x = tt.load("models/é a.safetensors", remote=True)["x"]
        tt.save("models/out.npy", x + 1, remote=True)
        np.testing.assert_array_equal(
            np.load(io.BytesIO(system.cat("bucket/pre/out.npy"))), array + 1
        )
        for factor in (1, 2):
            tt.save("models://run/c", {"x": x * factor}, remote=True)
        assert float(tt.load("s3://bucket/pre/run", remote=True)["x"][7]) == 14
        assert len(system.ls("bucket/pre/run")) == 2
        assert float(tt.load_model("models/model", remote=True).f(2.0)) == 6
        assert ctx.stats().bytes_sent + ctx.stats().bytes_received < 1e6
        with pytest.raises(FileNotFoundError, match="models/absent.npy"):
            tt.load("models/absent.npy", remote=True)
        for path in ("models/../private.npy", "s3://bucket/private.npy"):
            with pytest.raises(PermissionError):
                tt.load(path, remote=True)
