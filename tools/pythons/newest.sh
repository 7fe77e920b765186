#!/bin/bash
# Builds FOLDER/python: conda-forge's newest Python, with the newest packages that pyproject.toml allows. Needs micromamba.
set -euo pipefail
tools=$(dirname "$(realpath "$0")")
mkdir -p "${1:?usage: newest.sh FOLDER}"
cd "$1"

rm -rf py
micromamba create -q -y -r "$PWD/mamba" -p "$PWD/py" --override-channels -c conda-forge python pip
python3 "$tools/requirements.py" > requirements.txt
py/bin/python -m pip install -q --only-binary=:all: -r requirements.txt
ln -sf py/bin/python python
