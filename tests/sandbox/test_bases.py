"""What a FROM line gets when nothing is pulled."""

import os
import signal
import subprocess
from io import FileIO
from pathlib import Path

import pytest

from temper.errors import InputError
from temper.sandbox import BuildError, ImageSpec, SandboxSettings, check, open_backend
from temper.sandbox.bubblewrap.bases import linux_calls, stand_ins, ubuntu
from temper.sandbox.bubblewrap.bases.names import StandIn
from temper.sandbox.bubblewrap.features import features
from temper.sandbox.oci import Reference
from temper.settings import validated
from tests.support.sandbox import mirror_settings, output_of, sandbox_settings, started, synchronous

T_BENCH = "ghcr.io/laude-institute/t-bench"


@pytest.fixture
def no_debootstrap(monkeypatch):
    monkeypatch.setattr(stand_ins, "obstacle", lambda: "a stand-in needs debootstrap")
    monkeypatch.setattr(stand_ins, "has_debootstrap", lambda: False)


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("python", "docker.io/library/python:latest"),
        ("someone/tool:1.0", "docker.io/someone/tool:1.0"),
        ("localhost/tool", "localhost/tool:latest"),
        ("registry:5000/a/b:c", "registry:5000/a/b:c"),
        (f"ghcr.io/a/b:1@sha256:{'0' * 64}", f"ghcr.io/a/b@sha256:{'0' * 64}"),
    ],
)
def test_a_name_is_completed_as_docker_does(name, whole):
    assert str(Reference.parse(name)) == whole


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("python:3.12-slim", "a minimal Debian trixie with Python 3.12"),
        ("python:3.12-slim-bookworm", "a minimal Debian bookworm with Python 3.12"),
        ("python:3.9.18-bullseye", "a minimal Debian bullseye with Python 3.9.18"),
        ("public.ecr.aws/docker/library/debian:12.5-slim", "a minimal Debian bookworm"),
        (f"{T_BENCH}/python-3-13:20250620", "a minimal Debian bookworm with Python 3.13"),
        *((name, "None") for name in ("python:3.12-alpine", "python:2.7", "python:3.8-buster", "debian:sid")),
    ],
)
def test_a_stand_in_has_the_release_and_python_of_its_name_or_there_is_none(name, described):
    assert str(StandIn.of(name)) == described


@pytest.mark.parametrize(
    ("tag", "release"),
    [("22.04", "bookworm"), ("noble", "bookworm"), ("25.04", "trixie"), ("devel", "trixie")],
)
def test_ubuntu_gets_a_debian_that_is_no_newer(tag, release):
    assert StandIn.of(f"ubuntu:{tag}").release == release


@pytest.mark.parametrize(
    ("asked", "run"),
    [
        ("install -y openjdk-11-jdk jq", "install -y default-jdk jq"),
        ("-y install curl=8.5.0-2ubuntu10.6 python3.12-venv", "-y install curl python3-venv"),
        ("install libssl3t64 g++-13 php8.3-fpm postgresql-16", "install libssl3 g++ php-fpm postgresql"),
        ("install -o Dpkg::Options::=--force-confold ./firefox=1.deb", None),
        ("search firefox", None),
    ],
)
def test_ubuntus_packages_get_debians_names_and_versions(asked, run):
    script = ubuntu.apt("bookworm").replace("exec ", "echo ")
    done = subprocess.run(["bash", "-c", script, "apt", *asked.split()], capture_output=True, text=True, check=True)
    assert done.stdout == f"/usr/bin/apt {run or asked}\n"
    assert ("becomes" in done.stderr) == bool(run)


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python lacks the functions to compare with")
@pytest.mark.parametrize("calls", [os, linux_calls])
def test_the_calls_that_a_stand_ins_python_gets_do_as_pythons_own(calls):
    with FileIO(calls.memfd_create("é"), "r+") as source, FileIO(calls.memfd_create(b"b", 0), "r+") as target:
        assert Path(f"/proc/self/fd/{source.fileno()}").readlink().name == "memfd:é (deleted)"
        assert (os.get_inheritable(source.fileno()), os.get_inheritable(target.fileno())) == (False, True)
        source.write(b"abcdef")
        assert calls.copy_file_range(source.fileno(), target.fileno(), 1 << 40, offset_src=2) == 4
        assert (target.tell(), os.pread(target.fileno(), 9, 0)) == (4, b"cdef")
    with subprocess.Popen(["sleep", "60"]) as child:
        (signal if calls is os else calls).pidfd_send_signal(pidfd := calls.pidfd_open(child.pid), signal.SIGTERM)
        os.close(pidfd)
    assert child.returncode == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        calls.pidfd_open(child.pid)


@pytest.mark.parametrize(
    ("host_system", "spec", "on_host"),
    [
        (None, ImageSpec("FROM python:3.12"), False),
        (None, ImageSpec("FROM python:3.12", any_python=True), True),
        (False, ImageSpec("FROM python:3.12", any_python=True), False),
        (True, ImageSpec("FROM python:3.12"), True),
        (True, ImageSpec("FROM python:3.12\nRUN apt-get install jq"), False),
        (True, ImageSpec("FROM debian"), False),
    ],
)
@synchronous
async def test_the_hosts_system_serves_only_the_default_image_unless_asked(no_debootstrap, host_system, spec, on_host):
    async with open_backend(settings := sandbox_settings(host_system=host_system)) as backend:
        if on_host:
            assert "host's system folders" in (await backend.build(spec)).substitutions[0]
            return
        with pytest.raises(BuildError, match="needs debootstrap"):
            await backend.build(spec)
        with pytest.raises(BuildError, match="needs debootstrap"):
            check(spec, settings)


def test_the_doctor_names_what_stand_ins_lack(no_debootstrap):
    sandbox_settings()
    found = features()["stand-in images"]
    assert not found.works and "debootstrap" in found.detail and found.remedy


@pytest.mark.parametrize("images", [{"a": "saved.tar"}, {"a": "docker-daemon:a"}, {"A b": "oci-archive:saved.tar"}])
def test_a_source_of_an_unknown_form_is_refused(images):
    with pytest.raises(InputError, match="docker-archive:PATH"):
        validated(SandboxSettings, images=images)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("python:3.12-slim", "trixie / 3.12 /usr/local"),
        ("python:3.12-slim-bookworm", "bookworm / 3.12 /usr/local"),
        (f"{T_BENCH}/python-3-13:20250620", "bookworm /app 3.13 /usr/local"),
        (f"{T_BENCH}/ubuntu-24-04:20250624", "bookworm /app 3.11 /usr"),
    ],
)
@synchronous
async def test_a_real_stand_in_is_what_its_name_says(name, expected):
    python = "import sqlite3, ssl, sys; print('%d.%d' % sys.version_info[:2], sys.prefix)"
    command = f'. /etc/os-release; echo $VERSION_CODENAME $PWD $(python3 -c "{python}"); grep -c " /usr" /proc/mounts'
    assert await output_of(f"FROM {name}", command, mirror_settings()) == f"{expected}\n0\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["python:3.11-slim", "python:3.13-slim-bookworm"])
@synchronous
async def test_a_stand_ins_python_has_linuxs_newer_calls_however_it_starts(name):
    code = "import os, signal, sys; early = 'ctypes' in sys.modules; os.memfd_create('a', os.MFD_CLOEXEC); "
    code += "signal.pidfd_send_signal(os.pidfd_open(os.getpid()), 0); print(early)"
    command = f'python -m venv --without-pip /v; for each in "python -IS" /v/bin/python; do $each -c "{code}"; done'
    assert await output_of(f"FROM {name}", command, mirror_settings()) == "False\nFalse\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@synchronous
async def test_a_script_for_ubuntu_runs_on_its_stand_in():
    dockerfile = f"""FROM {T_BENCH}/ubuntu-24-04:20250624
RUN apt update && apt install -y locales=2.39-0ubuntu8 && locale-gen en_US.UTF-8 de_DE.utf8
"""
    command = "locale -a | grep _; id -u ubuntu; command -v pgrep"
    assert await output_of(dockerfile, command, mirror_settings()) == "de_DE.utf8\nen_US.utf8\n1000\n/usr/bin/pgrep\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@synchronous
async def test_packages_and_virtual_environments_move_between_stages():
    dockerfile = """FROM python:3.12-slim AS builder
RUN pip install pyflakes==3.2.0 && python -m venv /venv
FROM python:3.12-slim
COPY --from=builder /usr/local/lib/python3.12/site-packages /usr/local/lib/python3.12/site-packages
COPY --from=builder /usr/local/bin/pyflakes /usr/local/bin/
COPY --from=builder /venv /venv
"""
    command = "pyflakes --version | cut -c-17; /venv/bin/python -c 'import pip, ssl, sys; print(sys.prefix)'"
    assert await output_of(dockerfile, command, mirror_settings()) == "3.2.0 Python 3.12\n/venv\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@synchronous
async def test_nginx_drops_its_privileges_and_serves():
    dockerfile = """FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends nginx && useradd -m app
"""
    fetch = r"exec 3<>/dev/tcp/127.0.0.1/80; printf 'GET / HTTP/1.0\r\n\r\n' >&3; head -n 1 <&3"
    owners = "for pid in $(grep -la ^nginx /proc/[0-9]*/cmdline); do stat -c %U ${pid%/*}; done | sort -u"
    async with started(mirror_settings(), dockerfile=dockerfile) as (_, sandbox):
        assert (await sandbox.run(f"nginx; {fetch}; {owners}", 30)).output == "HTTP/1.1 200 OK\r\nroot\nwww-data\n"
        assert (await sandbox.run("su app -c 'id -un; cd; pwd'")).output == "app\n/home/app\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@synchronous
async def test_a_python_that_does_not_exist_gets_a_plain_message():
    with pytest.raises(BuildError, match=r"has no Python 3\.99") as refusal:
        await output_of("FROM python:3.99-slim", "true", mirror_settings())
    assert "Traceback" not in str(refusal.value)
