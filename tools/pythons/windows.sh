#!/bin/bash
# Builds FOLDER/python, a Windows Python that runs under wine 8. It shows results, not speed.
# Needs Debian 12 on x86-64 and micromamba, and installs nothing outside FOLDER.
set -euo pipefail
tools=$(dirname "$(realpath "$0")")
mkdir -p "${1:?usage: windows.sh FOLDER}"/{lists,archives}/partial
cd "$1"
here=$PWD

apt=(apt-get -qq -oDir::State::Lists="$here/lists" -oDir::Cache="$here" -oDebug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" download wine64 libwine wine libz-mingw-w64
for package in *.deb; do dpkg -x "$package" root; done
cp root/usr/x86_64-w64-mingw32/lib/zlib1.dll root/usr/lib/x86_64-linux-gnu/wine/x86_64-windows/
cp root/usr/lib/wine/wineserver64 root/usr/lib/wine/wineserver

rm -rf py
micromamba create -q -y -r "$here/mamba" -p "$here/py" --platform win-64 --override-channels -c conda-forge python=3.12
# Both call functions that wine 8 lacks, and Python does without either.
rm py/DLLs/_wmi.pyd
echo "import _winapi; del _winapi.CopyFile2" > py/Lib/sitecustomize.py
# Later releases of safetensors link to a DLL that wine 8 lacks. pip reads markers for this machine, so it would leave
# out what only Windows needs: colorama, for pytest and tqdm, and psutil.
python3 "$tools/requirements.py" | sed 's/^safetensors.*/safetensors==0.4.2/' > requirements.txt
python3 -m pip install -q --no-compile --target py/Lib/site-packages --python-version 3.12 --only-binary=:all: \
  --platform win_amd64 -r requirements.txt colorama psutil

# Python cannot start if wine hands it a file as a standard stream, so both are pipes.
cat > python <<END
#!/bin/bash
set -o pipefail
export WINEPREFIX="$here/prefix" WINEDEBUG=-all WINEPATH="Z:$here/py/Library/bin"
export WINELOADER="$here/root/usr/lib/wine/wine64" WINESERVER="$here/root/usr/lib/wine/wineserver64"
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe=;ucrtbase=n,b"
unset PYTHONPYCACHEPREFIX PYTHONDONTWRITEBYTECODE
"\$WINELOADER" "$here/py/python.exe" "\$@" < /dev/null 2>&1 | cat
END
chmod +x python
