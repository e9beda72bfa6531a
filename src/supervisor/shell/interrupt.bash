# shellcheck shell=bash
# SHELL TICKS PID SIGNAL: has the shell drop its command, and signals the processes of that command. They are the
# shell's children that started after the time TICKS, or at that time and after PID, with their descendants.
shell=$1 ticks=$((10#$2)) last=$3 signal=$4
declare -A children
found=()
for file in /proc/[0-9]*/stat; do
    read -r -d '' stat <"$file"
    # A process chooses its name, so the fields are counted from the last parenthesis.
    read -r -a fields <<<"${stat##*) }"
    pid=${stat%% *}
    children[${fields[1]:-0}]+=" $pid"
    parent=${fields[1]} group=${fields[2]} session=${fields[3]} start=${fields[19]}
    ((start > ticks || start == ticks && pid > last)) || continue
    # An orphan still has its job's process group.
    if ((parent == shell || parent == 1 && session == shell && group > last)); then found+=("$pid"); fi
done
for ((next = 0; next < ${#found[@]}; next++)); do
    # shellcheck disable=SC2206 # They are numbers.
    found+=(${children[${found[next]}]})
    unset "children[${found[next]}]"
done
kill -RTMAX "$shell"
kill "-$signal" "${found[@]}"
