#!/usr/bin/env bash
# Starts one process of a run. Every other launcher goes through here, so the GPU flags stand here alone.
#   launch/process.sh --config=configs/scalemae_5band.py --config.data.path=TILES      # all of this machine's GPUs
#   mpirun -n 16 -N 8 --bind-to none -x SATJAX_COORDINATOR=node1:7345 launch/process.sh --config=...
# The flags are not in the library because XLA refuses to start with one that it has retired.
set -euo pipefail

here=1 place=0 # The processes on this host, and this one's place among them.
if [ -n "${SATJAX_COORDINATOR:-}" ]; then
  if [ -n "${SATJAX_PROCESS_ID:-}" ]; then
    here=${SATJAX_LOCAL_COUNT:-1} place=$((SATJAX_PROCESS_ID % here))
  elif [ -n "${OMPI_COMM_WORLD_RANK:-}" ]; then
    export SATJAX_PROCESS_ID=$OMPI_COMM_WORLD_RANK SATJAX_PROCESS_COUNT=$OMPI_COMM_WORLD_SIZE
    here=$OMPI_COMM_WORLD_LOCAL_SIZE place=$OMPI_COMM_WORLD_LOCAL_RANK
  elif [ -n "${SLURM_PROCID:-}" ]; then
    export SATJAX_PROCESS_ID=$SLURM_PROCID SATJAX_PROCESS_COUNT=$SLURM_NTASKS
    here=$((SLURM_NTASKS / SLURM_STEP_NUM_NODES)) place=$SLURM_LOCALID
  fi
fi

gpus=0
if [ "${JAX_PLATFORMS:-}" != cpu ] && command -v nvidia-smi >/dev/null; then
  if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
    gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true)
  else
    gpus=$(nvidia-smi -L | grep -c '^GPU' || true)
  fi
fi

if [ "$gpus" -gt 0 ]; then
  if [ $((gpus % here)) -ne 0 ]; then
    echo "satjax: error: $here processes cannot share $gpus GPUs evenly. Start one for each GPU, with all in sight." >&2
    exit 2
  fi
  export JAX_LOCAL_DEVICE_IDS=${JAX_LOCAL_DEVICE_IDS:-$(seq -s, $((place * gpus / here)) $(((place + 1) * gpus / here - 1)))}
  block=50331648 # One ViT-L block's gradients, so that sending them overlaps the rest of the pass.
  flags=(
    --xla_gpu_enable_latency_hiding_scheduler=true
    --xla_gpu_all_reduce_combine_threshold_bytes=$block
    --xla_gpu_all_gather_combine_threshold_bytes=$block
    --xla_gpu_reduce_scatter_combine_threshold_bytes=$block
  )
  export XLA_FLAGS="${flags[*]} ${XLA_FLAGS:-}"
  if [ -z "${XLA_PYTHON_CLIENT_MEM_FRACTION:-}" ]; then # jaxlib refuses that deprecated name together with this one.
    export XLA_CLIENT_MEM_FRACTION=${XLA_CLIENT_MEM_FRACTION:-0.9}
  fi
  export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} # Fail, rather than train on the CPU, if CUDA is missing.
fi
exec "${PYTHON:-python}" -m satjax.main "$@"
