#!/usr/bin/env bash
# Runs a single-node Slurm cluster on loopback, as the calling user, until it is terminated.
# It needs Debian's slurm-wlm.
#
#   tools/one_node_slurm.sh DIRECTORY [CONTROLLER_PORT NODE_PORT] &
#   export SLURM_CONF=DIRECTORY/slurm.conf
#
# A job in the partition `urgent` preempts those in `main`. The node has four fake GPUs: Slurm allocates them and sets
# CUDA_VISIBLE_DEVICES, but their device files are links to /dev/null.
set -euo pipefail
mkdir -p "${1:?Specify a directory for the cluster}"/{state,spool}
directory=$(realpath "$1")
node=$(hostname -s)
export SLURM_CONF=$directory/slurm.conf PATH=$PATH:/usr/sbin

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=${2:-16817}
SlurmdPort=${3:-16818}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$directory/munge.socket,cred_expire=10
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/controller.pid
SlurmdPidFile=$directory/node.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=100000 Gres=gpu:4
PartitionName=main Nodes=ALL PriorityTier=1 Default=YES GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF
for index in {0..3}; do ln -sf /dev/null "$directory/gpu$index"; done
echo "Name=gpu File=$directory/gpu[0-3] Flags=nvidia_gpu_env" > "$directory/gres.conf"

trap 'set +e; scancel --me; sleep 2; kill $(jobs -p); wait' EXIT
(umask 077 && head -c 128 /dev/urandom > "$directory/munge.key")
munged --foreground --force --socket="$directory/munge.socket" --key-file="$directory/munge.key" \
  --pid-file="$directory/munge.pid" --seed-file="$directory/munge.seed" &> "$directory/munge.log" &
sleep 1
slurmctld -D &> "$directory/controller.log" &
slurmd -D &> "$directory/node.log" &
wait -n
