# shellcheck shell=bash
# The first input of the lasting shell. Its own stderr is /dev/null, where its prompts go. Descriptors 39 and 40 are
# the commands' stdout and stderr, and 41 takes the replies.

# Each job gets a process group, so that `kill %1` ends all of it, as in a terminal.
set -m
__stockade_status=0 __stockade_running="" __stockade_command=""
# A command may change PATH and BASH.
__stockade_bash=/bin/bash
[[ -x $__stockade_bash ]] || __stockade_bash=$BASH

# shellcheck disable=SC2016 # It is a trap's action.
__stockade_unwind='{ ((${#BASH_SOURCE[@]})) && [[ $__stockade_running ]] && builtin return 130; } 2>/dev/null'

# Gives a command the `$?` of the one before.
__stockade_last() { builtin return "$__stockade_status"; }

__stockade_check() {
    { builtin printf '%s\n' "$__stockade_command" | (builtin exec -ca bash "$__stockade_bash" -n -O extglob 2>&3); } 3>&2 2>/dev/null
}

# Sets the traps anew for each command, and reports the time and the last pid: later processes are this command's.
__stockade_begin() {
    # Under `set -a`, a long command would leave no room for any program's arguments.
    builtin export -n __stockade_command
    builtin local IFS=' ' uptime pid rest
    builtin read -r uptime rest </proc/uptime
    builtin read -r rest rest rest rest pid </proc/loadavg
    # An interrupt. The trap runs once the foreground job has ended, and from then on each function that the command
    # is in returns before its next statement. So does the command itself, which is a sourced file.
    builtin trap '[[ $__stockade_running ]] && {
        builtin set -T
        builtin trap "$__stockade_unwind" DEBUG
        builtin eval "$__stockade_unwind"
    }' RTMAX
    # Under `set -e`, a failure ends the command and not the shell.
    builtin set -E
    builtin trap '{
        __stockade_status=$?
        if [[ $- == *e* && $BASHPID == "$$" ]]; then
            if ((${#BASH_SOURCE[@]})); then builtin return "$__stockade_status"; else builtin set +e; fi
        fi
    } 2>/dev/null' ERR
    __stockade_running=1
    builtin echo "begin $1 $$ ${uptime/./} $pid" >&41
}

__stockade_end() {
    builtin trap - DEBUG
    builtin set +euT +o pipefail
    builtin local free=
    # The free blocks and inodes, which may explain a failure.
    ((__stockade_status)) && free=$(builtin command -p stat -f -c '%a %d' /run/stockade)
    builtin echo "end $1  $__stockade_status $free" >&41
}

readonly -f __stockade_last __stockade_check __stockade_begin __stockade_end
