# shellcheck shell=bash
# Runs lanes, and prints one summary of them all when the script ends, however it ends.
#
# Bash ignores `set -e` in everything that runs as the condition of an `if`, or before `&&` or `||`.
# So never call `attempt`, `step`, `check` or `lane` there: a failure in the middle would pass unseen.

lanes=(lint unit doc qemu sdk console cluster firecracker upgrade hosts machine agents soak install)

start_summary() {
    results=$(mktemp -d)
    trap print_summary EXIT
    trap 'exit 130' INT
    trap 'exit 143' TERM
}

# attempt COMMAND...: stops the command at its first failure, and goes on. Its exit code is in $attempt_status.
attempt() {
    set +e
    (set -e; "$@")
    attempt_status=$?
    set -e
}

# step COMMAND...: if the command fails then so does its lane, but the lane's later steps still run.
step() {
    attempt "$@"
    ((attempt_status == 0)) || touch "$results/$current_lane.failed"
}

# check COMMAND...: a step that counts as one test, for a tool that prints no counts.
check() {
    step "$@"
    if ((attempt_status == 0)); then echo "1 passed"; else echo "1 failed"; fi >>"$results/$current_lane.counts"
}

# note TEXT: adds a remark to the current lane's line.
note() { echo "$1" >"$results/$current_lane.note"; }

# skip REASON: ends the current lane, which is then reported as skipped.
skip() {
    say "SKIPPED the $current_lane lane: $1"
    note "$1"
    touch "$results/$current_lane.skipped"
    exit 0
}

logged() { "$@" | tee "$results/$current_lane.log"; }

# lane NAME COMMAND...
lane() {
    local start=$SECONDS
    current_lane=$1
    say "the $1 lane"
    touch "$results/$1".{log,counts,note}
    step logged "${@:2}"
    echo $((SECONDS - start)) >"$results/$1.seconds"
}

# Adds up a lane's checks, and the closing lines of libtest and pytest in its output.
counts() {
    local libtest='^test result: ' pytest='^(=+ )?[0-9]+ [a-z]+(, [0-9]+ [a-z]+)* in [0-9.]+s'
    sed 's/\x1b\[[0-9;]*m//g' "$results/$1.log" | sed -nE "/$libtest|$pytest/p" | cat - "$results/$1.counts" | awk '
        { for (i = 2; i <= NF; i++) { word = $i; sub(/[,;]$/, "", word); count[word] += $(i - 1) } }
        END {
            printf "%d passed, %d failed, %d skipped", count["passed"] + count["xpassed"],
                count["failed"] + count["error"] + count["errors"], count["skipped"] + count["ignored"] + count["xfailed"]
        }'
}

print_summary() {
    local status=$? name result outcome remark
    printf '\nSummary\n'
    ((status == 0)) || [[ -n ${current_lane:-} ]] || echo "  The setup or the build FAILED, so no lane ran."
    for name in "${lanes[@]}"; do
        result=$results/$name
        if [[ ! -e $result.log ]]; then
            printf '  %-12s not run\n' "$name"
            continue
        fi
        remark=$(<"$result.note")
        if [[ ! -e $result.seconds ]]; then
            printf '  %-12s interrupted\n' "$name"
        elif [[ -e $result.skipped && ! -e $result.failed ]]; then
            printf '  %-12s skipped  %s\n' "$name" "$remark"
        else
            outcome=passed
            [[ ! -e $result.failed ]] || { outcome=FAILED && status=$((status ? status : 1)); }
            printf '  %-12s %-8s %s in %d s%s\n' "$name" $outcome "$(counts "$name")" "$(<"$result.seconds")" \
                "${remark:+ ($remark)}"
        fi
    done
    rm -rf "$results"
    exit "$status"
}
