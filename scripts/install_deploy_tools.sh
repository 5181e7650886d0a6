#!/usr/bin/env bash
# Installs the real programs against which `make test-deploy` checks the files in deploy/
# and the status page.
# Needs root on Debian 12, npm and micromamba. What is not a Debian package goes into the folder $1.
set -euo pipefail
mkdir -p "$1"
tools=$(realpath "$1")

for program in apt-get npm micromamba; do
  command -v "$program" >/dev/null || { echo "test-deploy needs $program" >&2; exit 1; }
done
[[ $(id -u) == 0 ]] || { echo "test-deploy needs root, for namespaces and packages" >&2; exit 1; }

# The pin keeps apt from upgrading the host's systemd, and the policy from starting the servers.
systemd=$(dpkg-query -W -f '${Version}' systemd 2>/dev/null || true)
if [[ ! -e /usr/sbin/policy-rc.d ]]; then
  install -m 755 <(printf '#!/bin/sh\nexit 101\n') /usr/sbin/policy-rc.d
  trap 'rm /usr/sbin/policy-rc.d' EXIT
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends >/dev/null \
  podman buildah crun chromium iproute2 mmdebstrap prometheus prometheus-alertmanager \
  "systemd-container${systemd:+=$systemd}"

# A small Debian: systemd boots in it, and it stands in for vLLM's image.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
rm -rf "$tools/rootfs"
mmdebstrap --quiet --variant=apt --include=python3,python3-pip,python3-venv,systemd,dbus \
  bookworm "$tools/rootfs" "$mirror"

# So that the image builds without a network.
python3 -m pip download --quiet --dest "$tools/rootfs/wheels" --python-version 3.11 --only-binary :all: \
  hatchling py-spy "$(dirname "$0")/..[nvml]"

micromamba create --quiet --yes --prefix "$tools/conda" --channel conda-forge \
  kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose
npm install --silent --no-fund --no-audit --prefix "$tools/node" @grafana/schema@13 typescript@5
