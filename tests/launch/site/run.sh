#!/usr/bin/env bash
# Runs a command at a small site of two hosts, `first` and `second`, with a real SLURM or sshd.
#
#   run.sh DAEMONS STATE slurm|ssh COMMAND...
#
# DAEMONS is what unpack.sh made, and STATE an empty folder. The daemons trust everyone, so all
# runs in namespaces of its own: its network has only loopback, and its processes end with it.
set -euo pipefail
if (($$ != 1)); then
  exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
daemons=$1 state=$2 kind=$3
shift 3

hostname head
ip link set lo up
ip address add 10.0.0.1/32 dev lo # getaddrinfo finds no IPv4 address if there is only 127.0.0.1
printf '127.0.0.1 localhost\n10.0.0.1 head first second\n' >"$state/hosts"
printf 'root:x:0:0::%s:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n' "$state" >"$state/passwd"
mount --bind "$state/hosts" /etc/hosts
mount --bind "$state/passwd" /etc/passwd
libraries=$(echo "$daemons"/usr/lib/*-linux-gnu)
export LD_LIBRARY_PATH=$libraries:$libraries/slurm-wlm PATH=$state/bin:$daemons/usr/bin:$PATH

start_slurm() {
  export SLURM_CONF=$state/slurm.conf
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MailProg=/bin/true
PluginDir=$libraries/slurm-wlm
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd-%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=first NodeHostname=head Port=6821
NodeName=second NodeHostname=head Port=6822
PartitionName=all Nodes=ALL Default=YES
END
  "$daemons"/usr/sbin/slurmctld-wlm -D >"$state/slurmctld.log" 2>&1 &
  until scontrol ping >/dev/null; do sleep 0.1; done
  for node in first second; do
    "$daemons"/usr/sbin/slurmd-wlm -D -N $node -d "$daemons"/usr/sbin/slurmstepd-wlm \
      >"$state/$node.log" 2>&1 &
  done
  until [[ $(sinfo --noheader --format=%D%T) == 2idle ]]; do sleep 0.1; done
}

start_ssh() {
  mount -t tmpfs tmpfs /run
  mkdir /run/sshd "$state/bin"
  ssh-keygen -q -t ed25519 -N '' -f "$state/key"
  echo "* $(cat "$state/key.pub")" >"$state/known"
  printf 'IdentityFile %s\nUserKnownHostsFile %s\n' "$state/key" "$state/known" >"$state/ssh_config"
  printf '#!/bin/bash\nexec %q -F %q "$@"\n' "$daemons/usr/bin/ssh" "$state/ssh_config" >"$state/bin/ssh"
  chmod +x "$state/bin/ssh"
  "$daemons"/usr/sbin/sshd -D -E "$state/sshd.log" -f /dev/null -h "$state/key" \
    -o AuthorizedKeysFile="$state/key.pub" -o StrictModes=no -o PidFile=none &
  until grep -qs listening "$state/sshd.log"; do sleep 0.1; done
}

"start_$kind"
"$@"
