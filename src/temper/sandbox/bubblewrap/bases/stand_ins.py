"""Builds stand-ins from package mirrors: Debian with debootstrap, and any Python from conda-forge."""

import asyncio
import contextlib
import functools
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from urllib.parse import urlsplit

from temper.sandbox.bubblewrap.arguments import BASE_ENV
from temper.sandbox.bubblewrap.bases import ubuntu
from temper.sandbox.bubblewrap.bases.host import PIP_CONF, host_image
from temper.sandbox.bubblewrap.bases.names import NEWEST_RELEASE, PYTHON_PACKAGES, StandIn
from temper.sandbox.bubblewrap.bases.pulls import ADAPT
from temper.sandbox.bubblewrap.runtime import Runtime, run_step
from temper.sandbox.bubblewrap.sandbox import BubblewrapSandbox
from temper.sandbox.bubblewrap.store import layer_key
from temper.sandbox.clients import call
from temper.sandbox.files import Files, read_tree
from temper.sandbox.protocol import BuildError, Image, SandboxError

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_BOOTSTRAP_PACKAGES = ("debootstrap", "debian-archive-keyring")
_STAGING = "temper-staging"

_FINISH_DEBIAN = f"""set -e
/debootstrap/debootstrap --second-stage || {{ tail -n 30 /debootstrap/debootstrap.log; exit 1; }}
echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/no-languages
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/temper
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
apt-get clean
{ADAPT}"""
_LET_PIP_INSTALL = f"printf %s {quote(PIP_CONF)} >/etc/pip.conf\n"

_RATTLER = "py-rattler==0.28.0"
_SOLVE = """
import asyncio, os, sys
from rattler import VirtualPackage, exceptions, install, solve
async def main(channel, version, prefix):
    try:
        records = await solve([channel], [f"python={version}", "pip"], virtual_packages=VirtualPackage.detect())
        await install(records, target_prefix=prefix, show_progress=False)
    except exceptions.SolverError:
        return f"{channel} has no Python {version} for this machine"
    except Exception as error:
        return f"{channel} cannot be read: {error}"
if problem := asyncio.run(main(*sys.argv[1:])):
    print(problem, flush=True)
os._exit(bool(problem))  # rattler's threads can crash an interpreter that is shutting down.
"""
# As in the official images, Python's prefix is /usr/local. conda's other programs and libraries stay in its own folder,
# where they cannot shadow Debian's. So do Python's compiled modules, which find those libraries by relative paths.
# Python imports `encodings` first however it is started, and `os` itself is frozen into the program.
_MOVE_PYTHON = f"""
printf %s {quote(Path(__file__).with_name("linux_calls.py").read_text())} >$conda/lib/python$minor/_linux_calls.py
echo 'import _linux_calls' >>$conda/lib/python$minor/encodings/__init__.py
echo 'from _linux_calls import pidfd_send_signal' >>$conda/lib/python$minor/signal.py
$conda/bin/python -c 'import signal'
rm -f $conda/compiler_compat/ld
$conda/bin/python -m compileall -qq $conda/lib/python$minor || true
mkdir -p /{_STAGING}/usr/local/{{bin,lib,include}}
cd /{_STAGING}/usr/local
mv $conda conda
mv conda/lib/python$minor lib
mkdir conda/lib/python$minor
mv lib/python$minor/lib-dynload conda/lib/python$minor
ln -s $conda/lib/python$minor/lib-dynload lib/python$minor
cp conda/bin/python$minor bin
for name in python python3; do ln -s python$minor bin/$name; done
for folder in conda/include/python$minor*; do ln -s ../$folder include; done
for name in pip pip3 pip$minor; do sed '1c#!/usr/local/bin/python'$minor conda/bin/pip >bin/$name; done
for name in python python3 python$minor; do ln -s $conda/bin/python$minor-config bin/$name-config; done
chmod 755 bin/pip*
"""


def has_debootstrap() -> bool:
    return bool(shutil.which("debootstrap", path="/usr/sbin:/usr/bin")) and Path(_KEYRING).exists()


def obstacle() -> str | None:
    """Why no stand-in can be built here, if none can."""
    if has_debootstrap() or all(map(shutil.which, ("apt-get", "dpkg-deb", "wget"))):
        return None
    return f"a stand-in needs the packages {' and '.join(_BOOTSTRAP_PACKAGES)} on the host"


async def build(runtime: Runtime, stand_in: StandIn) -> Image:
    """Every layer is downloaded on first use, and shared by all stand-ins that have it. Raises BuildError."""
    release, version = stand_in.release, stand_in.version
    if stand_in.family == "uv":
        wheel = f"uv=={version}.*" if version else "uv"
        script = f"pip install --target /tmp/uv {quote(wheel)}; mkdir /{_STAGING}; mv /tmp/uv/bin/uv* /{_STAGING}"
        return Image((await _staged(runtime, f"downloading {wheel}", script),))
    python = [await _python(runtime, version)] if version else []  # First, since the version may not exist.
    scripts = [_installing(packages) for packages in stand_in.packages]
    if stand_in.family == "ubuntu":  # Since 23.04, its pip keeps out of the system's folders.
        is_old = stand_in.year < 23
        finish = ubuntu.set_up(release, has_user=not is_old) + _LET_PIP_INSTALL * is_old
        scripts.append(_installing(["procps"]) + finish)
    return Image((*await _debian(runtime, release, scripts), *python), env=BASE_ENV)


async def _python(runtime: Runtime, version: str) -> str:
    channel, minor = runtime.settings.conda_channel, ".".join(version.split(".")[:2])
    solving = shlex.join(["python3", "-c", _SOLVE, channel, version])
    script = f"minor={minor} conda=/usr/local/conda; pip install -q {_RATTLER}; {solving} $conda{_MOVE_PYTHON}"
    return await _staged(runtime, f"downloading Python {version}", script, urlsplit(channel).netloc)


def _installing(packages: Sequence[str]) -> str:
    return f"apt-get update\napt-get install -y --no-install-recommends {' '.join(packages)}\n"


async def _debian(runtime: Runtime, release: str, scripts: Sequence[str]) -> tuple[str, ...]:
    """The layers of a minimal Debian, with one more for each script."""
    mirror = runtime.settings.debian_mirror
    hosts, env = (*runtime.build_hosts, urlsplit(mirror).netloc), {"container": "lxc"}

    async def download(sandbox: BubblewrapSandbox) -> None:
        root = "" if has_debootstrap() else "/opt"
        await sandbox.upload(await _fetch_debootstrap(runtime, root) if root else {})
        program = f"DEBOOTSTRAP_DIR={root}/usr/share/debootstrap PATH={root}/usr/sbin:$PATH debootstrap"
        options = f"--foreign --variant=minbase --keyring={root}{_KEYRING} {release} /{_STAGING} {quote(mirror)}"
        await run_step(sandbox, f"downloading Debian {release}", f"{program} {options}", env)

    key = layer_key("debian", release, mirror, runtime.ids)
    layers: tuple[str, ...] = (
        await runtime.layer(key, host_image(runtime.store), download, hosts=hosts, folder=_STAGING),
    )
    for script in (_FINISH_DEBIAN, *(f"set -e\n{script}apt-get clean" for script in scripts)):
        install = functools.partial(run_step, label=f"setting up Debian {release}", command=script, env=env)
        layers += (await runtime.layer(layer_key(layers, script), Image(layers), install, hosts=hosts),)
    return layers


async def _staged(runtime: Runtime, label: str, script: str, *hosts: str) -> str:
    """A layer of what `script` puts in the staging folder, with Debian's pip at hand. It fits over any release."""
    key = layer_key(script, runtime.ids)
    if layer := runtime.store.find(key):
        return layer
    scripts = _installing(PYTHON_PACKAGES), _installing(["python3-pip"]) + _LET_PIP_INSTALL
    builder = Image(await _debian(runtime, NEWEST_RELEASE, scripts))
    fill = functools.partial(run_step, label=label, command=f"set -e\n{script}")
    return await runtime.layer(key, builder, fill, hosts=(*runtime.build_hosts, *hosts), folder=_STAGING)


async def _fetch_debootstrap(runtime: Runtime, root: str) -> Files:
    """The host's apt downloads and verifies the packages, which takes no root. Nothing is installed on the host."""
    if not runtime.build_hosts:
        raise BuildError("debootstrap is not installed, and with no build_hosts it is not downloaded")
    with tempfile.TemporaryDirectory() as scratch:
        apt = ["env", "-C", scratch, "apt-get", "-qq", "-o", "APT::Sandbox::User=root"]
        try:
            try:
                await call(*apt, "download", *_BOOTSTRAP_PACKAGES)
            except SandboxError:  # The host's package lists are missing or old.
                apt += ["-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
                with contextlib.suppress(SandboxError):  # One of the host's other sources may be broken.
                    await call(*apt, "update")
                await call(*apt, "download", *_BOOTSTRAP_PACKAGES, label="apt-get download")
            for package in await asyncio.to_thread(list, Path(scratch).glob("*.deb")):  # noqa: ASYNC240
                await call("dpkg-deb", "--extract", str(package), f"{scratch}/files")
        except SandboxError as error:
            raise BuildError(f"debootstrap is not installed, and cannot be fetched. {error}") from error
        return await asyncio.to_thread(read_tree, Path(scratch, "files"), root)
