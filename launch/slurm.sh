#!/usr/bin/env bash
# Trains under Slurm. Before each time limit it saves and requeues itself, until the run is complete.
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=12 --time=24:00:00 \
#     launch/slurm.sh --config=configs/scalemae_5band.py --config.data.path=TILES --workdir=SHARED_DIR
# Submit it with the Python environment active. Options to sbatch overrule those below.
#SBATCH --job-name=satjax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

# Slurm runs a copy of this script, so its own path leads nowhere.
submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(.*/\)slurm\.sh.*|\1|p')
for launch in "${SATJAX_LAUNCH:-}" "$submitted" "$SLURM_SUBMIT_DIR/launch"; do
  [ ! -x "$launch/process.sh" ] || break
done
if [ ! -x "$launch/process.sh" ]; then
  echo "satjax: error: Cannot find process.sh. Set SATJAX_LAUNCH to satjax's launch folder." >&2
  exit 2
fi
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
[ "$SLURM_JOB_NUM_NODES" -gt 1 ] || first=127.0.0.1
export SATJAX_COORDINATOR=${SATJAX_COORDINATOR:-$first:$((20000 + SLURM_JOB_ID % 10000))}
# Some releases of srun do not inherit --cpus-per-task. srun refuses it together with --cpus-per-gpu.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

# The warning of the time limit reaches the processes alone. scancel and preemption reach this shell too, and
# then it is for Slurm to say whether the job returns.
ended_by_slurm=0
trap 'ended_by_slurm=1' TERM

status=0
srun --kill-on-bad-exit=0 --wait=180 "$launch/process.sh" "$@" || status=$?
if [ "$status" -eq 143 ] && [ "$ended_by_slurm" -eq 0 ]; then
  echo "Requeueing job $SLURM_JOB_ID, which resumes from the newest checkpoint."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
