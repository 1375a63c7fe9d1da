import dataclasses
import re
from pathlib import Path

import pytest

from teletensor.errors import InvalidArgumentError
from teletensor_server.daemon.supervisor import exposure
from teletensor_server.policy import values
from teletensor_server.policy.access import Access
from teletensor_server.policy.settings import Settings
from teletensor_server.policy.sources import read_settings


def read(*flags, **variables):
    return read_settings([str(flag) for flag in flags], variables)[0]


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    config = tmp_path / "worker.toml"
    config.write_text('threads = 1\ncpu-devices = 1\nmax_lease = "2h"\ntoken-file = "t"')
    settings = read(
        "--threads=3",
        TELETENSOR_CONFIG=str(config),
        TELETENSOR_THREADS="2",
        TELETENSOR_CPU_DEVICES=" 2\r",
    )
    assert (settings.threads, settings.cpu_devices, settings.max_lease) == (3, 2, 7200)
    assert settings.token_file == tmp_path / "t"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_source_gives_the_same(tmp_path, encoding):
    config = tmp_path / "worker.toml"
    text = 'allow-op = ["Abort", "PrintV2"]  \r\n\r\ninsecure = true\r\nmax-memory = "8 GB"\r\n'
    config.write_bytes(text.encode(encoding))
    expected = Settings(allow_op=("Abort", "PrintV2"), insecure=True, max_memory=8 * 10**9)
    assert read("--config", config) == expected
    flags = "--allow-op Abort --allow-op PrintV2 --insecure --max-memory 8gb"
    assert read(*flags.split()) == expected
    variables = {"ALLOW_OP": "Abort, PrintV2,", "INSECURE": "Yes", "MAX_MEMORY": "8GB", "TOKEN": ""}
    assert read(**{f"TELETENSOR_{name}": text for name, text in variables.items()}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-memroy = '1GB'", "unknown setting 'max-memroy'; did you mean max-memory?"),
        ("max-memory = 8", "max-memory: '8' is under 1 KiB"),
        ("max-memory = 8GB", "Text needs quotes"),
        ("[serve]\nthreads = 1", "not under [serve]"),
        ("threads = 0", "from 1 to"),
        ("threads = [1]", "one value"),
        ("grace = nan", "not a time"),
        ("tls-cert = 'a'", "go together"),
        ("data-root = 'absent'", "not a folder"),
        ("data-root = '.'\ntoken-file = 't'", "t is in --data-root"),
        ("data-root = '.'", "worker.toml is in --data-root"),
        ("listen = '0.0.0.0'", "--insecure"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "worker.toml").write_text(text)
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        read("--config", tmp_path / "worker.toml")


def test_a_misspelt_flag_or_variable(capsys):
    with pytest.raises(SystemExit):
        read("--token-fiel", "x")
    assert "did you mean --token-file?" in capsys.readouterr().err
    names = ("MAX_MEMROY", "SERVICE_HOST", "PORT", "CLUSTER")
    assert read_settings([], {f"TELETENSOR_{name}": "a" for name in names}).warnings == [
        "TELETENSOR_MAX_MEMROY is no setting; did you mean TELETENSOR_MAX_MEMORY?"
    ]


@pytest.mark.parametrize(
    ("text", "size"),
    [("256MiB", 1 << 28), ("8GB", 8e9), ("1.5 gib", 3 << 29), ("2Gi", 2 << 30), ("2g", 2 << 30)],
)
def test_sizes(text, size):
    assert values.size(text) == size


def test_a_token_in_the_clear_draws_a_warning():
    assert "without TLS" in exposure(read("--listen", "0.0.0.0", "--token", "a"))
    assert "anyone" in exposure(read("--listen", "0.0.0.0", "--insecure"))
    assert exposure(read("--token", "a")) is None


def test_the_docs_have_every_flag():
    page = (Path(__file__).parents[2] / "docs/workers.md").read_text()
    flags = [
        "--" + field.name.rstrip("_").replace("_", "-") for field in dataclasses.fields(Settings)
    ]
    assert [flag for flag in flags if not re.search(f"`{flag}[ `]", page)] == []


@pytest.mark.parametrize("line", ["ann:a#1  # laptop", '"ann":"a#1"', "'ann:a#1'", " ann : a#1\t"])
def test_token_lines_as_people_type_them(tmp_path, line):
    (tmp_path / "tokens").write_text(f"#note\n{line}\nann team:b")
    access = Access(read("--token-file", tmp_path / "tokens", "--admin", "ann team, cat"))
    assert [access.identify(token).name for token in ("a#1", "b")] == ["ann", "ann team"]
    assert [access.identify(token).is_admin for token in ("a#1", "b")] == [False, True]
