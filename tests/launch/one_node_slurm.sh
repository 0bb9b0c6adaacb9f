# Starts a one-node Slurm in the current folder, lets the script $1 meet its time limit once, and then cancels it.
set -euo pipefail

node=$(hostname -s)
export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
SelectType=select/linear
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
mkdir state spool
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
trap 'scancel --signal=KILL --full "${job:-0}" || true; kill $(jobs -p); wait' EXIT

wait_until() {
  for _ in $(seq 300); do
    eval "$1" && return
    sleep 1
  done
  echo "Never true: $1"
  exit 1
}

wait_until 'sinfo -h -o %t | grep -q idle'
job=$(sbatch --parsable --ntasks-per-node=2 --time=4 --signal=TERM@90 --output=job.out "$1" \
  --config=mae:tiny --workdir=run --config.steps=1000000 --config.checkpoint_every=1000000)
wait_until 'grep -q "Resuming at" job.out'
lines=$(wc -l <run/metrics.jsonl)
wait_until '[ "$(wc -l <run/metrics.jsonl)" -gt "$lines" ]'
scancel "$job"
wait_until '[ -z "$(squeue -h)" ]'
