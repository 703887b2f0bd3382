# Sourced by the other scripts. Programs go into a cache folder, which every checkout shares.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=${SURELOOP_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/sureloop}
. "$ROOT/scripts/versions"

say() { echo "$*" >&2; }
die() { say "$*"; exit 1; }

# from_conda PROGRAM PACKAGE: put PROGRAM on PATH, from conda-forge unless it is there already.
from_conda() {
  command -v "$1" >/dev/null && return
  conda_install "$@"
  PATH=$PATH:$prefix/bin
}

# conda_install PROGRAM PACKAGE: install it from conda-forge once, and set $prefix to its folder.
conda_install() {
  local conda
  prefix=$TOOLS/${2//[^a-zA-Z0-9.]/-}
  if [ ! -x "$prefix/bin/$1" ]; then
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    [ -n "$conda" ] || die "$2 is not on PATH. Install it, or install micromamba, which fetches it."
    say "Installing $2 from conda-forge into $prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$2" >&2
  fi
}

# from_pypi PROGRAM PACKAGE: put the pinned PROGRAM first on PATH, in an environment of its own.
from_pypi() {
  local prefix=$TOOLS/${2//[^a-zA-Z0-9.]/-}
  if [ ! -x "$prefix/only/$1" ]; then
    say "Installing $2 into $prefix"
    "${PYTHON:-python3}" -m venv --clear "$prefix"
    "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check "$2" >&2
    mkdir "$prefix/only" # Keeps that environment's own python off PATH.
    ln -s "../bin/$1" "$prefix/only/$1"
  fi
  PATH=$prefix/only:$PATH
}
