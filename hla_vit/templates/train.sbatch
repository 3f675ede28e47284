#!/usr/bin/env bash
# sbatch launch/train.sbatch --data PACK --out RUN [settings]
# Submit from a shared folder, with hla-vit's environment active. Edit only these resources:
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00

#SBATCH --job-name=hla-vit
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
MAX_CRASHES=3

if ! command -v hla-vit >/dev/null; then
  echo "error: hla-vit is not on PATH. Activate its environment before sbatch." >&2
  exit 1
fi

# No signal reaches the ranks safely through srun and the launcher, so they watch for a file.
export HLA_VIT_JOB_DIR=$PWD/.hla-vit-job-$SLURM_JOB_ID
mkdir -p "$HLA_VIT_JOB_DIR" || exit
rm -f "$HLA_VIT_JOB_DIR"/{stop,outcome}
warned=
trap 'warned=yes; touch "$HLA_VIT_JOB_DIR/stop"' USR1
trap 'touch "$HLA_VIT_JOB_DIR/stop"; ended_by_slurm=yes' TERM

# One rank for each GPU; without GPUs, one for each node.
ranks=${SLURM_GPUS_ON_NODE:-1}
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > ranks ? cpus / ranks : 1))}
# Each rank finds its own network interface from this name, even where it means 127.0.1.1.
address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')

# torchrun is what `accelerate launch` calls; unlike it, it reads no config from the home folder.
srun --cpus-per-task="$cpus" --kill-on-bad-exit=1 --wait=0 \
  bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" --master-addr="$address" --master-port="$port" \
  -m hla_vit train "$@" &
step=$!
# A trapped signal ends `wait` early.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

# With a GraceTime, SLURM signals a preempted job but leaves it running, and never requeues one that exits.
preempted() { [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING*PreemptTime=[0-9]* ]]; }

outcome=$(head -n 1 "$HLA_VIT_JOB_DIR/outcome" 2>/dev/null)
if [[ $outcome && $outcome != running && $outcome != stopped ]]; then
  : # The run finished or was refused, so running again would change nothing.
elif preempted; then
  exec scontrol requeue "$SLURM_JOB_ID"
elif [[ ${ended_by_slurm:-} ]]; then
  : # The job was cancelled, or SLURM is requeueing it already.
elif [[ $outcome == stopped && $warned ]]; then
  exec scontrol requeue "$SLURM_JOB_ID"
elif [[ $outcome == running ]]; then
  echo >>"$HLA_VIT_JOB_DIR/crashes"
  (($(wc -l <"$HLA_VIT_JOB_DIR/crashes") <= MAX_CRASHES)) && exec scontrol requeue "$SLURM_JOB_ID"
fi
rm -rf "$HLA_VIT_JOB_DIR"
exit "$status"
