"""A worker's settings. This one table gives the flags, the variables and the file's keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from teletensor._wire.addresses import Address, parse_address
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import DEFAULT_PORT
from teletensor_server.policy import values
from teletensor_server.policy.mounts import Mount, read_mount
from teletensor_server.policy.peers import PeerRule, read_peer


class Definition(NamedTuple):
    """How one setting is parsed, and how `--help` shows it."""

    read: Callable[[str], Any]
    metavar: str | None  # None for a switch.
    help: str


def setting(default: Any, read: Callable[[str], Any], metavar: str | None, help: str) -> Any:
    """Declares a field of `Settings`. A default of `()` makes it a list."""
    return field(default=default, metadata={"definition": Definition(read, metavar, help)})


@dataclass(frozen=True, repr=False)  # A repr would show the token.
class Settings:
    """All of a worker's settings. Making one checks that they go together."""

    listen: Address = setting(
        Address("127.0.0.1", DEFAULT_PORT),
        values.listener,
        "HOST:PORT",
        "Where to listen; or unix:PATH. Port 0 picks one.",
    )
    data_listen: Address | None = setting(
        None,
        values.second_listener,
        "HOST:PORT",
        "Where the data port listens. Default: any free port on the host of --listen.",
    )
    no_data_port: bool = setting(False, values.switch, None, "Send all data through gRPC.")
    advertise: Address | None = setting(
        None, parse_address, "HOST:PORT", "Where peers dial, if not where the client does."
    )
    http: Address | None = setting(
        None, values.web_listener, "HOST:PORT", "Serve /metrics, /healthz and a status page."
    )
    tf_listen: Address | None = setting(
        None, values.tcp_listener, "HOST:PORT", "Serve TensorFlow's own clients, with no login."
    )
    log_format: str = setting("text", values.one_of("text", "json"), "text|json", "For stderr.")
    cpu_devices: int = setting(1, values.count(1024), "N", "Logical CPU devices.")
    threads: int | None = setting(
        None, values.count(4096), "N", "Kernel threads. Default: one per core."
    )
    no_fusion: bool = setting(
        False, values.switch, None, "Never fuse ops into chains, or compile runs of them."
    )
    tf32: bool = setting(
        False, values.switch, None, "Let GPUs multiply float32 matrices faster, to about 3 digits."
    )

    max_lease: float = setting(
        12 * 3600, values.seconds, "SECONDS", "Keep a silent client's tensors; 0 for ever."
    )
    give_way_after: float = setting(
        600,
        values.seconds,
        "SECONDS",
        "A client silent for this long loses its memory to one that needs it; 0 for never.",
    )
    stop_when_unused: bool = setting(
        False, values.switch, None, "Exit once the last client's lease has ended, or would have."
    )
    grace: float = setting(10, values.seconds, "SECONDS", "Time for queued work after SIGTERM.")

    max_memory: int | None = setting(
        None,
        values.size,
        "SIZE",
        "For all tensors; 0 for no limit. Default: 80% of the machine's or container's memory, "
        "for those on the host.",
    )
    gpu_memory: int | None = setting(
        None,
        values.size,
        "SIZE",
        "For the tensors on each GPU; 0 for no limit. Default: what it has.",
    )
    user_memory: int = setting(0, values.size, "SIZE", "For the contexts of one token's name.")
    context_memory: int = setting(0, values.size, "SIZE", "For one context.")
    max_contexts: int = setting(1024, values.count(1 << 20), "N", "Contexts open at once.")

    state_dir: Path | None = setting(
        None, values.path, "DIR", "Keep tensors here, to outlive a restart and outgrow memory."
    )
    max_disk: int = setting(0, values.size, "SIZE", "For --state-dir. Default: what the disk has.")
    snapshot_interval: float = setting(
        0,
        values.seconds,
        "SECONDS",
        "For --state-dir: the least time between a busy context's snapshots. Default: 2 to 5.",
    )

    token_file: Path | None = setting(
        None, values.path, "FILE", "One name:secret or secret a line. SIGHUP reloads it."
    )
    token: str | None = setting(
        None, str, "SECRET", "One token. Prefer TELETENSOR_TOKEN: others can see a flag."
    )
    admin: tuple[str, ...] = setting(
        (), str, "NAME", "A token's name that may see and evict everyone's contexts."
    )
    tls_cert: Path | None = setting(None, values.path, "FILE", "This worker's certificate.")
    tls_key: Path | None = setting(None, values.path, "FILE", "Its private key.")
    tls_client_ca: Path | None = setting(
        None, values.path, "FILE", "Require client certificates from this authority."
    )
    insecure: bool = setting(
        False, values.switch, None, "Listen beyond loopback, open to anyone who gets there."
    )
    peers: tuple[PeerRule, ...] = setting(
        (), read_peer, "HOST[:PORT]|CIDR|none", "What clients may make it dial. Default: anything."
    )

    allow_op: tuple[str, ...] = setting((), str, "OP", "Allow an op that is refused by default.")
    data_root: Path | None = setting(None, values.path, "DIR", "Open this folder to file ops.")
    mount: tuple[Mount, ...] = setting(
        (), read_mount, "NAME=URI", "Open a folder or an fsspec URI to loads and saves."
    )
    read_only: bool = setting(
        False, values.switch, None, "Forbid writing in the data root and mounts."
    )
    op_library: tuple[Path, ...] = setting(
        (), values.path, "FILE", "Load custom TensorFlow ops, and allow them."
    )
    pass_: tuple[str, ...] = setting(
        (), str, "NAME", "Run this plugin over each function, such as nan-check."
    )
    no_landlock: bool = setting(
        False, values.switch, None, "Do not have Linux confine the engine's file access."
    )

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidArgumentError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.data_root is not None and not self.data_root.is_dir():
            raise InvalidArgumentError(f"--data-root: {self.data_root} is not a folder")
        for library in self.op_library:
            if not library.is_file():
                raise InvalidArgumentError(f"--op-library: {library} is not a file")
        names = [each.name for each in self.mount]
        for each in self.mount:
            if names.count(each.name) > 1:
                raise InvalidArgumentError(f"--mount: {each.name} is given twice")
            if each.folder is not None and not each.folder.is_dir():
                raise InvalidArgumentError(f"--mount: {each.folder} is not a folder")
        for file in (self.token_file, self.tls_cert, self.tls_key, self.tls_client_ca):
            self.check_out_of_reach(file)
        self._check_state_dir()
        if self.http == self.listen and self.listen.port:
            raise InvalidArgumentError("--http needs a port of its own")
        if (stock := self.tf_listen) and stock.port and stock in (self.listen, self.http):
            raise InvalidArgumentError("--tf-listen needs a port of its own")
        if stock and not (stock.is_loopback or self.insecure):
            raise InvalidArgumentError(
                f"refusing --tf-listen {stock}: TensorFlow's clients have no tokens and no TLS, so "
                "anyone could use it. Keep it on loopback and tunnel to it, or pass --insecure on "
                "a network that you trust"
            )
        for address in filter(None, (self.listen, self.http)):
            self.check_exposure(address)
        if self.data_listen is not None and not self.no_data_port:
            self._check_data_listen(self.data_listen)

    def _check_state_dir(self) -> None:
        self.check_out_of_reach(self.state_dir)
        if self.max_disk and self.state_dir is None:
            raise InvalidArgumentError("--max-disk needs --state-dir")
        if 0 < self.max_disk < 1 << 20:
            raise InvalidArgumentError("--max-disk must be at least 1MiB")

    def _check_data_listen(self, data: Address) -> None:
        listen = self.listen
        if data.port and data.port in (x.port for x in (listen, self.http, self.tf_listen) if x):
            raise InvalidArgumentError("--data-listen needs a port of its own")
        if listen.is_unix:
            raise InvalidArgumentError(
                f"refusing --data-listen {data}: it would listen more widely than --listen {listen}"
            )
        if not (listen.is_wildcard or data.is_loopback or data.host == listen.host):
            raise InvalidArgumentError(
                f"refusing --data-listen {data}: it would listen more widely than --listen "
                f"{listen}. Use {Address(listen.host, data.port)}"
            )

    @property
    def data_address(self) -> Address | None:
        """Where the data port is to listen, if there is to be one."""
        if self.no_data_port or self.listen.is_unix:
            return None
        return self.data_listen or Address(self.listen.host, 0)

    @property
    def has_tokens(self) -> bool:
        return bool(self.token or self.token_file)

    @property
    def open_folders(self) -> list[Path]:
        """The folders on this machine whose files clients may use."""
        return list(filter(None, (self.data_root, *(each.folder for each in self.mount))))

    def check_out_of_reach(self, file: Path | None) -> None:
        """Raises if `file`, which holds secrets or settings, is where clients can reach it."""
        for folder in self.open_folders:
            if file and file.resolve().is_relative_to(folder.resolve()):
                where = "--data-root" if folder is self.data_root else "a --mount"
                raise InvalidArgumentError(f"{file} is in {where}, where clients can reach it")

    def check_exposure(self, address: Address) -> None:
        """Raises if listening on `address` would let anyone in, unless `--insecure` allows it."""
        if not (address.is_loopback or self.has_tokens or self.tls_client_ca or self.insecure):
            raise InvalidArgumentError(
                f"refusing to listen on {address}: anyone could reach it. Give it "
                "a token (--token-file or TELETENSOR_TOKEN) or --tls-client-ca, or pass "
                "--insecure on a network that you trust"
            )
