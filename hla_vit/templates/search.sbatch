#!/usr/bin/env bash
# sbatch launch/search.sbatch --data PACK --out FOLDER [options]
# With `sweep` or `reproduce` as its first argument, it runs that command instead of a search.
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
[[ ${1:-} =~ ^(search|sweep|reproduce)$ ]] && command=$1 && shift

# Ray runs the code of whoever reaches its ports. The token travels only in this job's environment.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# This node's own name may mean 127.0.1.1 here, so its address comes from its route to another node.
peer=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxFm 1 "$SLURMD_NODENAME" || echo "$SLURMD_NODENAME")
peer=$(scontrol show node "$peer" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
head_ip=$(python3 -m hla_vit.addresses "$peer") || exit
head_port=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
scratch=$(mktemp -du /tmp/ray.XXXXXXXX)

start_ray() {
  local head_node=$1 script_pid=$2
  # A preemption's TERM may reach only this step. Pass it on, and stay so that the trials can save.
  trap '[[ $SLURMD_NODENAME == "$head_node" ]] && kill "$script_pid"; sleep 60; exit' TERM
  role=(--head --port="$head_port" --include-dashboard=false --temp-dir="$scratch")
  if [[ $SLURMD_NODENAME != "$head_node" ]]; then
    role=(--address="$head_ip:$head_port")
    until (: <"/dev/tcp/$head_ip/$head_port") 2>/dev/null; do sleep 1; done
  fi
  python3 -m hla_vit.search.driver "$scratch" "$head_ip" "${role[@]}" \
    --num-cpus="$cpus" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" >/dev/null &
  wait $!
}
export -f start_ray
export head_ip head_port cpus scratch

HLA_VIT_RAY_NODES=$SLURM_JOB_NUM_NODES hla-vit "$command" --address "$head_ip:$head_port" "$@" &
driver=$!
warned=
trap 'warned=yes; kill "$driver"' USR1
trap 'trap "" TERM; kill "$driver"' TERM
srun --cpus-per-task="$cpus" --quiet --wait=0 bash -c 'start_ray "$@"' ray "$SLURMD_NODENAME" $$ &
cluster=$!
# A trapped signal ends `wait` early.
while wait "$driver"; status=$?; kill -0 "$driver" 2>/dev/null; do :; done

# With a GraceTime, SLURM signals a preempted job but leaves it running, and never requeues one that exits.
preempted() { [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; }

if ((status != 0 && status != 143)) && preempted; then
  # The same TERM ends Ray's daemons, which can take the driver with them before the trials have saved.
  echo "Waiting a minute for the trials to save."
else
  # Ending the step ends this job's Ray alone; `ray stop` would end the user's other clusters too.
  echo "Stopping Ray. SLURM reports that as a cancelled step."
  kill "$cluster" 2>/dev/null
fi
wait "$cluster"
srun --quiet --overlap rm -rf "$scratch"

if ((status != 0)) && { [[ $warned ]] || preempted; }; then
  echo "Requeueing, to continue where the trials stopped."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
