# shellcheck shell=bash disable=SC2154  # lib.sh and sdk.sh set root and sdk_work.
# The console's lane, and the checks of its page.

# The tools stay out of the checkout. Node is needed only for these checks.
page_tools() {
    local wanted=$root/host-supervisor/console/package.json folder=$sdk_work/page
    cmp -s "$wanted" "$folder/installed" && return
    need node=nodejs npm=npm
    install -D -m 644 "$wanted" "$folder/package.json"
    npm install --prefix "$folder" --silent --no-package-lock --no-audit --no-fund --ignore-scripts >&2
    cp "$wanted" "$folder/installed"
}

# in_page TOOL [ARGS]
in_page() { env -C "$root/host-supervisor/console" "$sdk_work/page/node_modules/.bin/$1" "${@:2}"; }

lint_page() {
    step page_tools
    check in_page biome ci --error-on-warnings
    check in_page tsc
}

# Playwright drives the host's own Chromium, and downloads no browser.
need_for_console() {
    need chromium=chromium /usr/share/fonts/truetype/dejavu/DejaVuSansMono.ttf=fonts-dejavu-core,dejavu-sans-mono-fonts
    venv_of tests/console/requirements.txt console
}

console_lane() {
    need_for_console
    "$sdk_work/console/bin/pytest" tests/console "$@"
}

short_console_lane() {
    note "short part"
    console_lane -m short
}
