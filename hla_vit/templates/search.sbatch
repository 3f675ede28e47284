#!/usr/bin/env bash
# sbatch launch/search.sbatch --data PACK --out FOLDER [options]
# With `reproduce` as its first argument, it runs the paper's experiments instead.
# Submit from a shared folder, with hla-vit's environment active. Edit only these resources:
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00

#SBATCH --job-name=hla-vit-search
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if ! command -v hla-vit >/dev/null; then
  echo "error: hla-vit is not on PATH. Activate its environment before sbatch." >&2
  exit 1
fi
command=search
[[ ${1:-} == reproduce ]] && command=$1 && shift

# Ray runs the code of whoever reaches its ports. The token travels only in this job's environment.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

address_of() { scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p' | xargs getent ahostsv4 | awk '{print $1; exit}'; }
head_port=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
head=$(address_of "$SLURMD_NODENAME"):$head_port
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
scratch=$(mktemp -du /tmp/ray.XXXXXXXX)

start_ray() {
  role=(--head --port="$head_port" --include-dashboard=false --temp-dir="$scratch")
  if [[ $SLURMD_NODENAME != "$1" ]]; then
    role=(--address="$head")
    until (: <"/dev/tcp/${head/://}") 2>/dev/null; do sleep 1; done
  fi
  exec python3 -m hla_vit.search.driver "$scratch" "$(address_of "$SLURMD_NODENAME")" "${role[@]}" \
    --num-cpus="$cpus" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" >/dev/null
}
export -f address_of start_ray
export head head_port cpus scratch
srun --cpus-per-task="$cpus" --quiet bash -c 'start_ray "$0"' "$SLURMD_NODENAME" &
cluster=$!

HLA_VIT_RAY_NODES=$SLURM_JOB_NUM_NODES hla-vit "$command" --address "$head" "$@" &
driver=$!
warned=
trap 'warned=yes; kill "$driver"' USR1
trap 'kill "$driver"' TERM
# A trapped signal ends `wait` early.
while wait "$driver"; status=$?; kill -0 "$driver" 2>/dev/null; do :; done

# Ending the step ends this job's Ray alone; `ray stop` would end the user's other clusters too.
echo "Stopping Ray. SLURM reports that as a cancelled step."
kill "$cluster" 2>/dev/null
wait "$cluster"
srun --quiet --overlap rm -rf "$scratch"
[[ $warned && $status != 0 ]] && exec scontrol requeue "$SLURM_JOB_ID"
exit "$status"
