"""The launch scripts export no variable that conflicts with the user's."""

import subprocess

import pytest

from tests.helpers import ROOT
from tests.launch.test_scripts import environment_of_a_process


@pytest.mark.parametrize(
    "variables", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}]
)
def test_only_one_memory_fraction_is_set(tmp_path, variables):
    environment = environment_of_a_process(tmp_path, 1, **variables)
    actual = {name: value for name, value in environment.items() if name.endswith("MEM_FRACTION")}
    assert actual == (variables or {"XLA_CLIENT_MEM_FRACTION": "0.9"})


@pytest.mark.parametrize(
    ("variables", "expected"), [({"SLURM_CPUS_PER_TASK": "12"}, "12"), ({"SLURM_CPUS_PER_GPU": "12"}, "unset")]
)
def test_srun_gets_cpus_per_task_only_if_the_job_has_it(tmp_path, variables, expected):
    for name, body in (("scontrol", "true"), ("srun", 'echo "${SRUN_CPUS_PER_TASK-unset}"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_SUBMIT_DIR": str(ROOT), "SLURM_JOB_ID": "1"}
    environment |= {"SLURM_JOB_NODELIST": "localhost", "SLURM_JOB_NUM_NODES": "1"} | variables
    assert subprocess.check_output(ROOT / "launch/slurm.sh", env=environment, text=True).strip() == expected
