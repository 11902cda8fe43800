import asyncio
import io
import tarfile

import pytest

from temper.sandbox import BuildError, File, ImageSpec, Limits, check, open_backend
from temper.sandbox.bubblewrap.dockerfile.copy_layer import NeedsSandbox
from temper.sandbox.bubblewrap.dockerfile.plan import BuildPlan
from temper.sandbox.files import pack
from tests.support.sandbox import DOCKERFILE, open_folder, output_of, sandbox_settings, synchronous, write_files


@pytest.mark.parametrize("directly", [True, False])
@synchronous
async def test_copy_follows_dockers_rules(tmp_path, monkeypatch, directly):
    def needs_sandbox(*_):
        raise NeedsSandbox

    if not directly:
        monkeypatch.setattr("temper.sandbox.bubblewrap.dockerfile.build.CopyLayer", needs_sandbox)
    write_files(
        tmp_path, {"a.txt": "a", "b.txt": "b", "src/x/y.py": "y", "src/z.log": "z", ".dockerignore": "**/*.log"}
    )
    with tarfile.open(tmp_path / "t.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("in/tar"), io.BytesIO())
    lines = """
COPY a.txt /app
COPY a.txt renamed
COPY --chmod=700 b.txt /tmp
COPY *.txt both/
COPY src .
COPY ["src", "with space"]
ADD t.tgz unpacked
COPY <<EOF note
hi
EOF
"""
    command = "find /app /tmp -type f -printf '%p %m\\n'; stat -c '/tmp %a' /tmp"
    found = await output_of(DOCKERFILE + lines, command, sandbox_settings(cache=open_folder()), tmp_path)
    names = ["a.txt", "renamed", "both/a.txt", "both/b.txt", "x/y.py", "with space/x/y.py", "unpacked/in/tar", "note"]
    assert set(found.splitlines()) == {*(f"/app/{name} 644" for name in names), "/tmp/b.txt 700", "/tmp 1777"}


def test_an_archive_that_is_cut_short_is_refused_and_not_copied(tmp_path):
    write_files(tmp_path, {"data.tar": pack({"/file": File(bytes(5000))})[:2000]})
    with pytest.raises(BuildError, match="not a sound tar archive"):
        BuildPlan(ImageSpec(f"{DOCKERFILE}ADD data.tar .", tmp_path))


@synchronous
async def test_a_copy_through_a_link_stays_in_the_image(tmp_path):
    outside = open_folder()
    outside.chmod(0o777)
    write_files(tmp_path, {"file": "text", "src/keep": ""})
    (tmp_path / "src/link").symlink_to(outside)
    dockerfile = f"{DOCKERFILE}WORKDIR {outside}\nCOPY src /app\nCOPY file /app/link/\n"
    assert await output_of(dockerfile, "cat file", context=tmp_path) == "text"
    assert not list(outside.iterdir())


@synchronous
async def test_run_env_arg_and_continuation_lines():
    dockerfile = """ARG VERSION=3.12
from python:${VERSION}-slim
ARG WHO=build
ENV A=1 B="two words" \\
    # a comment inside
    PATH=/opt/bin:$PATH
ENV OLD style ${A}
WORKDIR /srv
WORKDIR ${UNSET:-sub}
RUN echo $WHO \\
    $B >made && touch gone
RUN <<EOF
rm gone
EOF
RUN ["touch", "$A"]
"""
    found = await output_of(dockerfile, "pwd; ls; cat made; echo $OLD $WHO ${PATH%%:*}")
    assert found == "/srv/sub\n$A\nmade\nbuild two words\nstyle 1 /opt/bin\n"


@synchronous
async def test_stages_build_on_and_copy_from_each_other():
    dockerfile = """FROM python AS base
ARG NAME=default
WORKDIR /out
CMD ["inherited"]
FROM base AS builder
RUN mkdir -p tree/sub; echo $NAME | tee tree/sub/a one.txt two.txt >"a b"; ln -s sub/a tree/link; chmod 750 one.txt
FROM alpine AS unused
RUN false
FROM base
WORKDIR /app
COPY --from=builder /out/tree tree
COPY --from=1 out/one.txt renamed
COPY --from=builder /out/tree/link followed
COPY --from=builder --chmod=600 /out/*.txt /out/none* many/
COPY --from=builder ["/out/a b", "/app"]
ENTRYPOINT ["start"]
"""
    async with open_backend(sandbox_settings()) as backend:
        image = await backend.build(ImageSpec(dockerfile, args={"NAME": "given"}))
        sandbox = await backend.start(image, Limits())
        found = (await sandbox.run("find /out /app ! -type d -printf '%p %y %m\\n'; cat followed")).output
        assert set(found.splitlines()) == {
            *("/app/tree/sub/a f 644", "/app/tree/link l 777", "/app/renamed f 750", "/app/followed f 644"),
            *("/app/many/one.txt f 600", "/app/many/two.txt f 600", "/app/a b f 644", "given"),
        }
        builder = await backend.build(ImageSpec(dockerfile, args={"NAME": "given"}, target="builder"))
        assert (builder.workdir, builder.cmd, image.entrypoint, image.cmd) == ("/out", ("inherited",), ("start",), ())
        with pytest.raises(BuildError, match=r"line 17: .*/absent does not exist"):
            await backend.build(ImageSpec(dockerfile + "COPY --from=base /absent /"))


@synchronous
async def test_an_image_needs_no_programs_of_its_own(tmp_path):
    async with open_backend(sandbox_settings()) as backend:
        image = await backend.build(ImageSpec("FROM scratch\nCOPY a /data/\n", write_files(tmp_path, {"a": "text"})))
        sandbox = await backend.start(image, Limits())
        await sandbox.write_file("/new/b", await sandbox.read_file("/data/a"))
        assert (await sandbox.run("echo /* $(</new/b)")).output == "/data /dev /new /proc /run text\n"


@synchronous
async def test_layers_are_cached_by_content_and_built_once(tmp_path):
    spec = ImageSpec(DOCKERFILE + "RUN date +%N >stamp\nCOPY file .\n", write_files(tmp_path, {"file": "1"}))
    async with open_backend(sandbox_settings()) as backend:
        first, *others = await asyncio.gather(*(backend.build(spec) for _ in range(4)))
        assert others == [first] * 3
        write_files(tmp_path, {"file": "2"})
        changed = await backend.build(spec)
    assert changed.layers[:-1] == first.layers[:-1] and changed.layers[-1] != first.layers[-1]
    assert "host's system folders" in first.substitutions[0]


@synchronous
async def test_a_failed_step_names_its_line_and_is_not_cached():
    async with open_backend(sandbox_settings()) as backend:
        for _ in range(2):
            with pytest.raises(BuildError, match=r"(?s)line 3: RUN.*status 4.*oops"):
                await backend.build(ImageSpec(DOCKERFILE + "RUN echo oops; exit 4"))
        with pytest.raises(BuildError, match=r"more than 0\.3 s"):
            await backend.build(ImageSpec(DOCKERFILE + "RUN sleep 60", timeout_s=0.3))


@pytest.mark.parametrize(
    ("dockerfile", "reason"),
    [
        ("FROM alpine", "only Debian, Ubuntu and Python"),
        ("FROM Python", "not the name of an image"),
        ("FROM python\nCOPY --from=other /a /a", "FROM other: .*only Debian, Ubuntu and Python"),
        ("FROM python AS a\nCOPY --from=a /a /b", "cannot copy from itself"),
        ("FROM python\nCOPY absent .", "absent is not in the build context"),
        ("FROM python\nCOPY ../secret .", "not in the build context"),
        ("FROM python\nCOPY link .", "leads out of the build context"),
        ("FROM python\nRUN --mount=type=secret,id=a true", "--mount"),
        ("FROM python\nFORM x", "line 2"),
        ("RUN true", "starts with FROM"),
        ("", "no FROM"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_the_reason(tmp_path, dockerfile, reason):
    write_files(tmp_path, {"secret": "", "context/file": ""})
    (tmp_path / "context/link").symlink_to("../secret")
    with pytest.raises(BuildError, match=reason):
        check(ImageSpec(dockerfile, tmp_path / "context"), sandbox_settings())


@synchronous
async def test_past_the_most_layers_each_new_one_takes_in_the_last(monkeypatch):
    lines = ["mkdir -p d && touch a b d/old", "touch c", "rm a", "rm -r d && mkdir d && touch d/new", "rm c; touch e"]
    dockerfile = "FROM python:3.12-slim\nWORKDIR /merged\n" + "".join(f"RUN {line}\n" for line in lines)
    async with open_backend(sandbox_settings()) as backend:
        most = len((await backend.build(ImageSpec(dockerfile.partition("RUN touch c")[0]))).layers) + 1
        monkeypatch.setattr("temper.sandbox.bubblewrap.dockerfile.build._MAX_LAYERS", most)
        for last, files in [("COPY <<EOF f\nEOF\n", "b d/new e f"), ("", "b d/new e")]:
            image = await backend.build(ImageSpec(dockerfile + last))
            listed = await (await backend.start(image, Limits())).run("find * -type f | sort | xargs")
            assert (len(image.layers), listed.output) == (most, f"{files}\n")
