"""Runs a command beside a real two-node Slurm cluster on loopback: python -m tools.slurm_cluster COMMAND...

It needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The cluster has its own
network and process namespaces, so nothing outside can reach it and nothing outlives the command.
A job in partition `high` preempts one in `low` or, with a grace time, in `grace`.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAMS = ("unshare", "ip", "mungekey", "munged", "slurmctld", "slurmd", "sbatch")
_INSIDE = "--inside"


def missing() -> str | None:
    """Why no cluster can start here."""
    if absent := [program for program in PROGRAMS if shutil.which(program) is None]:
        return f"{', '.join(absent)} not installed"
    return "the test cluster needs root" if os.geteuid() else None


def slurm_conf(folder: Path) -> str:
    settings = {
        "ClusterName": "sslrun",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmUser": "root",
        "AuthType": "auth/munge",
        # A requeued job waits until its old credential has expired.
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "GresTypes": "gpu",
        "ReturnToService": 2,
        "KillWait": 20,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [
        f"NodeName=n{n} NodeHostname=localhost NodeAddr=127.0.0.1 Port=1700{n} CPUs=2 RealMemory=4000" for n in (1, 2)
    ]
    lines.append("PartitionName=low Nodes=n1,n2 Default=YES MaxTime=INFINITE PriorityTier=1")
    lines.append("PartitionName=grace Nodes=n1,n2 MaxTime=INFINITE PriorityTier=1 GraceTime=120")
    lines.append("PartitionName=high Nodes=n1,n2 MaxTime=INFINITE PriorityTier=2 PreemptMode=OFF")
    return "\n".join(lines) + "\n"


def start_cluster(folder: Path) -> None:
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # getaddrinfo finds no IPv4 address on a machine that has only 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    (folder / "slurm.conf").write_text(slurm_conf(folder))
    os.environ["SLURM_CONF"] = os.environ["SSLRUN_TEST_SLURM"] = str(folder / "slurm.conf")
    subprocess.run(["mungekey", f"--keyfile={folder}/munge.key"], check=True)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    subprocess.run(["munged", "--force", f"--socket={folder}/munge.socket", *files], check=True, capture_output=True)
    with open(folder / "daemons.log", "w") as log:
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
            subprocess.Popen(daemon, stdout=log, stderr=log)
    for _ in range(120):
        if (
            subprocess.run(["sinfo", "-hN", "-plow", "-o%t"], capture_output=True, text=True).stdout.split()
            == ["idle"] * 2
        ):
            return
        time.sleep(0.5)
    sys.exit(f"The cluster did not come up:\n{(folder / 'daemons.log').read_text()}")


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    if reason := missing():
        sys.exit(f"No Slurm cluster: {reason}.")
    if sys.argv[1] == _INSIDE:
        start_cluster(Path(sys.argv[2]))
        command = subprocess.Popen(sys.argv[3:])
        # As the namespace's first process, this one has to reap the orphans.
        while (ended := os.wait())[0] != command.pid:
            pass
        return os.waitstatus_to_exitcode(ended[1])
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        os.chmod(folder, 0o755)
        isolated = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        return subprocess.run([*isolated, sys.executable, __file__, _INSIDE, folder, *sys.argv[1:]]).returncode


if __name__ == "__main__":
    sys.exit(main())
