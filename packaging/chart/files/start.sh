# shellcheck shell=sh
# The container's command. No value is written into it: they come as variables and arguments.
set -eu

ordinal=${POD_NAME##*-}
# The chart checks this too, but `kubectl scale` goes around the chart.
if [ "$ordinal" -ge "$MAX_REPLICAS" ]; then
    echo "stockade: uids and imageUids have room for $MAX_REPLICAS replicas, and so none for $POD_NAME" >&2
    exit 125
fi

case $POD_IP in
*:*) host="[$POD_IP]" config=config-ipv6.toml ;;
*) host=$POD_IP config=config.toml ;;
esac

# Those of packaging/stockade.service.
capabilities=-all,+sys_admin,+setuid,+setgid,+setfcap,+chown,+dac_override,+kill
capabilities=$capabilities,+sys_ptrace,+sys_resource,+net_admin,+sys_chroot

# No shell may stay: on cgroup v2, Stockade divides the container's cgroup only if it is alone there.
exec setpriv --no-new-privs --inh-caps=-all --bounding-set="$capabilities" \
    stockade serve --config "/etc/stockade/$config" --advertise "$host:7879" \
    --uid-range "$((FIRST_UID + ordinal * UIDS)):$UIDS" \
    --image-uid-range "$((FIRST_IMAGE_UID + ordinal * IMAGE_UIDS)):$IMAGE_UIDS" "$@"
