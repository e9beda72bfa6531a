# shellcheck shell=sh
# Fills the current folder with parts of a host that has its own dpkg database. No file that says "private" may be shown.
set -eu
umask 022
mkdir -p var/lib/dpkg/info var/lib/ucf var/cache usr/local/share/tool

put() { mkdir -p "$(dirname "$1")" && echo "$2" >"$1"; }
md5() { echo "$1" | md5sum | cut -c-32; }
# PATH, what was shipped, what is there now, and dpkg's flags.
conffile() { put "$1" "$3" && echo " /$1 $(md5 "$2")${4-}" >>var/lib/dpkg/status; }
shipped_link() { ln -s "$2" "$1" && echo "/$1" >>var/lib/dpkg/info/tool:amd64.list; }

printf 'Package: tool\nStatus: install ok installed\nConffiles:\n' >var/lib/dpkg/status
conffile etc/tool/kept.conf shipped shipped
conffile 'etc/tool/old one.conf' shipped shipped ' obsolete'
conffile etc/other.conf shipped shipped
conffile etc/tool/edited.conf shipped private
conffile etc/tool/closed.conf private private
conffile etc/closed/inside.conf private private
conffile etc/hostname private private
conffile etc/init.d/tool private private
chmod o-r etc/tool/closed.conf etc/closed
printf 'Description: a tool\n /etc/tool/added.conf %s\n' "$(md5 private)" >>var/lib/dpkg/status
put etc/tool/added.conf private
put etc/machine-id private
put etc/resolv.conf private
put etc/lsb-release private
chmod o-r etc/lsb-release

put usr/local/share/tool/template template
echo "$(md5 template)  usr/local/share/tool/template" >var/lib/dpkg/info/tool:amd64.md5sums
echo /usr/local/share/tool/template >var/lib/dpkg/info/tool:amd64.list
printf 'tool \t /etc/tool/%s\n' ucf.ini ucf-edited.ini >var/lib/ucf/registry
put etc/tool/ucf.ini template
put etc/tool/ucf-edited.ini private
put etc/tool/private-name.ini template
put etc/papersize generated

ln -s /usr/share/zoneinfo/private etc/localtime
ln -s kept.conf etc/tool/link
ln -s link etc/tool/link-to-link
ln -s ../../usr/local/share/tool/template etc/tool/link-to-usr
ln -s edited.conf etc/tool/link-to-edited
ln -s /usr/local/etc/private etc/tool/link-to-hidden
ln -s /srv/private etc/tool/link-to-elsewhere

put var/lib/tool/deep/index generated
for name in closed owned fifo unlinked unshipped; do put "var/lib/$name/data" private; done
put var/lib/closed/key private
chmod o-r var/lib/closed/key
chown 1234 var/lib/owned/data
mkfifo var/lib/fifo/pipe
shipped_link usr/local/share/tool/index ../../../../var/lib/tool/deep/index
for name in closed owned fifo; do shipped_link "usr/local/share/tool/$name" "/var/lib/$name/data"; done
ln -s /var/lib/unshipped/data usr/local/share/tool/unshipped
printf '/var/lib/%s\n' tool closed owned fifo unlinked unshipped >>var/lib/dpkg/info/tool:amd64.list
# As when an administrator has replaced a package's folder by a link.
put var/lib/admins/data private
shipped_link usr/local/share/tool/replaced /var/lib/admins/data

cat >languages.toml <<'TEXT'
[tool]
extensions = ["tool"]
packaged = ["/etc/tool/k*", "/var/lib/tool", "/var/lib/unlinked"]
toolchain = [{ program = ["sh"], run = ["{program}", "{entry}"] }]
TEXT
