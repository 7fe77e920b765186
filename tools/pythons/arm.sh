#!/bin/bash
# Builds FOLDER/python, an aarch64 Python that runs under qemu-user. It shows results, not speed.
# Needs Debian 12 on x86-64, and installs nothing outside FOLDER. CPU=name chooses one of qemu's processors.
set -euo pipefail
tools=$(dirname "$(realpath "$0")")
mkdir -p "${1:?usage: arm.sh FOLDER}"
cd "$1"
here=$PWD

unpack() {
  local architecture=$1
  shift
  mkdir -p "$architecture"/{lists,archives}/partial
  # With an empty list of installed packages, apt fetches every dependency.
  : > status
  local apt=(apt-get -qq -oAPT::Architecture="$architecture" -oAPT::Architectures="$architecture" -oDebug::NoLocking=1
    -oDir::State::Lists="$here/$architecture/lists" -oDir::State::status="$here/status" -oDir::Cache="$here/$architecture")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends "$@"
  for package in "$architecture"/archives/*.deb; do dpkg -x "$package" "$architecture/root"; done
}
unpack amd64 qemu-user-static
unpack arm64 python3.11 libstdc++6

rm -rf site
python3 "$tools/requirements.py" > requirements.txt
python3 -m pip install -q --target site --python-version 3.11 --only-binary=:all: -r requirements.txt \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64

# -0 makes this script sys.executable, so that child processes are emulated too.
cat > python <<END
#!/bin/sh
export PYTHONHOME="$here/arm64/root/usr" PYTHONPATH="$here/site\${PYTHONPATH:+:\$PYTHONPATH}"
exec "$here/amd64/root/usr/bin/qemu-aarch64-static" -cpu "\${CPU:-neoverse-n1}" -L "$here/arm64/root" \\
  -0 "$here/python" "$here/arm64/root/usr/bin/python3.11" "\$@"
END
chmod +x python
