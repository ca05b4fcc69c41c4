# shellcheck shell=bash disable=SC2154  # lib.sh sets bin and tools.
# The SDK lane. The clients' pins conflict, so each tests/sdk/requirements-NAME.txt has a venv of its own.

sdk_work=$bin/sdk-work

# venv NAME [PIP FLAGS]
venv() { venv_of "tests/sdk/requirements-$1.txt" "$@"; }

# [python=PATH] venv_of REQUIREMENTS NAME [PIP FLAGS]
venv_of() {
    local requirements=$1 folder=$sdk_work/$2
    (($# == 2)) && cmp -s "$requirements" "$folder/installed" && return
    python3 -c 'import ensurepip' 2>/dev/null || need ensurepip=python3-venv
    say "installing $requirements"
    "${python:-python3}" -m venv "$folder"
    "$folder/bin/pip" install --quiet --no-compile --disable-pip-version-check "${@:3}" -r "$requirements"
    cp "$requirements" "$folder/installed"
}

# Harbor needs Python 3.12 or later.
harbor_venv() {
    local python=python3
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
        python=$tools/python/bin/python3
        if [[ ! -x $python ]]; then
            command -v micromamba >/dev/null || die "Harbor needs Python 3.12 or later, or micromamba to install that"
            micromamba create --quiet --yes --prefix "$tools/python" --channel conda-forge python=3.13 >&2
        fi
    fi
    venv harbor --upgrade
}

# mypy only reads Harbor's source, so it needs neither Harbor's Python nor its dependencies.
lint_venv() {
    venv lint
    "$sdk_work/lint/bin/pip" install --quiet --no-compile --disable-pip-version-check --no-deps --ignore-requires-python \
        "$(grep -o 'harbor\[e2b\]==[^"]*' host-supervisor/harbor/pyproject.toml)"
}

ruff_all() { git ls-files -z '*.py' | xargs -0 "$sdk_work/lint/bin/ruff" "$@"; }

mypy_all() {
    git ls-files -z '*.py' ':!tests' | xargs -0 "$sdk_work/lint/bin/mypy" --cache-dir "$sdk_work/mypy"
}

lint_python() {
    step lint_venv
    check ruff_all check --quiet
    check ruff_all format --quiet --check
    check mypy_all
}

# sdk_tests VENV [PYTEST ARGS]
sdk_tests() {
    local files
    case $1 in
    newest) files=(tests/sdk --ignore=tests/sdk/test_{agents,harbor,langchain}.py) ;;
    agents) files=(tests/sdk/test_{agents,commands,files,lifecycle}.py -m 'not newest') ;;
    harbor) files=(tests/sdk/test_harbor.py) ;;
    langchain) files=(tests/sdk/test_langchain.py --asyncio-mode=auto) ;;
    esac
    "$sdk_work/$1/bin/pytest" "${files[@]}" "${@:2}"
}

short_sdk_lane() {
    note "short part"
    need openssl=openssl
    venv newest
    sdk_tests newest -m short
}

sdk_lane() {
    need node=nodejs npm=npm openssl=openssl curl=curl ip=iproute2
    venv newest --upgrade
    venv agents
    venv langchain
    harbor_venv
    install -D -m 644 tests/sdk/package.json "$sdk_work/node/package.json"
    npm update --prefix "$sdk_work/node" --no-package-lock --no-audit --no-fund --ignore-scripts

    local name status passed=() failed=() none_selected=5
    for name in newest agents langchain harbor; do
        say "the $name venv"
        sdk_tests "$name" "$@" && status=0 || status=$?
        case $status in
        0) passed+=("$name") ;;
        "$none_selected") ;;
        *) failed+=("$name") ;;
        esac
    done
    ((${#failed[@]} == 0)) || die "tests failed in: ${failed[*]}"
    ((${#passed[@]})) || die "no test matches"
}
