"""What `ssh://` and `tt.cluster.ssh` take, before anything is run."""

import pytest

import teletensor as tt
from teletensor._wire.addresses import SshHost, parse_ssh_host


@pytest.fixture(autouse=True)
def _no_programs(monkeypatch):
    monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("box", SshHost("box")),
        (" SSH://ann@box.lab:2222/ ", SshHost("box.lab", "ann", 2222)),
        ("ann@corp.example@gpu_1", SshHost("gpu_1", "ann@corp.example")),
        ("ssh://[::1]:22", SshHost("::1", None, 22)),
        ("::1", SshHost("::1")),
    ],
)
def test_hosts_as_people_type_them(text, host):
    assert parse_ssh_host(text) == host == parse_ssh_host(str(host))


@pytest.mark.parametrize(
    "text",
    ["", "-oProxyCommand=id", "-l@box", "ann@-box", "box; id", "$(id)", "a b", "box:0", "box/x"],
)
def test_a_host_never_becomes_an_option_or_a_command(text):
    for call in (lambda: tt.cluster.ssh([text]), lambda: tt.connect(f"ssh://{text}")):
        with pytest.raises(tt.errors.InvalidArgumentError, match="is not an ssh host"):
            call()


def test_a_password_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="takes no password") as caught:
        tt.connect("ssh://ann:sesame@box")
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": []}, "hosts is"),
        ({"command": " "}, "command is empty"),
        ({"args": "--listen=0.0.0.0:1"}, "cannot have --listen"),
        ({"args": [None]}, "list of strings"),
        ({"args": "'open"}, "no closing quotation"),
        ({"ssh_options": ["Compression=yes"]}, '"-o", "Compression=yes"'),
        ({"keep": "yes"}, "True or False"),
        ({"reuse": 1}, "True or False"),
        ({}, "needs the program `ssh`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tt.errors.Error, match=message):
        tt.cluster.ssh(**{"hosts": "box", **arguments})
