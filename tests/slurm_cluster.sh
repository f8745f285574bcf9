#!/usr/bin/env bash
# A two-node Slurm cluster on loopback, with its files in the folder $1. Start it as root, in new network and process namespaces.
set -euo pipefail
S=$1
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # Slurm resolves no name without a second address
mkdir -p "$S"/{state,n1,n2,munge}
chmod 700 "$S/munge"
export SLURM_CONF=$S/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket=$S/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$S/state
SlurmdSpoolDir=$S/%n
SlurmctldPidFile=$S/ctld.pid
SlurmdPidFile=$S/%n.pid
SlurmctldLogFile=$S/ctld.log
SlurmdLogFile=$S/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16818 CPUs=2 RealMemory=4000 Gres=gpu:fake:2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16819 CPUs=2 RealMemory=4000 Gres=gpu:fake:2
PartitionName=low Nodes=n1,n2 Default=YES State=UP PriorityTier=1 GraceTime=60
PartitionName=abrupt Nodes=n1,n2 State=UP PriorityTier=1
PartitionName=returning Nodes=n1,n2 State=UP PriorityTier=1 PreemptMode=REQUEUE GraceTime=60
PartitionName=high Nodes=n1,n2 State=UP PriorityTier=2
END
# Slurm hands out these devices as it would GPUs.
printf 'Name=gpu Type=fake File=%s\n' /dev/zero /dev/full > "$S/gres.conf"

mungekey --create --keyfile="$S/munge/key"
munged --foreground --force --key-file="$S/munge/key" --socket="$S/munge.sock" --pid-file="$S/munge/pid" \
    --seed-file="$S/munge/seed" &
until test -S "$S/munge.sock"; do sleep 0.1; done
slurmctld -D -c &
slurmd -D -N n1 &
slurmd -D -N n2 &
read -r || true # until the tests close the pipe; the namespace then ends, and all in it
