#!/bin/bash
# Builds FOLDER/python: the oldest Python and packages that pyproject.toml allows. Needs micromamba.
set -euo pipefail
tools=$(dirname "$(realpath "$0")")
mkdir -p "${1:?usage: oldest.sh FOLDER}"
cd "$1"

rm -rf py
micromamba create -q -y -r "$PWD/mamba" -p "$PWD/py" --override-channels -c conda-forge python=3.11 pip
python3 "$tools/requirements.py" --oldest > requirements.txt
py/bin/python -m pip install -q --only-binary=:all: -r requirements.txt
ln -sf py/bin/python python
