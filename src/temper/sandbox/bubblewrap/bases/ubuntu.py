"""Makes a Debian answer to what scripts for Ubuntu ask, whether a Dockerfile, a reference or an agent runs them."""

from shlex import quote

_DEBIANS_NAMES = {
    r"chromium-browser": "chromium",
    r"firefox": "firefox-esr",
    r"language-pack-[a-z]+": "locales-all",
    r"libjpeg(-turbo)?8-dev": "libjpeg-dev",
    r"libmysqlclient-dev": "default-libmysqlclient-dev",
    r"mysql-(client|server)(-8\.0)?": r"default-mysql-\1",
    r"openjdk-[0-9]+-(j(dk|re)(-headless)?)": r"default-\1",
    r"php[78]\.[0-9](-.+)?": r"php\1",
    r"postgresql(-client|-contrib)?-[0-9]+": r"postgresql\1",
    r"python3\.[0-9]+(-dev|-venv|-full)?": r"python3\1",
}
_BOOKWORMS_NAMES = {r"(lib.+)t64": r"\1", r"(gcc|g\+\+|gfortran)-1[34]": r"\1"}

LOCALE_GEN = """#!/bin/bash
# Ubuntu's locale-gen takes the names of locales. Debian's ignores them, and succeeds.
for name; do
    [[ $name == -* ]] || grep -iE "^${name%%.*}(\\.UTF-8)? UTF-8" /usr/share/i18n/SUPPORTED >>/etc/locale.gen
done
exec /usr/sbin/locale-gen
"""


def apt(release: str) -> str:
    """A script that takes the place of apt and apt-get. Debian has none of Ubuntu's versions, so it drops the pins."""
    names = _DEBIANS_NAMES | (_BOOKWORMS_NAMES if release == "bookworm" else {})
    rules = ["s/=.*//", *(f"s/^{ubuntu}$/{debian}/" for ubuntu, debian in names.items())]
    return f"""#!/bin/bash
words=() installs=
for word; do
    if [[ $installs && $word =~ ^[a-z0-9][a-z0-9.+-]*(=.*)?$ ]]; then
        debian=$(sed -E {quote("; ".join(rules))} <<<"$word")
        [[ $debian == "$word" ]] || echo "Debian stands in for Ubuntu, so $word becomes $debian." >&2
        word=$debian
    fi
    [[ $word == install || $word == reinstall ]] && installs=1
    words+=("$word")
done
exec "/usr/bin/${{0##*/}}" "${{words[@]}}"
"""


def set_up(release: str, *, has_user: bool) -> str:
    """Commands for the stand-in's last layer. Ubuntu's images have the user `ubuntu` since 23.04."""
    programs = {"bin/apt-get": apt(release), "bin/apt": apt(release), "sbin/locale-gen": LOCALE_GEN}
    lines = [f"install <(printf %s {quote(text)}) /usr/local/{path}\n" for path, text in programs.items()]
    return "".join(lines) + "useradd --create-home --uid 1000 --shell /bin/bash ubuntu\n" * has_user
