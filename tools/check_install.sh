#!/usr/bin/env bash
# Installs the committed project from a wheel and from a git URL, and trains with each outside the checkout.
# Usage: tools/check_install.sh PYTHON, an interpreter that already has the dependencies.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" source
"$python" -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

for origin in "$scratch"/dist/*.whl "git+file://$root"; do
    rm -rf venv run
    "$python" -m venv venv
    installed=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    venv/bin/pip install --quiet --no-deps "$origin"
    for name in apps configs tests tools; do
        [[ ! -e $installed/$name ]] || { echo "$origin installs a top-level $name"; exit 1; }
    done
    # A package that setup.cfg does not list is dropped without a word.
    git -C "$root" ls-tree -r --name-only HEAD sslrun apps configs | while read -r file; do
        [[ -f $installed/sslrun/${file#sslrun/} ]] || { echo "$origin lacks $file"; exit 1; }
    done
    # Borrow torch and the rest. A folder named in a .pth file brings no editable install along.
    echo "$libraries" > "$installed/libraries.pth"
    [[ $(venv/bin/python -c 'import sslrun; print(sslrun.__file__)') == "$installed"/* ]]
    venv/bin/sslrun train train.steps=3 distributed.nproc=2 eval.bank_size=500 model.width=8 run.dir=run
    grep -q '"state": "finished", "step": 3' run/status.json
    echo "Installed from $origin and trained."
done
