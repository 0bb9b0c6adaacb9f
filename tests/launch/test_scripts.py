import os
import shutil
import subprocess

import pytest

from satjax.training.checkpoints import saved_steps
from tests.helpers import ROOT, command, metrics, run_python


def environment_of_a_process(folder, gpus, **variables):
    """What launch/process.sh hands to Python, on a host with a stand-in for nvidia-smi."""
    for name, body in (("nvidia-smi", f"seq -f 'GPU %g: H100' {gpus}"), ("python", "env")):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:/usr/bin:/bin", **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run(ROOT / "launch/process.sh", env=environment, capture_output=True, text=True, check=False)
    return dict(line.split("=", 1) for line in done.stdout.splitlines()) or done.stderr


SLURM = {"SLURM_PROCID": 6, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": 2}
MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": 6, "SIZE": 8, "LOCAL_SIZE": 4, "LOCAL_RANK": 2}.items()}
LOCAL = {"SATJAX_PROCESS_ID": 6, "SATJAX_PROCESS_COUNT": 8, "SATJAX_LOCAL_COUNT": 4}


@pytest.mark.parametrize("launcher", [SLURM, MPI, LOCAL])
def test_a_process_gets_its_rank_and_its_share_of_the_gpus(tmp_path, launcher):
    found = environment_of_a_process(tmp_path, 8, SATJAX_COORDINATOR="127.0.0.1:1", **launcher)
    assert [found[key] for key in ("SATJAX_PROCESS_ID", "SATJAX_PROCESS_COUNT")] == ["6", "8"]
    assert found["JAX_LOCAL_DEVICE_IDS"] == "4,5"
    assert "cannot share 6 GPUs" in environment_of_a_process(tmp_path, 6, SATJAX_COORDINATOR="127.0.0.1:1", **launcher)


def test_xla_knows_the_gpu_flags(tmp_path, monkeypatch):
    assert "XLA_FLAGS" not in environment_of_a_process(tmp_path, 0)
    monkeypatch.setenv("XLA_FLAGS", environment_of_a_process(tmp_path, 1)["XLA_FLAGS"])
    assert run_python("-c", "import jax; jax.devices('cpu')").returncode == 0


def test_a_plain_start_inside_a_job_looks_for_no_cluster(monkeypatch):
    for name, value in (SLURM | MPI | {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "localhost"}).items():
        monkeypatch.setenv(name, str(value))
    script = "from satjax.training.processes import *\nwith joined(): print(jax.distributed.is_initialized())"
    assert run_python("-c", script).stdout == "False\n"


@pytest.fixture
def isolated():
    """A prefix that runs a command with a network of its own, which has loopback alone."""
    # Slurm's lookups fail on a host whose only address is 127.0.0.1.
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("may not make a network namespace")
    return prefix


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_open_mpi(isolated, tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe", "-n", "2", "--bind-to", "none"]
    script = [ROOT / "launch/process.sh", "--config=mae:tiny", f"--workdir={tmp_path}"]
    line = [*isolated, "mpirun", *options, "-x", "SATJAX_COORDINATOR=127.0.0.1:7345", *script]
    done = subprocess.run(line, env=command()["env"], capture_output=True, text=True, check=False, timeout=300)
    assert "of 2 processes" in done.stderr and saved_steps(tmp_path / "checkpoints") == [10, 20], done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Slurm, and root to start it")
def test_a_real_slurm_job_requeues_and_resumes(isolated, tmp_path):
    line = [*isolated, "bash", ROOT / "tests/launch/one_node_slurm.sh", ROOT / "launch/slurm.sh"]
    done = subprocess.run(line, cwd=tmp_path, env=command()["env"], capture_output=True, text=True, check=False)
    said = (tmp_path / "job.out").read_text() if (tmp_path / "job.out").exists() else ""
    assert done.returncode == 0, done.stdout + done.stderr + said
    steps = [line["step"] for line in metrics(tmp_path / "run")]
    assert steps == sorted(set(steps)) and saved_steps(tmp_path / "run/checkpoints")[-1] == steps[-1]
    first = saved_steps(tmp_path / "run/checkpoints")[0]
    assert f"Resuming at step {first:,}." in said and "of 2 processes" in said
    # The time limit requeued it, and scancel did not.
    assert (said.count("Stopped and saved"), said.count("Requeueing")) == (2, 1), said


def test_the_local_launcher_ends_all_when_one_fails_at_the_start(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] && exit\n[ "$SATJAX_PROCESS_ID" = 2 ] && exit 2\nexec sleep 60\n')
    python.chmod(0o755)
    environment = {"PATH": "/usr/bin:/bin", "PYTHON": str(python), "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([ROOT / "launch/local.sh", "4"], env=environment, timeout=30, check=False).returncode == 2
