home() {
    uid=$(id -u)
    while IFS=: read -r _ _ id _ _ folder _; do
        [ "$id" != "$uid" ] || { echo "$folder" && return; }
    done </etc/passwd
    echo "$HOME"
}
cd "$(PATH=$PATH:/usr/bin:/bin home 2>/dev/null)" 2>/dev/null || true
exec "$@"
