#!/usr/bin/env bash
# slurm_cluster.sh FOLDER: runs two SLURM nodes on loopback until standard input closes, and runs each
# line of standard input as a command there, answering with its output and a line "done".
set -u
home=$1
mkdir -p "$home"/{state,n1,n2}
head -c 128 /dev/urandom >"$home/munge.key"
chmod 400 "$home/munge.key"
export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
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
NodeName=n1 NodeAddr=127.0.0.2 NodeHostname=$(hostname -s) Port=17001 CPUs=1
NodeName=n2 NodeAddr=127.0.0.2 NodeHostname=$(hostname -s) Port=17002 CPUs=1
PartitionName=all Nodes=n1,n2 Default=YES State=UP
CONF
{
  munged -F -f --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munge.pid" \
    --seed-file="$home/munge.seed" &
  until [[ -S $home/munge.socket ]]; do sleep 0.1; done
  slurmctld -D &
  slurmd -D -N n1 &
  slurmd -D -N n2 &
} >"$home/daemons.log" 2>&1 </dev/null
trap 'scancel --me; for _ in {1..100}; do [[ $(squeue -h) ]] || break; sleep 0.3; done; kill $(jobs -p); wait' EXIT
while IFS= read -r line; do
  bash -c "$line" 2>&1 </dev/null
  echo done
done
