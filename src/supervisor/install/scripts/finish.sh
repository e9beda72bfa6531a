# shellcheck shell=sh
# Follows each manager's script. No link leaves a sandbox, so one that leads to a file becomes a copy.
find /workspace -type l -exec sh -c '
for link; do
    if [ -f "$link" ]; then cp -L "$link" "$link.copy" && mv -f "$link.copy" "$link" || exit; fi
done' sh {} +
