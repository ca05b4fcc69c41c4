# Runs $0 in a login bash, if there is one.
for airlock_folder in /usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin; do
    case :$PATH: in *:$airlock_folder:*) ;; *) PATH=$PATH:$airlock_folder ;; esac
done
[ -x /bin/bash ] || exec /bin/sh -c "$0"
# At level 1, Debian's .bash_logout would fail a script that ends by `exit` under `set -e`.
AIRLOCK_PATH=$PATH SHLVL=1 exec /bin/bash -l -c "$0"
