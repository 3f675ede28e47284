#!/usr/bin/env bash
# slurm_cluster.sh FOLDER: under two_hosts.sh, runs a SLURM node on each host until standard input closes.
# Each line of standard input runs as a command on n1, and is answered with its output and a line "done".
set -u
home=$1
mkdir -p "$home"/{state,n1,n2}
head -c 128 /dev/urandom >"$home/munge.key"
chmod 400 "$home/munge.key"
export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
SlurmdUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=5
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1,n2 CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES State=UP GraceTime=600
PartitionName=urgent Nodes=n1,n2 State=UP PriorityTier=2
CONF
{
  munged -F -f --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
    --seed-file="$home/munge.seed" &
  until [[ -S $home/munge.socket ]]; do sleep 0.1; done
  slurmctld -D &
  slurmd -D -N n1 &
  $ON_N2 slurmd -D -N n2 &
} >"$home/daemons.log" 2>&1 </dev/null
trap 'scancel --me; for _ in {1..100}; do [[ $(squeue -h) ]] || break; sleep 0.3; done; kill $(jobs -p); wait' EXIT
while IFS= read -r line; do
  bash -c "$line" 2>&1 </dev/null
  echo done
done
