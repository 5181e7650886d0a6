#!/bin/sh
# Lays out, under $2, the files that the Dockerfile adds to the image, from the source in $1.
# The supervisor gets its own copy of every package, so it neither changes nor needs the image's.
set -eu
home=/opt/vllm-supervisor
python=$(python3 -c 'import sys; print(sys.executable)')

if "$python" -m pip --version >/dev/null 2>&1; then
  "$python" -m pip install --no-cache-dir --target "$2$home" "$1[nvml]" py-spy
else
  uv pip install --no-cache --compile-bytecode --python "$python" --target "$2$home" "$1[nvml]" py-spy
fi

# Not PYTHONPATH, which vLLM would inherit.
cat >"$2$home/bin/vllm-supervisor" <<LAUNCHER
#!$python -IS
import sys

sys.path.append("$home")
from vllm_supervisor.cli.main import main

sys.exit(main())
LAUNCHER
mkdir -p "$2/usr/local/bin" "$2/var/lib"
ln -s "$home/bin/vllm-supervisor" "$2/usr/local/bin/"
# For whichever user the container runs as. Each port's folder in it is private.
mkdir -m 1777 "$2/var/lib/vllm-supervisor"
