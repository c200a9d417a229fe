# Shared by `windows` and `arm`, which install another system's Python under .venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=${PYTHON:-python3}
unset PYTHONDONTWRITEBYTECODE # each process would compile all its imports again, slowly

# require PROGRAM ADVICE
require() {
    command -v "$1" >/dev/null || { echo "$1 is not on the PATH. $2" >&2; exit 1; }
}

# install_wheels FOLDER PIP_OPTION...: what graphkit and its core tests need, unless it is there.
install_wheels() {
    local folder=$1 wanted
    shift
    wanted=$(
        sed -nE '/^install_requires/,/^$/s/^ +([[:alpha:]].*)/\1/p' "$root/setup.cfg"
        printf '%s\n' colorama onnxruntime pytest
    )
    [ "$wanted" = "$(cat "$folder/wanted.txt" 2>/dev/null)" ] && return
    rm -rf "$folder"
    "$python" -m pip install -q --no-compile --only-binary=:all: --target "$folder" "$@" $wanted >&2
    echo "$wanted" >"$folder/wanted.txt"
}
