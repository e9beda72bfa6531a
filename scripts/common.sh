# shellcheck shell=bash
# What the test scripts share: headings, and the list of what was skipped.

step() { printf '\n== %s\n' "$1"; }

# skip WHAT WHY. In CI that is a failure. tests/support/skip.rs and tests/clients/support.py do the same.
skip() {
    if [[ ${CI-} == true ]]; then
        echo "cannot run here: $1: $2" >&2
        exit 1
    fi
    echo "SKIPPED $1: $2" >&2
    [[ -z ${STOCKADE_TEST_SKIPS-} ]] || printf '%s\t%s\n' "$1" "${2//$'\n'/ }" >>"$STOCKADE_TEST_SKIPS"
}

# Prints each reason once, with what was skipped for it.
list_skips() {
    [[ -s $STOCKADE_TEST_SKIPS ]] || return 0
    step "Skipped"
    LC_ALL=C sort -u -t $'\t' -k 2 -k 1,1 "$STOCKADE_TEST_SKIPS" |
        awk -F '\t' '$2 != why { why = $2; print why } { print "    " $1 }'
}

# Whether python3 can make the venvs of the linters and the Python tests.
has_python() {
    python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}
# shellcheck disable=SC2034
NO_PYTHON="python3 is older than 3.11, or lacks its venv module"

# Puts a tool from conda-forge on the PATH, installing it under target/. Without micromamba, any version
# that is on the PATH will do. Fails, after a skip, if there is neither.
find_tool() {
    local -A version_of=([actionlint]=1.7.12 [cargo-deny]=0.19.0)
    local prefix=$PWD/target/tools/$1-${version_of[$1]}
    if [[ ! -x $prefix/bin/$1 ]] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --channel conda-forge --prefix "$prefix" "$1=${version_of[$1]}" || exit
    fi
    PATH=$prefix/bin:$PATH
    command -v "$1" >/dev/null && return
    skip "$1" "micromamba is not installed"
    return 1
}
