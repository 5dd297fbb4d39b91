#!/usr/bin/env bash
# Unpacks Debian's SLURM and OpenSSH into a folder, and installs nothing.
#
#   tests/launch/site/unpack.sh .venv/daemons
set -euo pipefail
target=$(realpath -m "${1:?usage: unpack.sh FOLDER}")
downloads=$(mktemp -d)
trap 'rm -rf "$downloads"' EXIT
cd "$downloads"

wanted=(slurmctld slurmd slurm-client slurm-wlm-basic-plugins openssh-server openssh-client)
mapfile -t lacking < <(
  apt-get install --simulate --no-install-recommends "${wanted[@]}" | awk '/^Inst lib/ {print $2}'
)
apt-get download -qq "${wanted[@]}" "${lacking[@]}"
mkdir -p "$target"
for package in *.deb; do dpkg -x "$package" "$target"; done
