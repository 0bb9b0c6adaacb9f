#!/usr/bin/env bash
# N processes on this machine, over loopback. They share its GPUs evenly, or else run on the CPU.
#   launch/local.sh 2 --config=configs/scalemae_5band.py:tiny
set -euo pipefail

if ! [[ ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 N ARGS...   (N processes; ARGS go to satjax.main)" >&2
  exit 2
fi
count=$1
shift

port=$("${PYTHON:-python}" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export SATJAX_COORDINATOR=127.0.0.1:$port SATJAX_PROCESS_COUNT=$count SATJAX_LOCAL_COUNT=$count
export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}

pids=()
signal() { kill "-$1" "${pids[@]}" 2>/dev/null || true; }
trap 'signal TERM' TERM
trap 'signal TERM; trap "signal KILL" INT' INT
for ((id = 0; id < count; id++)); do
  SATJAX_PROCESS_ID=$id "$(dirname "$0")/process.sh" "$@" &
  pids+=($!)
done

status=0
while ((${#pids[@]})); do
  sleep 0.2 || true # Ctrl-C ends it too.
  for index in "${!pids[@]}"; do
    ! kill -0 "${pids[index]}" 2>/dev/null || continue
    code=0
    wait "${pids[index]}" || code=$?
    unset "pids[index]"
    if ((code && !status)); then
      status=$code
      signal TERM # One that fails before the run has formed would leave the others waiting.
    fi
  done
done
exit "$status"
