# shellcheck shell=sh
# `default` prints cargo's own index. cargo has no command for that, but names it when there is no network.
set -eu

export CARGO_NET_RETRY=0 CARGO_REGISTRIES_CRATES_IO_PROTOCOL=sparse
cargo install a 2>&1 | sed -n 's|.*\(https://[^ ]*/\)config\.json.*|\1|p'
exit
