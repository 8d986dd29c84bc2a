"""A real Slurm on two hosts, whose nodes claim more CPUs and GPUs than a job asks for."""

import os
import re
from contextlib import contextmanager

from hosts import ROOT, require_programs, two_hosts, wait_for

SCRIPT = ROOT / "launch" / "manylora.sbatch"


def _configuration(folder, hosts):
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": hosts[0].name,
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits that long
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "GresTypes": "gpu",
        "MessageTimeout": 60,
        "MailProg": "/bin/true",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName={host.name} CPUs=64 Gres=gpu:4" for host in hosts]
    return "\n".join([*lines, "PartitionName=all Nodes=ALL Default=YES", ""])


class Slurm:
    def __init__(self, hosts):
        self.hosts, self.run = hosts, hosts[0].run

    def submit(self, folder, options, command, **variables):
        assignments = [f"{name}={value}" for name, value in variables.items()]
        done = self.run("env", *assignments, "sbatch", "--parsable", *options, SCRIPT, *command, cwd=folder)
        return Job(self, done.stdout.strip(), folder)


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.number, self._log = slurm, number, folder / f"slurm-{number}.out"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self._slurm.run("scontrol", "show", "job", self.number).stdout)[1]

    def has_ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED")

    def wait_for(self, condition):
        wait_for(lambda: condition() or self.has_ended(), self.log)
        assert condition(), self.log()

    def status(self):
        wait_for(self.has_ended, self.log)
        return int(self.field("ExitCode").split(":")[0])

    def warn(self):
        """As Slurm does shortly before the time limit."""
        self._slurm.run("scancel", "--batch", "--signal=USR1", self.number)


@contextmanager
def slurm_cluster(folder):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    with two_hosts(folder, SLURM_CONF=str(folder / "slurm.conf")) as hosts:
        (folder / "slurm.conf").write_text(_configuration(folder, hosts))
        for index in range(4):
            (folder / f"gpu{index}").touch()  # Slurm only hands them out
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "key").write_bytes(os.urandom(128))
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "log-file": "munge.log", "seed-file": "seed"}
        hosts[0].run("munged", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        hosts[0].start("slurmctld", "-D", log=folder / "controller.log")
        for host in hosts:
            host.start("slurmd", "-D", log=folder / f"{host.name}.log")
        wait_for(
            lambda: hosts[0].run("sinfo", "--noheader", "--format=%D %t", check=False).stdout == "2 idle\n",
            lambda: "\n".join(log.read_text() for log in folder.glob("*.log")),
            seconds=60,
        )
        yield Slurm(hosts)
