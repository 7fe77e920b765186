"""`python -m autodiff.distributed.run --nproc_per_node=N train.py` starts N ranks of a script, as torchrun does."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence

from autodiff.kernels import cores

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_END = 0.05, 30
_DEFAULT_PORT = 29500


def get_args_parser() -> argparse.ArgumentParser:
    """The command's options. Each takes hyphens or underscores."""
    parser = argparse.ArgumentParser(prog="python -m autodiff.distributed.run", description=__doc__)

    def option(name: str, help: str, *more: str, **settings: object) -> None:
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}", *more])
        parser.add_argument(*spellings, help=help, **settings)  # type: ignore[arg-type]

    option("nproc_per_node", 'processes on this host; "auto" or "cpu" is one for each core', "--nproc", default="1")
    option("nnodes", "hosts, on each of which this command runs", default="1")
    option("node_rank", "this host's number, from 0", type=int)
    option("master_addr", "the host with node_rank 0", default="127.0.0.1")
    option("master_port", f"a free port there; by default any on one host, and {_DEFAULT_PORT} on several", type=int)
    option("rdzv_endpoint", "those two, as HOST:PORT")
    option("rdzv_id", "a name for the run")
    for name in "rdzv_backend", "rdzv_conf", "local_addr", "monitor_interval", "role", "start_method":
        option(name, "makes no difference")
    option("standalone", "run on this host alone", action="store_true")
    option("max_restarts", "how often to start all processes again after one fails", type=int, default=0)
    option("module", "the script is a module's name", "-m", action="store_true")
    option("no_python", "the script is a program to run as it is", action="store_true")
    option("use_env", "never pass --local-rank to the script", action="store_true")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def _counts(args: argparse.Namespace) -> tuple[int, int, int]:
    """Processes on a host, hosts, and this host's number."""
    asked = str(args.nproc_per_node)
    local = str({"auto": cores.default_threads(), "cpu": cores.default_threads(), "gpu": 1}.get(asked, asked))
    least, _, most = str(args.nnodes).partition(":")
    if not (local.isdigit() and int(local) and least.isdigit() and int(least) and most in ("", least)):
        sys.exit(f"--nproc_per_node and --nnodes must be fixed numbers above 0, got {asked} and {args.nnodes}")
    if (node := args.node_rank or 0) not in range(int(least)) or (int(least) > 1 and args.node_rank is None):
        sys.exit(f"give each of the {least} hosts its own --node_rank, from 0")
    return int(local), int(least), node


def _address(args: argparse.Namespace, hosts: int) -> tuple[str, int]:
    host, port = args.master_addr, args.master_port
    if args.rdzv_endpoint and hosts > 1:
        host, _, text = args.rdzv_endpoint.partition(":")
        port = int(text or 0)
    if port or hosts > 1:
        return host, port or _DEFAULT_PORT
    with socket.create_server(("127.0.0.1", 0)) as free:
        return "127.0.0.1", free.getsockname()[1]


def _supervise(commands: Sequence[list[str]], environments: Sequence[dict[str, str]]) -> int:
    """Run processes until all have ended or one has failed, and give the exit status."""
    processes: list[subprocess.Popen] = []
    try:
        processes += (subprocess.Popen(x, env=env) for x, env in zip(commands, environments, strict=True))
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for status, environment in zip(statuses, environments, strict=True):
            if status:
                how = f"by {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
                print(f"rank {environment['RANK']} has ended {how}, which ends all ranks", file=sys.stderr)
                return status if status > 0 else 128 - status
        return 0
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END)
            process.kill()


def run(args: argparse.Namespace, passes_rank: bool = False) -> None:
    """Run what the parsed arguments ask for, and exit if it fails. `passes_rank` adds the argument --local-rank."""
    local, hosts, node = _counts(args)
    python = [] if args.no_python else [sys.executable, "-u", *["-m"] * args.module]
    commands = [
        [*python, args.training_script, *[f"--local-rank={rank}"] * passes_rank, *args.training_script_args]
        for rank in range(local)
    ]
    for restarts in range(max(args.max_restarts, 0) + 1):
        host, port = _address(args, hosts)
        common = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": local * hosts, "LOCAL_WORLD_SIZE": local}
        common |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": hosts, "ROLE_WORLD_SIZE": local * hosts}
        common |= {"TORCHELASTIC_RUN_ID": args.rdzv_id or uuid.uuid4(), "TORCHELASTIC_RESTART_COUNT": restarts}
        common |= {"TORCHELASTIC_MAX_RESTARTS": args.max_restarts}
        own = [{"LOCAL_RANK": n, "RANK": node * local + n, "ROLE_RANK": node * local + n} for n in range(local)]
        environments = [os.environ | {name: str(value) for name, value in (common | x).items()} for x in own]
        if not (status := _supervise(commands, environments)):
            return
    sys.exit(status)


def main(args: Sequence[str] | None = None, *, may_pass_rank: bool = False) -> None:
    """The command."""
    parsed = get_args_parser().parse_args(args)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the ranks are ended too
    run(parsed, may_pass_rank and not parsed.use_env)


if __name__ == "__main__":
    main()
