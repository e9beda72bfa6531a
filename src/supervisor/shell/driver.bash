# shellcheck shell=bash
# The first input of the lasting shell. Its own stderr is /dev/null, where its prompts go. Descriptor 250 is the
# commands' stderr, and 251 takes the replies.

# Each job gets a process group, so that `kill %1` ends all of it, as in a terminal.
set -m
__stockade_status=0 __stockade_running="" __stockade_command=""

# Gives a command the `$?` of the one before.
__stockade_last() { builtin return "$__stockade_status"; }

__stockade_check() {
    { builtin printf '%s\n' "$__stockade_command" | (builtin exec -ca bash /bin/bash -n -O extglob 2>&3); } 3>&2 2>/dev/null
}

# Sets the traps anew for each command, and reports the time and the last pid: later processes are this command's.
__stockade_begin() {
    builtin local IFS=' ' uptime pid rest
    builtin read -r uptime rest </proc/uptime
    builtin read -r rest rest rest rest pid </proc/loadavg
    # An interactive shell drops the whole command at a SIGINT, but only at one that its child dies of too.
    # A trap runs after the child, however that ended.
    builtin trap '[[ $__stockade_running ]] && builtin trap - INT && builtin kill -INT $$' RTMAX
    # Under `set -e`, a failure ends the command and not the shell.
    builtin set -E
    builtin trap '{
        __stockade_status=$?
        if [[ $- == *e* && $BASHPID == "$$" ]]; then
            if ((${#BASH_SOURCE[@]})); then builtin return "$__stockade_status"; else builtin set +e; fi
        fi
    } 2>/dev/null' ERR
    __stockade_running=1
    builtin echo "begin $1 $$ ${uptime/./} $pid" >&251
}

__stockade_end() {
    __stockade_status=$1 __stockade_running=
    builtin set +e
    builtin local free=
    # The free blocks and inodes, which may explain a failure.
    ((__stockade_status)) && free=$(builtin command -p stat -f -c '%a %d' /run/stockade)
    builtin echo "end $2 $__stockade_status $free" >&251
}
