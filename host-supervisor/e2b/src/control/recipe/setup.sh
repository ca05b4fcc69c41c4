# The accounts and folders that SDKs count on. These functions run as root, and need no more than busybox has.
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
umask 022

# has_row FILE NAME
has_row() { grep -qs "^$2:" "$1"; }

# add_row FILE ROW
add_row() {
    [ -z "$(tail -c 1 "$1" 2>/dev/null)" ] || echo >>"$1"
    echo "$2" >>"$1"
}

free_id() {
    id=1000
    while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "$id"
}

# is_missing FILE NAME: a number needs no row. A name that no row could have ends the step.
is_missing() {
    case $2 in *[!0-9]*) ;; *) return 1 ;; esac
    ! has_row "$1" "$2" || return 1
    case $2 in [.-]* | *[!A-Za-z0-9._-]*)
        echo "\"$2\" can't name a user or a group; use letters, digits, '.', '_' and '-'" >&2
        exit 1
        ;;
    esac
}

# fill_home NAME: what is there already stays.
fill_home() {
    mkdir -p "/home/$1" || return
    for file in /etc/skel/.[!.]* /etc/skel/*; do
        copy=/home/$1/${file##*/}
        [ ! -e "$file" ] || [ -e "$copy" ] || [ -L "$copy" ] || cp -RP "$file" "$copy"
    done
}

# add_user NAME[:GROUP]
add_user() {
    name=${1%%:*}
    if [ "$name" != root ] && is_missing /etc/passwd "$name"; then
        uid=$(free_id)
        has_row /etc/group "$name" || add_row /etc/group "$name:x:$uid:"
        gid=$(grep "^$name:" /etc/group) && gid=${gid#*:*:} && gid=${gid%%:*}
        shell=/bin/sh
        [ ! -x /bin/bash ] || shell=/bin/bash
        # An x sends PAM to /etc/shadow, and sudo fails if there is none.
        password='*'
        [ ! -f /etc/shadow ] || { password=x && add_row /etc/shadow "$name:*:1::::::"; }
        add_row /etc/passwd "$name:$password:$uid:$gid::/home/$name:$shell"
        fill_home "$name" && chown -R "$uid:$gid" "/home/$name" || return
    fi
    case $1 in *:*) ! is_missing /etc/group "${1#*:}" || add_row /etc/group "${1#*:}:x:$(free_id):" ;; esac
}

add_default_user() {
    mkdir -p /etc/sudoers.d && add_user user || return
    [ ! -e /etc/sudoers.d/user ] || return 0
    # The sandbox's hostname needn't resolve, so sudo mustn't look it up.
    printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    chmod 440 /etc/sudoers.d/user
    for group in sudo wheel; do
        has_row /etc/group $group && { usermod -aG $group user || addgroup user $group; } >/dev/null 2>&1 && break
    done
    return 0
}

# Changing a file would copy it into the layer. Open folders are enough to add and replace files.
open_usr_local() {
    mkdir -p /usr/local/bin /usr/local/lib
    find /usr/local/ -type d ! -perm -777 -exec chmod 777 {} +
    find /usr/local/bin/ /usr/local/sbin/ -type f ! -perm -555 -exec chmod a+rx {} + 2>/dev/null
    return 0
}

# An image that lacks a program for this is still of use.
finish() {
    add_default_user && fill_home user
    find /home/user/ ! -user user -exec chown -h "user:$(id -g user)" {} +
    open_usr_local
    mkdir -p /code
    find /code/ ! -type l ! -perm -777 -exec chmod 777 {} +
    return 0
}
