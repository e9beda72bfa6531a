# shellcheck shell=sh
# `default` prints npm's own registry. `install ARGS` fills /workspace.
set -eu

if ! command -v npm >/dev/null; then
    echo "this Node.js has no npm. Install it (apt install npm)" >&2
    exit 127
fi
export npm_config_globalconfig=/dev/null npm_config_update_notifier=false
if [ "$1" = default ]; then exec npm config get registry; fi
shift

if [ -n "${CERTIFICATES-}" ]; then export npm_config_cafile="$CERTIFICATES"; fi
# node-gyp would download the headers.
prefix=$(dirname "$(dirname "$(readlink -f "$(command -v node)")")")
if [ -d "$prefix/include/node" ]; then export npm_config_nodedir="$prefix"; fi

cd /workspace
echo '{"private": true}' >package.json
npm install --no-audit --no-fund --no-package-lock --fetch-retries=1 --fetch-retry-mintimeout=500 "$@"
rm -f package.json node_modules/.package-lock.json

# No link leaves a sandbox. A copy of a command would look for its modules in the wrong folder.
# shellcheck disable=SC2016 # It is JavaScript.
find . -type l -path '*/.bin/*' -exec node -e '
for (const link of process.argv.slice(1).filter(fs.existsSync)) {
    const target = path.join("/packages", path.relative(".", fs.realpathSync(link)));
    fs.unlinkSync(link);
    fs.writeFileSync(link, `#!/bin/sh\nexec "${target.replace(/["$`\\]/g, "\\$&")}" "$@"\n`, { mode: 0o755 });
}' {} +
