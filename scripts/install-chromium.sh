#!/bin/sh
# Installs Chromium, in which the reports are tested, where it can, and otherwise says how. Always exits 0.

root=
if [ "$(id -u)" != 0 ]; then
    if sudo -n true 2>/dev/null; then root="sudo -n"; else root=false; fi
fi

has() { command -v "$1" >/dev/null 2>&1; }
finish_if_ready() {
    hash -r
    if [ -n "$CHROMIUM" ] || has chromium || has chromium-browser || has google-chrome; then exit 0; fi
}

finish_if_ready

if has apt-get; then
    $root apt-get update -qq &&
        $root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-liberation
elif has dnf; then
    $root dnf install -y -q chromium
elif has pacman; then
    $root pacman -S --noconfirm --needed chromium
fi >&2
finish_if_ready

cat >&2 <<END
The reports are tested in Chromium, and it could not be installed. Those tests will be skipped.
  Debian, Fedora, Arch: install the package chromium.
  Elsewhere: set CHROMIUM to the path of Chromium or Chrome.
END
exit 0
